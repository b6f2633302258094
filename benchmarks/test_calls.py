"""A whole repeated validation call against the reference's."""

import copy

import ase.io
import flowpde.trainers
import pytest
import runtimes
import torch
import workloads
import xnn.common.benchmark as xnn

import fuseval
from fuseval.cli.main import main

# The compiled reference aborts the process on mace, in torch 2.13. The rest are left out to save time.
UNCOMPILED = {
    "mace",
    "mace-float64",
    "mlp-batch-1",
    "burgers-batch-256",
    "schnet-batch-1",
    "painn-batch-256",
    "nequip",
    "ani",
}
OPT_IN = {
    "transformer": {"precision": "bf16"},
    "dit": {"precision": "bf16"},
    "poisson": {"precision": "bf16"},
    "schnet": {"compile": True},
}


def flow_sides(name, device, compiled, **engine):
    objective, loader, options = workloads.flow(name, device)
    faster = copy.deepcopy(objective)
    faster.flow.model = compiled(faster.flow.model) if compiled else faster.flow.model
    return fuseval.FlowEvaluator(objective, loader, **options, **engine), {
        "reference": flowpde.trainers.FlowEvaluator(objective, loader, **options),
        "compiled": compiled and flowpde.trainers.FlowEvaluator(faster, loader, **options),
    }


def potential_sides(name, device, compiled, **engine):
    model, loader, targets = workloads.potential(name, device)
    faster = compiled and compiled(workloads.potential(name, device)[0], dynamic=True)

    def reference(model):
        return lambda: xnn.score(xnn.collect_predictions(model, loader, device, targets), ["mae", "rmse"])

    ours = fuseval.AtomisticEvaluator(model, loader, targets, **engine)
    return ours, {"reference": reference(model), "compiled": compiled and reference(faster)}


def sides(name, *arguments, **engine):
    return (flow_sides if name in workloads.FLOWS else potential_sides)(name, *arguments, **engine)


@pytest.mark.parametrize("name", [*workloads.FLOWS, *workloads.POTENTIALS])
def test_call(race, request, device, compiled, name):
    if name.endswith("float64"):
        torch.set_default_dtype(torch.float64)
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    ours, baselines = sides(name, device, None if name in UNCOMPILED else compiled)
    if compiled and name in workloads.FLOWS and device.type == "cpu":
        baselines |= runtimes.loops(copy.deepcopy(ours.objective.flow.model), ours.data_loader, ours.ensemble_size)
    race(ours, **baselines)


@pytest.mark.parametrize("name", OPT_IN)
def test_opt_in(race, device, compiled, name):
    if not compiled:
        pytest.skip("needs --compiled")
    race(sides(name, device, None, **OPT_IN[name])[0], default=sides(name, device, None)[0])


class OwnSampler:
    """An Euler loop that the evaluator can't see into."""

    def __init__(self, model):
        self.model = model

    def sample(self, condition, n_steps, solver, x_init):
        x = x_init
        for step in range(n_steps):
            x = x + self.model(x, condition.flatten(1), x.new_full((len(x), 1), step / n_steps)) / n_steps
        return x


@pytest.mark.parametrize("name", ["unet", "dit", "poisson"])
def test_own_sampler(race, device, name):
    objective, loader, options = workloads.flow(name, device)
    ours = fuseval.FlowEvaluator(OwnSampler(objective.flow.model), loader, **options)
    race(ours, default=fuseval.FlowEvaluator(objective, loader, **options))


@pytest.mark.parametrize("name", ["mlp", "mlp-ensemble", "burgers", "poisson", "unet", "schnet", "painn"])
def test_cuda_graphs(race, device, name):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    ours, baselines = sides(name, device, None, graphs=True)
    race(ours, **baselines)


def test_score_command(race, tmp_path, capsys):
    """The baseline only reads the two files."""
    images = [
        ase.Atoms(
            s["atomic_numbers"], s["pos"], info={"energy": s["energy"], "config_type": f"kind{len(s['pos']) % 3}"}
        )
        for s in workloads.structures(2000, periodic=False)
    ]
    for atoms in images:
        atoms.arrays["forces"] = atoms.positions
    ase.io.write(path := str(tmp_path / "frames.xyz"), images)
    race(lambda: main(["score", path, path]), reference=lambda: [ase.io.read(path, ":") for _ in range(2)])
