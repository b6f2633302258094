"""Two single-threaded ranks against one, on the burgers workload.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/ranks.py
"""

import statistics
import time

import torch
import torch.distributed as dist
import workloads

from fuseval import FlowEvaluator

torch.set_num_threads(1)
dist.init_process_group("gloo")
objective, loader, options = workloads.flow("burgers")
alone, shared = (FlowEvaluator(objective, loader, **options, process_group=group) for group in (None, dist.group.WORLD))
seconds = []
for evaluator in [alone, shared] * 8:
    dist.barrier()
    begin = time.perf_counter()
    if evaluator is shared or dist.get_rank() == 0:
        evaluator()
    seconds.append(time.perf_counter() - begin)
if dist.get_rank() == 0:
    print(f"two ranks are {statistics.median(seconds[2::2]) / statistics.median(seconds[3::2]):.2f}x as fast as one")
dist.destroy_process_group()
