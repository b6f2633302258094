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


def plain_loop(model, call, loader):
    @torch.no_grad()
    def loop():
        errors = []
        for batch in loader:
            x = torch.randn_like(batch["target"])
            for step in range(STEPS):
                x = x + call(model, x, batch["input"], torch.full((len(x),), step / STEPS)) / STEPS
            errors.append((x - batch["target"]).flatten(1).norm(dim=1) / batch["target"].flatten(1).norm(dim=1))
        return float(torch.cat(errors).mean())

    return loop


@pytest.mark.parametrize("build", FLOWS, ids=lambda build: build.__name__)
def test_flow(race, compiled, build):
    pytest.importorskip(FLOWS[build])
    torch.manual_seed(0)
    model, call = build()
    for parameter in model.eval().parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    loader = DataLoader(
        [{name: torch.randn(1, SIZE, SIZE) for name in ("input", "target")} for _ in range(SAMPLES)], 16
    )
    ours = fuseval.FlowEvaluator(fuseval.VelocityField(model, call), loader, n_steps=STEPS)
    faster = compiled and build.__name__ not in UNCOMPILED and plain_loop(compiled(copy.deepcopy(model)), call, loader)
    race(ours, reference=plain_loop(model, call, loader), compiled=faster)


@pytest.mark.parametrize("build", POTENTIALS, ids=lambda build: build.__name__)
def test_potential(race, compiled, request, tmp_path, build):
    if not importlib.util.find_spec(POTENTIALS[build]):  # some can only be imported by their builder
        pytest.skip(f"needs {POTENTIALS[build]}")
    import ase.io

    if "FUSEVAL_TEST_DATA" not in os.environ:
        pytest.skip("needs the public data in FUSEVAL_TEST_DATA")
    cells = ase.io.read(Path(os.environ["FUSEVAL_TEST_DATA"]) / "mlearn_test.xyz", ":144")
    ase.io.write(path := tmp_path / "cells.xyz", cells[:: EVERY_NTH_CELL.get(build.__name__, 1)])
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))  # NequIP changes it
    torch.manual_seed(0)
    potential = build(path)
    ours = fuseval.AtomisticEvaluator(
        potential.model, potential.loader, potential.targets, convention=potential.convention
    )
    faster = compiled and build.__name__ not in UNCOMPILED and build(path)
    if faster:
        faster.model.forward = compiled(faster.model.forward, dynamic=True)
    race(ours, reference=potential.own, compiled=faster and faster.own)
