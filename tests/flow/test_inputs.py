"""The forms that batches, normalizers and time grids take, and what bad ones are told."""

import collections
import math
import types

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from toys import Formula, Net, echo, fields, towards_condition

from fuseval import FlowEvaluator, VelocityField, score_ensemble, score_fields

X, Y = torch.linspace(1, 2, 24).view(4, 2, 3), torch.ones(4, 2, 3)
MAE = float((X - Y).mean())
ECHO = VelocityField(Formula(towards_condition))
Pair = collections.namedtuple("Pair", ["input", "target"])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(map(Pair, X, Y))


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        ([(Y, X)], {"target_key": 0, "condition_key": 1}),
        (DataLoader(list(zip(X, Y, strict=True)), 3), {"target_key": 1, "condition_key": 0}),
        (DataLoader(Stream(), 3), {}),
        ([torch.stack([X, Y])], {"prepare": tuple}),
        ([{"input": X[:0], "target": Y[:0]}, {"input": X.double(), "target": Y.double()}], {}),
    ],
)
def test_batches(loader, options):
    assert FlowEvaluator(ECHO, loader, n_steps=1, metrics="mae", **options)() == {"mae": pytest.approx(MAE)}


def test_a_nested_condition_and_none(every_optimization):
    nested = VelocityField(Formula(lambda x, c, t: c["a"] * c["b"][0].view(-1, 1, 1) - x))
    loader = [{"input": {"a": X, "b": [torch.ones(4, dtype=torch.int64), None]}, "target": Y}] * 2
    evaluator = FlowEvaluator(nested, loader, n_steps=1, metrics=["mae"])
    assert evaluator()["mae"] == pytest.approx(MAE) and "tracing" in evaluator.explain().optimizations
    alone = VelocityField(Formula(lambda x, c, t: 3 - x if c is None else x))
    assert FlowEvaluator(alone, [{"target": Y}], n_steps=1)()["rel_l2"] == pytest.approx(2)


def test_grids_that_change_from_batch_to_batch(every_optimization):
    loader = [{"input": torch.full((2, 1, n), 1.0 + n), "target": torch.ones(2, 1, n)} for n in (4, 4, 7, 4)]
    assert FlowEvaluator(ECHO, loader, n_steps=1)()["rel_l2"] == pytest.approx(19 / 4)


def test_a_loader_that_reuses_its_buffer(every_optimization):
    def batches():
        batch = {"input": torch.zeros(2, 1, 3), "target": torch.ones(2, 1, 3)}
        for _ in range(3):
            batch["input"] += 1
            yield batch

    assert FlowEvaluator(ECHO, batches(), n_steps=1)()["rel_l2"] == pytest.approx(1)


MEAN, STD = torch.tensor([10.0, 0]).view(1, 2, 1), torch.tensor([2.0, 4]).view(1, 2, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"normalizer": (MEAN, STD)},
        {"normalizer": {"mean": [10, 0], "std": STD.flatten().numpy()}},
        {"normalizer": types.SimpleNamespace(mean=MEAN[0], std=STD[0])},
        {"normalizer": types.SimpleNamespace(inverse_transform=lambda x: x.mul_(STD).add_(MEAN), mean=0, std=1)},
        {"normalizer": types.SimpleNamespace(denormalize=lambda x: x * STD + MEAN, mean=0, std=1)},
        {"denormalize": lambda x: x * STD + MEAN},
    ],
)
@pytest.mark.parametrize("target_normalized", [True, False])
def test_normalizers(options, target_normalized):
    p, y = X * STD + MEAN, Y * STD + MEAN
    evaluator = echo(X, Y if target_normalized else y, target_normalized=target_normalized, **options)
    assert evaluator() == pytest.approx(score_fields(p, y, ["rel_l2"]), rel=1e-5)
    torch.testing.assert_close(next(evaluator.predictions()), (p[None, :2], y[:2]))


def test_time_grids():
    field, loader = VelocityField(Formula(lambda x, c, t: (2 * t).expand_as(x))), [{"target": Y}]
    ends = [
        next(FlowEvaluator(field, loader, solver=solver, times=times).predictions())[0]
        for solver, times in [("heun", [0, 0.1, 1]), ("heun", torch.linspace(1, 0, 4)), ("dopri5", [1, 0])]
    ]
    torch.testing.assert_close(ends[0] - 1, ends[1] + 1)
    torch.testing.assert_close(ends[2], ends[1], atol=1e-4, rtol=0)


def test_a_half_precision_model_is_integrated_in_float32():
    model, loader = Net(), DataLoader(fields(), 8)
    expected = FlowEvaluator(VelocityField(model), loader)()
    assert FlowEvaluator(VelocityField(model.bfloat16()), loader)() == pytest.approx(expected, rel=5e-3)


def test_sweep():
    evaluator = FlowEvaluator(VelocityField(Net()), DataLoader(fields(), 8), tune=False)
    sweep = evaluator.sweep(n_steps=[1, 8], solver=["euler", "rk4"])
    assert [row["model_calls"] for row in sweep] == [1, 8, 4, 32] and evaluator.n_steps == 50
    evaluator.n_steps, evaluator.solver = 1, "rk4"
    assert sweep[2]["rel_l2"] == evaluator()["rel_l2"]
    assert sweep.cheapest(math.inf) is sweep[0] and sweep.cheapest(0)["rel_l2"] == min(row["rel_l2"] for row in sweep)


def test_predictions_leave_the_model_alone_between_batches():
    field = VelocityField(Formula(lambda x, c, t: torch.randn_like(x)))
    evaluator, errors = (FlowEvaluator(field, DataLoader(fields(), 8, shuffle=True), n_steps=2, metrics=["mse"]), [])
    for members, target in evaluator.predictions():
        assert field.training and torch.is_grad_enabled()
        errors.append((members[0] - target).square() + 0 * torch.rand(1))
    assert float(torch.cat(errors).mean()) == pytest.approx(evaluator()["mse"])


BATCH = [{"input": X, "target": Y}]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FlowEvaluator(ECHO, [])(), "no batches"),
        (lambda: FlowEvaluator(ECHO, DataLoader([], 2))(), "no batches"),
        (lambda: FlowEvaluator(ECHO, [{"f": X, "target": Y}])(), "batch 0 has no key 'input'; it has 'f', 'target'"),
        (lambda: FlowEvaluator(ECHO, [(X, Y)])(), "Pass an index as target_key="),
        (lambda: FlowEvaluator(ECHO, [X])(), "bare tensor"),
        (lambda: FlowEvaluator(ECHO, BATCH, n_steps=0), "n_steps is 0"),
        (lambda: FlowEvaluator(ECHO, BATCH, n_steps=10**9), "1,000,000"),
        (lambda: FlowEvaluator(ECHO, BATCH, solver="rk5")(), "unknown solver 'rk5'"),
        (lambda: FlowEvaluator(ECHO, BATCH, nsteps=5)(), "takes no options; got nsteps"),
        (lambda: FlowEvaluator(ECHO, BATCH, times=[0, 1, 0.5])(), "rise or fall"),
        (lambda: FlowEvaluator(ECHO, BATCH, average="mean"), "average is 'mean'"),
        (lambda: FlowEvaluator(ECHO, BATCH, precision="fp16"), "precision is 'fp16'"),
        (lambda: FlowEvaluator(ECHO, BATCH, metrics=["crps"]), "at least 2 ensemble members"),
        (lambda: FlowEvaluator(ECHO, BATCH, metrics=[lambda p, y: 0, lambda p, y: 1]), "two metrics are named"),
        (lambda: FlowEvaluator(ECHO, BATCH, metrics=[torch.sub])(), r"returned shape \(4, 2, 3\)"),
        (lambda: FlowEvaluator(ECHO, BATCH, normalizer=torch.exp), "denormalize="),
        (lambda: FlowEvaluator(ECHO, BATCH, normalizer=([1, 2, 3], 1))(), "3 means for a target of 2 channels"),
        (lambda: FlowEvaluator(ECHO, BATCH, normalizer=(Y[0], 1)), "a value per channel"),
        (lambda: FlowEvaluator(ECHO, BATCH).report(), "call the evaluator first"),
        (lambda: FlowEvaluator(Net(), BATCH)(), "VelocityField"),
        (lambda: FlowEvaluator(VelocityField(Formula(lambda x, c, t: x[:, :1])), BATCH)(), r"shape \(4, 1, 3\)"),
        (lambda: score_fields(X, Y[:, :1]), r"shape \(4, 2, 3\) and the target \(4, 1, 3\)"),
        (lambda: score_fields(X[:0], Y[:0]), "nothing to score"),
        (lambda: score_fields(X, Y, mask=Y[:, :, :2]), "the mask has shape"),
        (lambda: score_fields(X, Y, ["h1_physical"], spacing=[1, 2]), "spacing is"),
        (lambda: score_ensemble(X[None], Y), "at least 2 ensemble members"),
        (lambda: score_ensemble(X, Y), "the members have shape"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError, KeyError, RuntimeError, AttributeError), match=message):
        call()
    assert ECHO.training


def test_a_one_shot_iterator_is_not_read_twice():
    evaluator = FlowEvaluator(ECHO, iter(BATCH * 4), max_batches=2)
    evaluator()
    with pytest.raises(RuntimeError, match="one-shot"):
        evaluator()
