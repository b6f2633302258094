"""The models and data that the benchmarks validate."""

import numpy as np
import torch
from flowpde.flows import NeuralODEFlow
from flowpde.models import MLP, ConvNet, ResNet, UNet
from flowpde.objectives import FlowMatchingObjective
from models import FNO, DiT, FiLM, Transformer
from torch import nn
from torch.utils.data import DataLoader
from xnn.common.config import from_dict
from xnn.common.data import AtomicDataset, AtomicGraph, collate
from xnn.common.models import ForceStressOutput, build_model

METRICS = ["rel_l2", "h1", "mae", "rel_max"]

# name: (model, field shape, batch size, samples, members)
FLOWS = {
    "mlp": (lambda: MLP(64, hidden_dim=256, num_layers=4), (1, 64), 32, 200, 1),
    "mlp-ensemble": (lambda: MLP(64, hidden_dim=256, num_layers=4), (1, 64), 32, 200, 8),
    "burgers": (lambda: ConvNet(1, 64, 64, 6, kernel_size=5), (1, 64), 32, 200, 1),
    "poisson": (lambda: ConvNet(2, 64, 48, 6, kernel_size=5), (1, 64, 64), 16, 16, 1),
    "unet": (lambda: UNet(2, 32, base_channels=32), (1, 32, 32), 16, 64, 1),
    "transformer": (Transformer, (1, 256), 16, 200, 1),
    "fno": (FNO, (1, 32, 32), 16, 64, 1),
    "resnet": (lambda: ResNet(2, 16, 32, [1, 1, 1]), (1, 16, 16), 16, 64, 1),
    "film": (lambda: FiLM((32, 32), 32, 4), (1, 32, 32), 16, 32, 1),
    "film-3d": (lambda: FiLM((16, 16, 16), 16, 2), (1, 16, 16, 16), 4, 8, 1),
    "dit": (DiT, (1, 32, 32), 16, 32, 1),
    "mlp-batch-1": (lambda: MLP(64, hidden_dim=256, num_layers=4), (1, 64), 1, 32, 1),
    "burgers-batch-256": (lambda: ConvNet(1, 64, 64, 6, kernel_size=5), (1, 64), 256, 256, 1),
}

# name: (xnn model, targets, periodic, batch size, structures)
POTENTIALS = {
    "schnet": ("schnet", ["energy", "forces"], False, 16, 256),
    "painn": ("painn", ["energy", "forces"], False, 16, 256),
    "mace": ("mace", ["energy", "forces"], False, 16, 256),
    "painn-energy": ("painn", ["energy"], False, 16, 256),
    "cells": ("painn", ["energy", "forces", "stress"], True, 16, 32),
    "nequip": ("nequip", ["energy", "forces"], False, 16, 128),
    "ani": ("ani", ["energy", "forces"], False, 16, 256),
    "mace-float64": ("mace", ["energy", "forces"], False, 16, 128),
    "schnet-batch-1": ("schnet", ["energy", "forces"], False, 1, 256),
    "painn-batch-256": ("painn", ["energy", "forces"], False, 256, 256),
}


def label(value):
    """A shape or a dtype, in a benchmark's name."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).removeprefix("torch.")


def awake(model):
    """Fill the layers that start at zero: such a model predicts nothing."""
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.05)
    return model


def flow(name, device="cpu", samples=None):
    """Return an objective, its loader, and the evaluator's options."""
    build, shape, batch_size, usual, members = FLOWS[name]
    torch.manual_seed(0)
    model = NeuralODEFlow(awake(build()), target_key="target", condition_key="input")
    data = [{"input": torch.randn(shape), "target": torch.randn(shape)} for _ in range(samples or usual)]
    options = {"metrics": METRICS, "ensemble_size": members}
    return FlowMatchingObjective(model).to(device), DataLoader(data, batch_size), options


def structures(count, periodic, atoms=None):
    """Molecules of 6-30 atoms, or cells of 50-110, on a jittered grid, with random labels."""
    rng = np.random.default_rng(0)
    low, high = atoms or ((50, 110) if periodic else (6, 30))
    spacing = 2.3 if periodic else 1.5
    for n in rng.integers(low, high + 1, count):
        side = int(np.ceil(n ** (1 / 3)))
        sites = np.indices((side,) * 3).reshape(3, -1).T[rng.permutation(side**3)[:n]]
        stress = rng.normal(size=(3, 3))
        yield {
            "pos": spacing * (sites + rng.normal(0, 0.08, (n, 3))),
            "atomic_numbers": rng.choice([1, 6, 8], n),
            "energy": rng.normal(),
            "forces": rng.normal(size=(n, 3)),
            **({"cell": spacing * side * np.eye(3), "stress": stress + stress.T} if periodic else {}),
        }


def predicted(structures, atoms, device="cpu"):
    """Random predictions, and a batch without edges that holds their labels."""
    owner = torch.arange(structures, device=device).repeat_interleave(atoms)
    out = {
        "energy": torch.randn(structures, device=device).double(),
        "forces": torch.randn(len(owner), 3, device=device),
    }
    labels = {name: torch.randn_like(values) for name, values in out.items()}
    return out, AtomicGraph(
        out["forces"], torch.randint_like(owner, 1, 9), None, None, owner, owner.bincount(), **labels
    )


def xnn_model(name, species=(1, 6, 8), stress=False, **options):
    torch.manual_seed(0)
    config = from_dict({"model": {"name": name, "cutoff": 5.0, "species": list(species), **options}})
    return ForceStressOutput(awake(build_model(config.model)), compute_stress=stress)


def potential(name, device="cpu"):
    """Return a model, its loader, and the targets."""
    kind, targets, periodic, batch_size, count = POTENTIALS[name]
    data = AtomicDataset(list(structures(count, periodic)), 5.0)
    loader = DataLoader(data, batch_size, collate_fn=collate)
    return xnn_model(kind, stress=periodic).to(device), loader, targets
