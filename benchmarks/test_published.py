"""A whole repeated validation call on other packages' own models. `make bench-models` installs them."""

import copy
import importlib.util
import os
from pathlib import Path

import pytest
import torch
from published_flows import FLOWS, SIZE
from published_potentials import POTENTIALS
from torch.utils.data import DataLoader

import fuseval

pytestmark = pytest.mark.published

SAMPLES = 32
STEPS = 20
# Where a package's own loop is slow, it gets fewer of the 144 cells.
EVERY_NTH_CELL = {"sevennet": 6, "chgnet": 12, **dict.fromkeys(["mace", "mace_deployed", "allegro", "pet"], 3)}
# Not raced against torch.compile, which fails on some and takes minutes on others.
UNCOMPILED = {"sevennet", "mace", "mace_deployed", "chgnet", "pet", "allegro", "matgl_tensornet", "orb_v3"}
UNCOMPILED |= {"torchani", "neuralop_gino", "neuralop_uno"}
ON_ANY_DEVICE = {"sevennet", "mace", "mace_deployed", "nequip", "allegro"}


def plain_loop(model, call, loader, device):
    @torch.no_grad()
    def loop():
        errors = []
        for batch in loader:
            condition = batch["input"].to(device)
            target = batch["target"].to(device)
            x = torch.randn_like(target)
            for step in range(STEPS):
                x = x + call(model, x, condition, x.new_full((len(x),), step / STEPS)) / STEPS
            errors.append((x - target).flatten(1).norm(dim=1) / target.flatten(1).norm(dim=1))
        return float(torch.cat(errors).mean())

    return loop


@pytest.mark.parametrize("build", FLOWS, ids=lambda build: build.__name__)
def test_flow(race, compiled, device, build):
    pytest.importorskip(FLOWS[build])
    ours, baselines = flow_sides(build, device, build.__name__ not in UNCOMPILED and compiled)
    race(ours, **baselines)


def flow_sides(build, device, compiled, **engine):
    torch.manual_seed(0)
    model, call = build()
    for parameter in model.to(device).eval().parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    loader = DataLoader(
        [{name: torch.randn(1, SIZE, SIZE) for name in ("input", "target")} for _ in range(SAMPLES)], 16
    )
    ours = fuseval.FlowEvaluator(fuseval.VelocityField(model, call), loader, n_steps=STEPS, **engine)
    faster = compiled and plain_loop(compiled(copy.deepcopy(model)), call, loader, device)
    return ours, {"reference": plain_loop(model, call, loader, device), "compiled": faster}


@pytest.mark.parametrize("build", POTENTIALS, ids=lambda build: build.__name__)
def test_potential(race, compiled, device, request, tmp_path, build):
    if not importlib.util.find_spec(POTENTIALS[build]):  # some can only be imported by their builder
        pytest.skip(f"needs {POTENTIALS[build]}")
    if "FUSEVAL_TEST_DATA" not in os.environ:
        pytest.skip("needs the public data in FUSEVAL_TEST_DATA")
    if device.type != "cpu" and build.__name__ not in ON_ANY_DEVICE:
        pytest.skip("its loop is written for the CPU")
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))  # NequIP changes it
    ours, baselines = potential_sides(build, device, build.__name__ not in UNCOMPILED and compiled, tmp_path)
    race(ours, **baselines)


def potential_sides(build, device, compiled, folder, **engine):
    import ase.io

    cells = ase.io.read(Path(os.environ["FUSEVAL_TEST_DATA"]) / "mlearn_test.xyz", ":144")
    ase.io.write(path := folder / "cells.xyz", cells[:: EVERY_NTH_CELL.get(build.__name__, 1)])
    torch.manual_seed(0)
    potential = build(path)
    ours = fuseval.AtomisticEvaluator(
        potential.model.to(device), potential.loader, potential.targets, convention=potential.convention, **engine
    )
    faster = compiled and build(path)
    if faster:
        faster.model.forward = compiled(faster.model.to(device).forward, dynamic=True)
    return ours, {"reference": potential.own, "compiled": faster and faster.own}
