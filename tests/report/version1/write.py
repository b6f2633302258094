"""Wrote the files in this folder. Run it with fuseval installed from commit 787d65c, whose reports are of version 1.

`comparisons.json` holds what that release made of each pair while it still had the reports in memory.
"""

import json
import math
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from fuseval import AtomisticEvaluator, FlowEvaluator, VelocityField

HERE = Path(__file__).parent


def random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def flow(noise):
    targets = random(8, 2, 4, seed=0)
    inputs = targets + noise * random(8, 2, 4, seed=1)
    loader = DataLoader([{"input": x, "target": y} for x, y in zip(inputs, targets, strict=True)], 3, shuffle=True)
    field = VelocityField(torch.nn.Linear(1, 1), lambda model, x, condition, t: condition - 0.5 * x)
    metrics = ["rel_l2", "crps", "coverage_90", "spearman", {"ratio": lambda p, y: (p / y).flatten(1).mean(1)}]
    return FlowEvaluator(field, loader, n_steps=1, metrics=metrics, ensemble_size=3, target_fields=["u", "p"])


def potential(noise, broken=False):
    counts = torch.tensor([2, 3, 2, 5, 4, 2, 3, 6])
    energy = random(8, seed=2).double()
    forces = random(27, 3, seed=3)
    predicted = {"energy": energy + noise * random(8, seed=4), "forces": forces + noise * random(27, 3, seed=5)}
    energy[1] = math.nan  # no label
    if broken:
        predicted["energy"][[2, 5]] = torch.tensor([math.inf, math.nan]).double()
    batch = {"n_atoms": counts, "batch": torch.arange(8).repeat_interleave(counts), "energy": energy, "forces": forces}
    batch["atomic_numbers"] = torch.tensor([1, 8, 1] * 9)
    metrics = {"energy": ["mae", "rmse"], "forces": ["mae", "r2", "max"]}
    return AtomisticEvaluator(lambda batch: predicted, [batch], metrics=metrics, groups=list("aabbaabb"), tune=False)


def written(evaluator, name):
    evaluator()
    evaluator.report().to_json(HERE / f"{name}.json")
    (HERE / f"{name}.txt").write_text(f"{evaluator.report()}\n")
    return evaluator.report()


if __name__ == "__main__":
    written(potential(0.1, broken=True), "broken")
    comparisons = {
        make.__name__: written(make(0.1), f"{make.__name__}_a").compare(written(make(0.3), f"{make.__name__}_b"))
        for make in (flow, potential)
    }
    (HERE / "comparisons.json").write_text(json.dumps(comparisons))
