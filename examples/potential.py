"""Validate one of xnn's potentials while it trains."""

import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from torch.utils.data import DataLoader
from xnn.common.config import from_dict
from xnn.common.data import AtomicDataset, collate
from xnn.common.models import ForceStressOutput, build_model

from fuseval import AtomisticEvaluator


def loader(seeds):
    images = [bulk("Cu", cubic=True) for _ in seeds]
    for seed, atoms in zip(seeds, images, strict=True):
        atoms.rattle(0.15 if seed % 2 else 0.05, seed=seed)
        atoms.calc = EMT()
    return DataLoader(AtomicDataset.from_atoms(images, 4.0), 8, collate_fn=collate)


model = ForceStressOutput(build_model(from_dict({"model": {"name": "painn", "cutoff": 4.0, "species": [29]}}).model))
training, optimizer = loader(range(96)), torch.optim.Adam(model.parameters(), 3e-3)
evaluator = AtomisticEvaluator(model, loader(range(100, 132)), ["forces"], ["mae"], groups=["cold", "hot"] * 16)
for epoch in range(6):
    for batch in training:
        optimizer.zero_grad()
        (model(batch)["forces"] - batch.forces).square().mean().backward()
        optimizer.step()
    print(epoch, evaluator())
print(evaluator.report())
