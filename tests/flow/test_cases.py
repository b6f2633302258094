"""Faults that evaluators and solvers are known for, each with its right value."""

import math
import random
import weakref

import numpy as np
import pytest
import torch
from properties import given, st
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from toys import Formula, Net, echo, fields

from fuseval import FlowEvaluator, VelocityField, score_ensemble, score_fields
from fuseval.fields.metrics import DEFAULT_ENSEMBLE_METRICS, FIELD_METRICS

ZERO = [{"input": torch.zeros(3, 1, 4), "target": torch.zeros(3, 1, 4)}]


def solve(function, device="cpu", dtype=torch.float32, **options):
    """The noise, and what the solver makes of it."""
    runs = [(lambda x, c, t: 0 * x, {}), (function, options)]
    evaluators = (FlowEvaluator(VelocityField(Formula(f)).to(device, dtype), ZERO, **o) for f, o in runs)
    return [next(evaluator.predictions())[0].cpu() for evaluator in evaluators]


def test_a_short_last_batch_weighs_by_its_samples(device):
    arguments = torch.tensor([1.0, 1, 4]).view(3, 1, 1), torch.ones(3, 1, 1), 2, device
    assert echo(*arguments, metrics=["rel_l2", "mse"])() == pytest.approx({"rel_l2": 1, "mse": 3}, rel=1e-6)
    by_batch = echo(*arguments, metrics=["rel_l2", "mse"], average="batch")()
    assert by_batch == pytest.approx({"rel_l2": 1.5, "mse": 4.5}, rel=1e-6)


def test_half_precision_does_not_overflow(device):
    target = torch.full((1, 1, 64, 64), 8.0, dtype=torch.float16, device=device)
    assert score_fields(target + 1, target)["rel_l2"] == pytest.approx(0.125, rel=1e-7)
    assert echo(target + 1, target, device=device)()["rel_l2"] == pytest.approx(0.125, rel=1e-6)


def test_one_nan_shows_in_every_metric(device):
    members, target = torch.randn(3, 5, 2, 6, 6, device=device), torch.randn(5, 2, 6, 6, device=device)
    members[1, 2, 0, 3, 3] = torch.nan
    values = score_ensemble(members, target, [*FIELD_METRICS, *DEFAULT_ENSEMBLE_METRICS])
    assert [name for name, value in values.items() if not math.isnan(value)] == []
    assert all(map(math.isnan, echo(members[1], target, device=device, metrics=list(FIELD_METRICS))().values()))


@pytest.mark.parametrize(("solver", "step"), [("euler", 0), ("midpoint", 1 / 16), ("heun", 1 / 2), ("rk4", 11 / 54)])
def test_one_step_of_a_quartic(device, solver, step):
    noise, end = solve(lambda x, c, t: (t**4).expand_as(x), device, solver=solver, n_steps=1)
    torch.testing.assert_close(end, noise + step)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("midpoint", 2), ("heun", 2), ("rk4", 4)])
def test_order_of_convergence(cpu_backend, solver, order):
    errors = []
    for n_steps in (20, 40):
        noise, end = solve(lambda x, c, t: x * (1 + t), dtype=torch.float64, solver=solver, n_steps=n_steps)
        errors.append(float((end - noise * math.exp(1.5)).norm()))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.2)


def test_a_model_that_returns_the_same_buffer(device):
    buffer = torch.empty(3, 1, 4, device=device)
    field = VelocityField(nn.Linear(1, 1).to(device), lambda model, x, c, t: buffer.copy_(x))
    end = next(FlowEvaluator(field, ZERO, solver="rk4", n_steps=1).predictions())[0]
    torch.testing.assert_close(end.cpu(), solve(lambda x, c, t: x)[0] * 2.708333)


def change_weights(model, how):
    new = Net().state_dict()
    if how == "assign":
        return model.load_state_dict(new, assign=True)
    for name, parameter in model.named_parameters():
        if how == "copy_":
            with torch.no_grad():
                parameter.copy_(new[name])
        elif how == "data.copy_":
            parameter.data.copy_(new[name])
        else:
            parameter.data = new[name]


@pytest.mark.parametrize("how", ["copy_", "data.copy_", "data =", "assign"])
def test_new_weights_are_scored(every_optimization, how):
    field, loader = VelocityField(Net()), DataLoader(fields(), 4)
    evaluator = FlowEvaluator(field, loader, n_steps=3)
    before = evaluator()
    change_weights(field.model, how)
    after = evaluator()
    assert "tracing" in evaluator.explain().optimizations and after != pytest.approx(before, rel=1e-3)
    assert after == pytest.approx(FlowEvaluator(field, loader, n_steps=3, tune=False)(), rel=1e-6)


@pytest.mark.parametrize("kind", ["global", "loader's", "sampler's", "persistent", "unbatched"])
def test_a_shuffled_loader_leaves_the_generators_alone(kind):
    own, data = torch.Generator().manual_seed(5), fields()
    options = {
        "global": {"shuffle": True},
        "loader's": {"shuffle": True, "generator": own},
        "sampler's": {"sampler": RandomSampler(data, generator=own)},
        "persistent": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        "unbatched": {"shuffle": True, "generator": own, "batch_size": None},
    }[kind]
    noisy = Formula(lambda x, c, t: c * (random.random() + np.random.rand()) + torch.rand_like(x))
    evaluator = FlowEvaluator(VelocityField(noisy), DataLoader(data, **{"batch_size": 4} | options), n_steps=2)

    def states():
        return (
            torch.get_rng_state().tolist(),
            own.get_state().tolist(),
            random.getstate(),
            repr(np.random.get_state()),
        )

    before, first = states(), evaluator()
    assert states() == before
    torch.rand(3, generator=own), torch.rand(3), random.random()
    assert evaluator() == evaluator() == first


@pytest.mark.parametrize("fails", [False, True])
def test_each_modules_mode_is_restored(fails):
    model, seen = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1), nn.Dropout()), set()
    model[0].eval()

    def call(model, x, condition, t):
        seen.update(module.training for module in model.modules())
        return model(x) if not fails else 1 / 0

    with pytest.raises(ZeroDivisionError) if fails else torch.enable_grad():
        FlowEvaluator(VelocityField(model, call), ZERO)()
    assert seen == {False} and [m.training for m in model.modules()] == [True, False, True, True]


def test_the_objectives_own_source_is_used(device):
    pytest.importorskip("flowpde")
    from flowpde.flows import NeuralODEFlow
    from flowpde.flows.components import GaussianSource
    from flowpde.objectives import FlowMatchingObjective

    flow = NeuralODEFlow(Formula(lambda x, c, t: 0 * x), target_key="target", condition_key="input")
    objective = FlowMatchingObjective(flow, source=GaussianSource(3.0)).to(device)
    loader = [{"input": torch.zeros(8, 1, 2000), "target": torch.zeros(8, 1, 2000)}]
    evaluator = FlowEvaluator(objective, loader, n_steps=1, metrics=["mse"])
    assert evaluator()["mse"] == pytest.approx(9, rel=0.03)
    objective.source.std = 2.0
    assert evaluator()["mse"] == pytest.approx(4, rel=0.03)


def test_no_spurious_last_step():
    times = []
    FlowEvaluator(VelocityField(Formula(lambda x, c, t: times.append(t[0].item()) or x)), ZERO, n_steps=61)()
    assert times == (torch.arange(61.0) * (torch.tensor(1.0) / 61)).tolist()


def test_memory_is_flat_in_the_steps():
    def most_states_alive(n_steps):
        states, counts = [], []

        def velocity(x, condition, t):
            states.append(weakref.ref(x))
            counts.append(sum(state() is not None for state in states[-20:]))
            return -x

        FlowEvaluator(VelocityField(Formula(velocity)), ZERO, n_steps=n_steps, solver="rk4", tune=False)()
        return max(counts)

    assert most_states_alive(1000) == most_states_alive(10) <= 3


@given(st.integers(1, 23), st.booleans(), st.integers(1, 3))
def test_noise_by_sample_ignores_batch_size_and_order(batch_size, shuffle, members):
    field = VelocityField(Formula(lambda x, c, t: c * x.sin()))
    options = {"noise": "sample", "n_steps": 2, "ensemble_size": members, "metrics": ["mae", "rel_l2"], "tune": False}
    loaders = DataLoader(fields(), 2), DataLoader(fields(), batch_size, shuffle)
    a, b = (FlowEvaluator(field, loader, **options)() for loader in loaders)
    assert (a["mae"], a["rel_l2"]) == pytest.approx((b["mae"], b["rel_l2"]), rel=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        {"n_steps": 7},
        {"seed": 3},
        {"precision": "bf16", "tune": False},
        {"data_loader": DataLoader(fields(9), 9)},
        {"ensemble_size": 2},
        {"solver": "heun"},
    ],
)
def test_attributes_are_read_on_each_call(every_optimization, change):
    options = {"objective": VelocityField(Net()), "data_loader": DataLoader(fields(), 4), "n_steps": 3}
    evaluator = FlowEvaluator(**options)
    before = evaluator()
    for name, value in change.items():
        setattr(evaluator, name, value)
    assert evaluator() == pytest.approx(FlowEvaluator(**options | change)(), rel=1e-6) != before


def test_fair_crps_of_two_members(device):
    got = score_ensemble(
        torch.tensor([0.0, 2], device=device).view(2, 1, 1, 1), torch.full((1, 1, 1), 3.0, device=device)
    )
    assert (got["crps"], got["adjusted_ratio"]) == pytest.approx((1, 0.866025), rel=1e-6)


def test_offset_members_do_not_cancel(device):
    members = torch.tensor([10000.0, 10001] * 13, device=device).view(26, 1, 1, 1)
    assert score_ensemble(members, members[0])["energy_score"] == pytest.approx(0.24, rel=1e-6)


def test_the_callers_autocast_and_inference_mode_change_nothing():
    evaluator = FlowEvaluator(VelocityField(Net()), DataLoader(fields(), 4), n_steps=2, tune=False)
    with torch.autocast("cpu"), torch.inference_mode():
        inside = evaluator()
        assert torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
    assert inside == evaluator()
