"""The public functions on tiny, huge and awkward inputs, against the references. `make bench-wide` runs these."""

import flowpde.trainers
import pytest
import torch
import workloads
import xnn.common.benchmark as xnn
from flowpde.utils.metrics import EvalMetrics
from flowpde.utils.uq_metrics import UQMetrics
from torch.utils.data import DataLoader
from xnn.common.data import AtomicDataset, collate

import fuseval

pytestmark = pytest.mark.wide
OTHER_DTYPES = [torch.float64, torch.float16, torch.bfloat16]
ERRORS, TARGETS = ["mae", "rmse"], ["energy", "forces"]


def cases(names, shapes, usual):
    """Each shape in float32, and the usual one in the other dtypes."""
    rows = [(shape, torch.float32) for shape in shapes] + [(usual, dtype) for dtype in OTHER_DTYPES]
    return pytest.mark.parametrize(names, rows, ids=workloads.label)


@pytest.mark.parametrize("metrics", [None, ["rel_l2"]], ids=["five", "one"])
@cases(
    "shape, dtype",
    [(4, 1, 16), (32, 1, 1024), (16, 2, 64, 64), (160, 2, 64, 64), (1, 1, 2048, 2048), (1, 1, 128, 128, 128),
     (100000, 1, 8), (8, 512, 8, 8)],
    usual=(16, 2, 64, 64),
)  # fmt: skip
def test_fields(race, shape, dtype, metrics):
    pair = torch.randn(2, *shape).to(dtype).unbind()
    race(lambda: fuseval.score_fields(*pair, metrics), reference=lambda: EvalMetrics(metrics)(*pair))


@cases(
    "shape, dtype",
    [(2, 4, 1, 16), (2, 16, 1, 64, 64), (8, 16, 1, 64, 64), (256, 4, 1, 32, 32), (4, 1, 1, 512, 512), (8, 10000, 1, 8)],
    usual=(8, 16, 1, 64, 64),
)
def test_ensemble(race, shape, dtype):
    pair = torch.randn(shape).to(dtype), torch.randn(shape[1:]).to(dtype)
    wider = torch.promote_types(dtype, torch.float32)  # the reference takes no half precision
    race(lambda: fuseval.score_ensemble(*pair), reference=lambda: UQMetrics()(*(v.to(wider) for v in pair)))


@cases("shape, dtype", [(30,), (10_000,), (1_000_000,), (10_000_000,)], usual=(1_000_000,))
def test_score(race, shape, dtype):
    pairs = {"forces": torch.randn(2, *shape).to(dtype).unbind()}
    race(lambda: fuseval.score(pairs, ERRORS), reference=lambda: xnn.score(pairs, ERRORS))


@pytest.mark.parametrize("shape", [(1, 3), (16, 20), (1, 100_000), (4096, 64), (1_000_000, 3)], ids=workloads.label)
def test_pairs(race, shape):
    out, batch = workloads.predicted(*shape)
    arguments = out, batch, TARGETS, torch.randn(119).double()
    race(lambda: fuseval.prediction_pairs(*arguments), reference=lambda: xnn.prediction_pairs(*arguments))


@pytest.mark.parametrize("count", [10, 1000, 100_000])
def test_fit(race, count):
    structures = list(workloads.structures(min(count, 1000), periodic=False)) * max(1, count // 1000)
    race(lambda: fuseval.fit_atomic_energies(structures), reference=lambda: xnn.fit_atomic_energies(structures))


class Free(torch.nn.Module):
    """A potential that costs nothing, so that the rest shows."""

    def forward(self, batch):
        return {"energy": batch.energy + 1, "forces": batch.pos}


def potential_sides(model, loader, through):
    def scored(package):
        return lambda: package.score(package.collect_predictions(model, loader, "cpu", TARGETS), ERRORS)

    return scored(fuseval) if through == "collect" else fuseval.AtomisticEvaluator(model, loader), scored(xnn)


@pytest.mark.parametrize("through", ["evaluator", "collect"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 3), (1000, 1, 20), (64, 16, 20), (1, 1, 100_000), (1000, 1000, 3)], ids=workloads.label
)
def test_free_potential(race, shape, through):
    """The shape is batches, structures in each, and atoms in each."""
    ours, reference = potential_sides(Free(), [workloads.predicted(*shape[1:])[1]] * shape[0], through)
    race(ours, reference=reference)


@pytest.mark.parametrize("through", ["evaluator", "collect"])
@pytest.mark.parametrize("shape", [(4, 10), (32, 20), (2560, 20), (8192, 3), (1, 4000)], ids=workloads.label)
def test_schnet(race, shape, through):
    """The shape is structures, and atoms in each."""
    count, atoms = shape
    data = AtomicDataset(list(workloads.structures(count, False, (atoms, atoms))), 3.0 if atoms > 1000 else 5.0)
    ours, reference = potential_sides(workloads.xnn_model("schnet"), DataLoader(data, 16, collate_fn=collate), through)
    race(ours, reference=reference)


@pytest.mark.parametrize(
    ("name", "samples", "steps", "members"),
    [("mlp", 4, 1, 1), ("mlp", 200, 1, 1), ("mlp", 200, 4, 1), ("mlp", 4, 50, 1), ("mlp", 2000, 50, 1),
     ("mlp", 8, 10, 256), ("burgers", 1, 50, 1), ("burgers", 200, 1, 1), ("unet", 1, 50, 1), ("unet", 64, 2, 1),
     ("poisson", 1, 10, 2)],
)  # fmt: skip
def test_flow(race, name, samples, steps, members):
    objective, loader, options = workloads.flow(name, samples=samples)
    options |= {"n_steps": steps, "ensemble_size": members}
    ours, reference = (side.FlowEvaluator(objective, loader, **options) for side in (fuseval, flowpde.trainers))
    race(ours, reference=reference)
