"""fuseval as the validator of flowpde's Trainer."""

import torch
from flowpde.flows import NeuralODEFlow
from flowpde.models import ConvNet
from flowpde.objectives import FlowMatchingObjective
from flowpde.trainers import Trainer
from plain_loop import loader

from fuseval import FlowEvaluator

objective = FlowMatchingObjective(NeuralODEFlow(ConvNet(1, 32, 16, 2), target_key="target", condition_key="input"))
validator = FlowEvaluator(objective, loader(64), n_steps=20)
trainer = Trainer(objective, torch.optim.Adam(objective.parameters(), 1e-2), ema_decay=0.9, validator=validator)
trainer.train(loader(512), epochs=4, print_stats_interval=1, save_dir="checkpoints", save_interval=4)
for epoch, metrics in trainer.history["val"]:
    print(epoch, metrics)
