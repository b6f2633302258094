"""How a target is read: which points count, which channels form a field, and what a sample is."""

import itertools
import math
import types

import numpy as np
import pytest
import torch
from toys import Formula, echo, towards_condition

from fuseval import FlowEvaluator, VelocityField, score_ensemble, score_fields


def mse_by_every_route(prediction, target, mask):
    evaluator = echo(prediction, target, len(target), target.device, metrics=["mse"], mask_key="mask")
    evaluator.data_loader[0]["mask"] = mask
    return [
        lambda: score_fields(prediction, target, ["mse"], mask=mask)["mse"],
        lambda: score_ensemble([prediction, prediction], target, ["mse"], mask=mask)["mse"],
        lambda: evaluator()["mse"],
    ]


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 3, 3, 3), (2, 1, 3, 2, 4)])
@pytest.mark.parametrize("absent", [(), (1,), (0, 1)], ids=["whole", "no channels", "grid"])
def test_any_axis_of_a_mask_may_have_size_one(shape, absent):
    errors = torch.randn(shape)
    for full in itertools.product(*({1} if axis in absent else {1, n} for axis, n in enumerate(shape))):
        mask = (torch.arange(math.prod(full)) % 3 != 1).view(full)
        keep = mask.expand(shape)
        expected = np.mean([e[k].square().mean() for e, k in zip(errors, keep, strict=True) if k.any()])
        given = mask.view([n for axis, n in enumerate(full) if axis not in absent])
        assert score_fields(errors, 0 * errors, ["mse"], mask=given) == {"mse": pytest.approx(expected)}


@pytest.mark.parametrize(
    "mask",
    [
        [[False], [True]],
        np.array([[0], [255]], np.uint8),
        torch.tensor([[0.0], [1]]).half(),
        torch.tensor([[0, 0], [-1, -1]]),
    ],
)
def test_masks_of_two_values(device, mask):
    errors = torch.tensor([[[[1.0, 1], [3, 3]]]], device=device)
    assert [mse() for mse in mse_by_every_route(errors, 0 * errors, mask)] == pytest.approx([9] * 3)


@pytest.mark.parametrize("values", [[1, 0.25], [0, 0.5], [1.0, 2.0], [1, 4], [1, math.nan], [0, math.inf], [1, -1]])
def test_weights_are_refused_as_a_mask(values):
    errors = torch.ones(1, 1, 2)
    for mse in mse_by_every_route(errors, 0 * errors, torch.tensor(values)):
        with pytest.raises(ValueError, match=r"the mask holds .* mask > 0"):
            mse()


class ByName:
    """Like flowpde's normalizer, it splits the channels evenly among the names that it is given."""

    def denormalize_channels(self, names, x):
        parts = zip(names, x.chunk(len(names), 1), strict=True)
        return torch.cat([part * {"p": 2, "velocity": 10}[name] for name, part in parts], 1)


def stock_normalizer():
    stats = {"p": {"mean": 1.0, "std": 2.0}, "velocity": {"mean": -3.0, "std": 10.0}}
    return pytest.importorskip("flowpde.datasets").FieldNormalizer(stats)


@pytest.mark.parametrize("kind", ["stock", "by name", "by channel"])
@pytest.mark.parametrize(("p", "velocity", "grid"), [(1, 3, (5,)), (3, 2, ()), (6, 12, (2, 3))])
def test_channel_counts(device, kind, p, velocity, grid):
    std = torch.tensor([2.0] * p + [10.0] * velocity)
    normalizer = {"stock": stock_normalizer, "by name": ByName, "by channel": lambda: (0, std)}[kind]()
    options = {"normalizer": normalizer, "target_fields": {"p": p, "velocity": velocity}}
    prediction, target = torch.randn(2, 3, p + velocity, *grid, device=device)
    errors = (prediction - target).cpu().abs() * std.view(-1, *[1] * len(grid))
    overall = pytest.approx(float(errors.mean()), 1e-5)
    assert score_fields(prediction, target, ["mae"], **options)["mae"] == overall
    assert score_ensemble([prediction, prediction], target, ["crps"], **options)["crps"] == overall

    evaluator = echo(prediction, target, device=device, metrics=["mae"], **options)
    assert evaluator()["mae"] == overall
    assert evaluator.report().breakdowns["field"] == {
        "p": {"mae": pytest.approx(float(errors[:, :p].mean()), 1e-5)},
        "velocity": {"mae": pytest.approx(float(errors[:, p:].mean()), 1e-5)},
    }
    members, physical = next(evaluator.predictions())
    torch.testing.assert_close((members[0] - physical).abs().cpu(), errors[:2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fields", [{"p": 1, "velocity": np.int64(3)}, ["p", "velocity", "velocity", "velocity"]])
def test_fields_that_are_set_later(fields):
    prediction, target = torch.randn(2, 3, 4, 16)
    metrics = ["rel_l2", "rel_max", "vrmse", "spectral_low"]
    evaluator = echo(prediction, target, metrics=metrics, target_fields=["a", "b"])
    evaluator()
    evaluator.target_fields = fields
    evaluator()
    assert evaluator.report().breakdowns["field"] == {
        name: pytest.approx(score_fields(prediction[:, own], target[:, own], metrics), 1e-5)
        for name, own in (("p", slice(1)), ("velocity", slice(1, 4)))
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"p": 1, "velocity": 1}, "makes 2 channels, but the target has 4"),
        ({"p": 3}, "makes 3 channels"),
        ({"p": 0, "velocity": 4}, "'p' 0 channels"),
        ({"p": 1.5, "velocity": 2.5}, "'p' 1.5 channels"),
        ([("p", 1), ("velocity", 3)], "a dict of channel counts"),
        ({"p", "velocity"}, "no order"),
        (["a", "b", "c"], "a dict of channel counts"),
    ],
)
def test_fields_that_do_not_fit(fields, message):
    target = torch.ones(2, 4, 3)
    with pytest.raises((ValueError, TypeError), match=message):
        score_fields(target, target, target_fields=fields)


class Graph(types.SimpleNamespace):
    """Holds its entries as attributes and as items, as torch_geometric's `Data` and `Batch` do."""

    def __getitem__(self, key):
        return getattr(self, key)


NODES = torch.arange(12.0).view(6, 2)
MESH = {"input": NODES + 1, "target": NODES, "edge_index": torch.tensor([[0, 3], [1, 4]])}
MESHES = MESH | {"batch": torch.arange(6) // 3, "ptr": torch.tensor([0, 3, 6])}
ECHO = VelocityField(Formula(towards_condition))


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (Graph(**MESHES, num_graphs=2), {}),
        (Graph(**MESHES, num_graphs=2), {"prepare": lambda graph: (graph.input[:, :, None], graph.target[:, :, None])}),
        (Graph(**MESH, num_nodes=6), {}),
        (MESHES, {}),
        ((Graph(**MESHES, num_graphs=2), NODES + 1, NODES), {"condition_key": 1, "target_key": 2}),
    ],
)
def test_the_points_of_meshes_are_not_taken_for_samples(batch, options):
    evaluator = FlowEvaluator(ECHO, [batch], n_steps=1, **options)
    evaluator()
    meshes = NODES.chunk(len(evaluator.report().indices))
    assert len(meshes) == (1 if hasattr(batch, "num_nodes") else 2)
    assert evaluator.report().per_sample["rel_l2"] == pytest.approx(
        [m.numel() ** 0.5 / float(m.norm()) for m in meshes]
    )


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (Graph(**MESHES, num_graphs=2), {"prepare": lambda g: [v.view(2, 3, 2).mT for v in (g.input, g.target)]}),
        (MESH | {"input": NODES[None] + 1, "target": NODES[None]}, {}),
        ({"input": NODES + 1, "target": NODES, "batch": torch.arange(6) // 3}, {}),
    ],
)
def test_a_row_for_each_sample_is_scored(batch, options):
    assert FlowEvaluator(ECHO, [batch], n_steps=1, metrics=["mae"], **options)() == {"mae": pytest.approx(1)}
