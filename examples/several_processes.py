"""Share validation among the ranks: torchrun --standalone --nproc-per-node 2 several_processes.py"""

import torch
import torch.distributed as dist
from plain_loop import Velocity, flow_matching_loss, loader

from fuseval import FlowEvaluator, VelocityField

dist.init_process_group("gloo")
torch.manual_seed(0)  # every rank has the whole validation set
model, validation = torch.nn.parallel.DistributedDataParallel(Velocity()), loader(128)
evaluator = FlowEvaluator(VelocityField(model), validation, n_steps=20, process_group=dist.group.WORLD)

torch.manual_seed(1 + dist.get_rank())
training, optimizer = loader(512), torch.optim.Adam(model.parameters(), 1e-2)
for epoch in range(4):
    for batch in training:
        optimizer.zero_grad()
        flow_matching_loss(model, batch).backward()
        optimizer.step()
    metrics = evaluator()  # the same on every rank
    if dist.get_rank() == 0:
        print(epoch, metrics)
dist.destroy_process_group()
