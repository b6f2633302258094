"""Scoring through the public functions, and each op against its torch version and one read of its inputs."""

import types

import flowpde.trainers
import pytest
import torch
import xnn.common.benchmark as xnn
from flowpde.datasets import FieldNormalizer
from flowpde.flows import NeuralODEFlow
from flowpde.objectives import FlowMatchingObjective
from flowpde.utils import metrics
from flowpde.utils.uq_metrics import UQMetrics
from workloads import label, predicted

import fuseval
from fuseval import ops

NORMALIZER, FIELDS = FieldNormalizer({"u": {"mean": 3.0, "std": 0.5}, "p": {"mean": -2.0, "std": 4.0}}), ["u", "p"]


def read(*tensors):
    return lambda: [tensor.sum() for tensor in tensors]


@pytest.mark.parametrize("shape", [(16, 2, 32, 32), (64, 2, 256, 256), (2, 2, 64, 64, 64), (4096, 2, 8, 8)], ids=label)
def test_score_fields(race, compiled, device, shape):
    prediction, target = torch.randn(2, *shape, device=device)
    five = metrics.relative_l2_error, metrics.h1_error, metrics.mse, metrics.mae, metrics.relative_max_error

    def physical():
        return [NORMALIZER.denormalize_channels(FIELDS, values) for values in (prediction, target)]

    def in_one_graph():
        pair = physical()
        return torch.stack([metric(*pair) for metric in five])

    fused = compiled and compiled(in_one_graph)
    race(
        lambda: fuseval.score_fields(prediction, target, normalizer=NORMALIZER, target_fields=FIELDS),
        reference=lambda: metrics.EvalMetrics()(*physical()),
        compiled=fused and (lambda: fused().tolist()),
        read=read(prediction, target),
    )


@pytest.mark.parametrize("shape", [(16, 16, 1, 64, 64), (50, 16, 1, 64, 64)], ids=label)
def test_score_ensemble(race, device, shape):
    members, target = torch.randn(shape, device=device), torch.randn(shape[1:], device=device)
    race(lambda: fuseval.score_ensemble(members, target), reference=lambda: UQMetrics()(members, target))


class Trivial(torch.nn.Linear):
    def forward(self, x, condition, t):
        return condition


@pytest.mark.parametrize("shape", [(200, 1, 64), (200, 1, 64, 64), (32, 2, 256, 256)], ids=label)
def test_trivial_solve(race, device, shape):
    flow = NeuralODEFlow(Trivial(1, 1), target_key="target", condition_key="input")
    objective = FlowMatchingObjective(flow).to(device)
    loader = [{"input": values, "target": values} for values in torch.randn(shape).split(16)]
    race(fuseval.FlowEvaluator(objective, loader), reference=flowpde.trainers.FlowEvaluator(objective, loader))


@pytest.fixture
def atoms(device):
    """4,096 structures of 64 atoms, and predictions for them."""
    out, batch = predicted(4096, 64, device)
    return types.SimpleNamespace(out=out, batch=batch, table=torch.randn(119, device=device).double())


def test_e0_per_atom(race, atoms):
    arguments = atoms.out, atoms.batch, ["energy"], atoms.table
    race(
        lambda: fuseval.prediction_pairs(*arguments),
        reference=lambda: xnn.prediction_pairs(*arguments),
        read=read(atoms.batch.atomic_numbers, atoms.batch.batch),
    )


def test_error_sums(race, atoms):
    arguments = xnn.prediction_pairs(atoms.out, atoms.batch, ["forces"]), ["mae", "mse", "rmse"]
    race(lambda: fuseval.score(*arguments), reference=lambda: xnn.score(*arguments), read=read(*arguments[0]["forces"]))


@pytest.mark.parametrize(
    "name", ["rk_stage", "denormalize", "field_stats", "ensemble_stats", "atomization", "error_stats"]
)
def test_op(race, monkeypatch, device, atoms, name):
    x, batch = torch.randn(9, 16, 2, 128, 128, device=device), atoms.batch
    scale = torch.ones(2, dtype=torch.float64, device=device)
    arguments = {
        "rk_stage": (x[0], [x[1]], [0.1]),
        "denormalize": (x[0], scale, scale),
        "field_stats": (x[1:], x[0], scale, scale, None, 2),
        "ensemble_stats": (x[1:], x[0]),
        "atomization": (
            atoms.out["energy"],
            batch.energy,
            batch.n_atoms,
            batch.atomic_numbers,
            batch.batch,
            atoms.table,
        ),
        "error_stats": (atoms.out["forces"], batch.forces, None, batch.batch, 4096),
    }[name]

    def in_torch():
        with monkeypatch.context() as patch:
            patch.setenv("FUSEVAL_BACKEND", "torch")
            getattr(ops, name)(*arguments)

    tensors = [v for value in arguments for v in (value if isinstance(value, list) else [value]) if torch.is_tensor(v)]
    race(lambda: getattr(ops, name)(*arguments), reference=in_torch, read=read(*tensors))
