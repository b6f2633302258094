"""Whatever a model does, tuning gives the number of `tune=False`: now, and after it has changed."""

import functools
import random
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import Net, fields, scope, used

from fuseval import FlowEvaluator, VelocityField
from fuseval.flow.sampling import Sampling


class Awkward(Net):
    """Misbehaves through `quirk(self, v, x, condition, t)` while `active` is set."""

    def __init__(self, quirk, active):
        super().__init__()
        self.quirk, self.active = quirk, active
        self.calls, self.history, self.cache, self.peak = 0, [], None, 0.0
        self.generator, self.numpy = torch.Generator().manual_seed(3), np.random.default_rng(3)
        self.array = np.zeros(1)
        self.notes = {}
        self.block = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8))
        self.norm = nn.BatchNorm1d(1)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, condition, t):
        v = self.block(super().forward(x, condition, t))
        return self.quirk(self, v, x, condition, t.view(-1, 1, 1)) if self.active else v


def counting(m, v, x, c, t):
    m.calls += 1
    return v * (2 if m.calls > 20 else 1)


def remembering(m, v, x, c, t):
    previous, m.cache = m.cache, v
    return v if previous is None or previous.shape != v.shape else v + previous


def caching_the_first_batch(m, v, x, c, t):
    m.cache = c.std() if m.cache is None else m.cache
    return v * m.cache


def caching_by_identity(m, v, x, c, t):
    if m.cache is None or m.cache[0] is not c:
        m.cache = c, c.sin()
    return v + m.cache[1]


def writing_to_a_copy_of_the_context(m, v, x, c, t):
    context = c.tanh()
    v = v + context
    changed = context.clone()
    changed[..., :4] = 0
    return v * changed


def scratching(m, v, x, c, t):
    m.cache = v.tanh()
    return m.cache + x


def noting_features(m, v, x, c, t):
    m.cache = {"hidden": v.tanh(), "state": None}
    return v + x


def lending_an_attribute(m, v, x, c, t):
    m.cache = v
    v, m.cache = v.cos() * float(t[0]) + m.cache, None
    return v


def latching(m, v, x, c, t):
    m.peak = max(m.peak, float(v.abs().max()))
    return v / m.peak


def latching_late(m, v, x, c, t):
    m.peak = 1.0 if c.abs().max() > 50 else m.peak
    return v + m.peak


def logging(m, v, x, c, t):
    m.history.append(None)
    return v + len(m.history) // 30


def writing_through_a_view(m, v, x, c, t):
    out = torch.zeros_like(v)
    flat = out.view(-1)
    out[..., :4] = v[..., 4:]
    out += t
    return flat.view_as(v) + v


def reading_what_it_wrote(m, v, x, c, t):
    box = torch.zeros(1)
    box[0] = t[0, 0, 0]
    return -v if 0.4 < box.item() < 0.6 else v


class Clock:
    """State several steps away from the model."""

    running: ClassVar = {}

    def __init__(self):
        self.hands = SimpleNamespace(inner=SimpleNamespace(ticks=0))

    @classmethod
    def of(cls, model):
        return cls.running.setdefault(model, cls())

    def tick(self):
        self.hands.inner.ticks += 1
        return self.hands.inner.ticks


class Number:
    __slots__ = ("value",)


class Constant(Number):
    """As mpmath's π, which makes its value anew each time."""

    value = property(lambda self: [0.5])


CONSTANT = Constant()


@functools.cache
def grid(size):
    return torch.linspace(0, 1, size)


def rescaling_above(limit):
    return lambda m, v, x, c, t: v / (c.abs().max() / limit).clamp(min=1)


# What is compiled, and whether rows are regrouped. None: that depends on the data.
STEPS_DOWN = "MODULES", False
WHOLE = "CALL", False
EVERYTHING = "CALL", True
ZOO = {
    "torch noise": (lambda m, v, x, c, t: v + torch.randn_like(v), STEPS_DOWN),
    "own generator": (lambda m, v, x, c, t: v + torch.randn(v.shape, generator=m.generator), STEPS_DOWN),
    "dropout": (lambda m, v, x, c, t: nn.functional.dropout(v, 0.5, training=True), STEPS_DOWN),
    "python noise": (lambda m, v, x, c, t: v * random.random(), STEPS_DOWN),
    "numpy noise": (lambda m, v, x, c, t: v * np.random.rand(), STEPS_DOWN),
    "numpy generator": (lambda m, v, x, c, t: v * m.numpy.random(), STEPS_DOWN),
    "counter": (counting, STEPS_DOWN),
    "growing list": (logging, STEPS_DOWN),
    "buffer": (lambda m, v, x, c, t: v * m.total.add_(0.01), STEPS_DOWN),
    "running statistics": (lambda m, v, x, c, t: m.norm.train()(v) + m.norm.running_mean, STEPS_DOWN),
    "recurrent": (remembering, STEPS_DOWN),
    "latch": (latching, STEPS_DOWN),
    "cache by identity": (caching_by_identity, STEPS_DOWN),
    "writes to x": (lambda m, v, x, c, t: v + x.mul_(0.9), STEPS_DOWN),
    "writes to the condition": (lambda m, v, x, c, t: v + c.mul_(0.9), STEPS_DOWN),
    "branch on x": (lambda m, v, x, c, t: v if x.abs().max() < 2.5 else -v, None),
    "branch on t": (lambda m, v, x, c, t: v if t[0] < 0.5 else -v, STEPS_DOWN),
    "branch at midway": (lambda m, v, x, c, t: -v if 0.4 < t[0] < 0.6 else v, None),
    "any row above a threshold": (lambda m, v, x, c, t: v * t * (1 - t) if (c > 2.8).any() else v, None),
    "asserts on t": (lambda m, v, x, c, t: v if t.max() <= 1 else None, EVERYTHING),
    "asserts on x": (lambda m, v, x, c, t: v if x.isfinite().all() else None, EVERYTHING),
    "assertion op": (lambda m, v, x, c, t: torch._assert_async(v.abs().max() < 99, "large") or v, WHOLE),
    "matrix inverse": (lambda m, v, x, c, t: v @ (c.mT @ c + torch.eye(8, device=c.device)).inverse(), WHOLE),
    "tolist": (lambda m, v, x, c, t: v * t.flatten().tolist()[0], STEPS_DOWN),
    "numpy": (lambda m, v, x, c, t: v + torch.from_numpy(np.sin(x.numpy())), STEPS_DOWN),
    "boolean index": (lambda m, v, x, c, t: v + x[x > 0].sum() / 50, None),
    "lent attribute": (lending_an_attribute, STEPS_DOWN),
    "noise at midway": (lambda m, v, x, c, t: v + torch.randn_like(v) if 0.4 < t[0] < 0.6 else v, None),
    "guidance interval": (lambda m, v, x, c, t: v + ((t[0] - 0.5).abs() < 0.1).float().expand_as(v), None),
    "tensor of a tensor": (lambda m, v, x, c, t: v * ((torch.tensor([t[0, 0, 0]]) - 0.5).abs() > 0.1), STEPS_DOWN),
    "read after a write": (reading_what_it_wrote, None),
    "rebinds data": (lambda m, v, x, c, t: setattr(m.total, "data", m.total + 0.01) or v * m.total, STEPS_DOWN),
    "array counter": (lambda m, v, x, c, t: v * float(np.add(m.array, 0.01, out=m.array)[0]), STEPS_DOWN),
    "batch mean": (lambda m, v, x, c, t: v - v.mean(0), WHOLE),
    "neighbour": (lambda m, v, x, c, t: v + x.roll(1, 0), WHOLE),
    "cumulative": (lambda m, v, x, c, t: v + x.flip(0).cumsum(0).flip(0), WHOLE),
    "batch size": (lambda m, v, x, c, t: v / len(v), WHOLE),
    "row position": (lambda m, v, x, c, t: v + torch.arange(len(v)).view(-1, 1, 1), WHOLE),
    "rescale above a threshold": (rescaling_above(2.8), WHOLE),
    "rescale that scrubs NaN": (lambda m, v, x, c, t: v / (c.nan_to_num().abs().max() / 2.8).clamp(min=1), WHOLE),
    "mixes at midway": (lambda m, v, x, c, t: torch.where((t - 0.5).abs() < 0.2, v.mean(0), v), WHOLE),
    "label of the first row": (lambda m, v, x, c, t: v + (c[:1, :, :1] > 0), WHOLE),
    "branch on the batch size": (lambda m, v, x, c, t: v if len(v) == 4 else -v, None),
    "threshold on the batch size": (lambda m, v, x, c, t: v if len(v) < 4 else v.tanh(), EVERYTHING),
    "legacy constructor": (lambda m, v, x, c, t: v * torch.Tensor(list(c[:, 0, 0])).view(-1, 1, 1), STEPS_DOWN),
    "branch in inference mode": (
        torch.inference_mode()(lambda m, v, x, c, t: v * (2 if t[0] < 0.4 else 1)),
        STEPS_DOWN,
    ),
    "DLPack": (lambda m, v, x, c, t: v * float(np.from_dlpack(x).mean()), STEPS_DOWN),
    "written, then read": (lambda m, v, x, c, t: v * torch.zeros(1).add_(c.mean()).tolist()[0], STEPS_DOWN),
    "global counter in a helper": (lambda m, v, x, c, t: v * (1 + Clock.of(m).tick() // 20), STEPS_DOWN),
    "writes to a copy of the context": (writing_to_a_copy_of_the_context, EVERYTHING),
    "notes by shape": (lambda m, v, x, c, t: v * m.notes.setdefault(f"plan {v.shape}", 2), EVERYTHING),
    "counters by shape": (lambda m, v, x, c, t: v * (1 + m.notes.setdefault(v.shape, Clock()).tick() // 9), STEPS_DOWN),
    "first size noted": (lambda m, v, x, c, t: v * m.notes.setdefault("rows", len(v)), None),
    "first value by shape": (lambda m, v, x, c, t: v * m.notes.setdefault(len(v), int(9 * c.max())), None),
    "cache of a function": (lambda m, v, x, c, t: v + grid(v.shape[2]), EVERYTHING),
    "profiled": (torch.profiler.record_function("block")(lambda m, v, x, c, t: v.sin()), EVERYTHING),
    "first-use cache": (caching_the_first_batch, EVERYTHING),
    "scratch attribute": (scratching, EVERYTHING),
    "scratch dict with a gap": (noting_features, EVERYTHING),
    "slot behind a property": (lambda m, v, x, c, t: v * CONSTANT.value[0], EVERYTHING),
    "writes to t": (lambda m, v, x, c, t: v + t.mul_(3) + t, EVERYTHING),
    "writes through a view": (writing_through_a_view, EVERYTHING),
    "scalar time": (lambda m, v, x, c, t: v + t[:1].expand_as(v).sin(), EVERYTHING),
    "returns its input": (lambda m, v, x, c, t: x, EVERYTHING),
    "ignores x": (lambda m, v, x, c, t: c * t, EVERYTHING),
    "constant": (lambda m, v, x, c, t: v * torch.tensor(m.out.weight.abs().max().item()), EVERYTHING),
    "NaN in one row": (lambda m, v, x, c, t: v * (2.8 - c.abs().amax(2, True)).sqrt(), EVERYTHING),
}


def outcome(evaluator):
    return scope(evaluator), "regrouping" in used(evaluator)


def twins(build, **options):
    """A tuned evaluator and a plain one, each on its own copy of a model."""
    evaluators = []
    for tune in (True, False):
        torch.manual_seed(0)
        loader = DataLoader(fields(), 4)
        evaluators.append(FlowEvaluator(VelocityField(build()), loader, n_steps=4, tune=tune, **options))
    return evaluators


def same(tuned, plain):
    assert tuned() == pytest.approx(plain(), rel=2e-6, nan_ok=True), tuned.explain()
    ours, theirs = (evaluator.report().per_sample["rel_l2"] for evaluator in (tuned, plain))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("from_the_start", [True, False])
def test_the_zoo(every_optimization, name, from_the_start):
    quirk, expected = ZOO[name]
    evaluators = twins(lambda: Awkward(quirk, from_the_start), ensemble_size=2)
    for _ in range(2):
        same(*evaluators)
        for evaluator in evaluators:
            evaluator.objective.model.active = True
    same(*evaluators)
    if from_the_start and expected is not None:
        assert outcome(evaluators[0]) == expected, evaluators[0].explain()


CHANGES = {
    "hook": lambda m: m.lift.register_forward_hook(lambda module, inputs, out: out.clamp(max=1.5)),
    "submodule": lambda m: m.time.__setitem__(1, nn.Tanh()),
    "attribute": lambda m: setattr(m, "quirk", rescaling_above(2.0)),
    "parametrization": lambda m: nn.utils.parametrizations.weight_norm(
        m.out
    ).parametrizations.weight.original0.data.mul_(2),
    "dtype": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls(every_optimization, change):
    evaluators = twins(lambda: Awkward(rescaling_above(1e30), change == "attribute"))
    same(*evaluators)
    for evaluator in evaluators:
        CHANGES[change](evaluator.objective.model)
    same(*evaluators)
    assert scope(evaluators[0]) == "CALL"


def test_a_constant_that_only_later_rows_feel(every_optimization):
    evaluators = twins(lambda: Awkward(lambda m, v, x, c, t: v * c.clamp(max=m.peak + 2.5), True))
    same(*evaluators)
    for evaluator in evaluators:
        evaluator.objective.model.peak = -0.3
    same(*evaluators)


def test_other_wiring_of_the_same_ops(every_optimization):
    evaluators = twins(
        lambda: Awkward(lambda m, v, x, c, t: v + ((t - 0.5).abs() < 0.1) * (c.sin(), v.sin())[m.calls], True)
    )
    same(*evaluators)
    for evaluator in evaluators:
        evaluator.objective.model.calls = 1
    same(*evaluators)


def test_a_condition_with_python_values(every_optimization):
    model = nn.Conv1d(1, 1, 3, padding=1)
    field = VelocityField(model, lambda model, x, c, t: model(x + c["f"]) * c["viscosity"])
    loader = [
        {"input": {"f": torch.randn(4, 1, size), "viscosity": size / 10}, "target": torch.randn(4, 1, size)}
        for size in (8, 8, 640)
    ]
    same(*(FlowEvaluator(field, loader, n_steps=2, tune=tune) for tune in (True, False)))


def test_agreement_at_initialisation_proves_nothing(every_optimization):
    evaluators = twins(lambda: Awkward(lambda m, v, x, c, t: v + m.total * torch.arange(len(v)).view(-1, 1, 1), True))
    same(*evaluators)
    assert outcome(evaluators[0]) == WHOLE
    for evaluator in evaluators:
        evaluator.objective.model.total += 1
    same(*evaluators)


@pytest.mark.parametrize("first_gain", [1, 3])
def test_one_plain_step_sets_a_model_up(every_optimization, first_gain):
    def setting_up(m, v, x, c, t):
        gain = first_gain if m.cache is None else 1
        m.cache = torch.ones(8) if m.cache is None else m.cache
        return gain * m.cache * v

    tuned, plain = twins(lambda: Awkward(setting_up, True))
    with mock.patch.object(Sampling, "_time", autospec=True, side_effect=Sampling._time) as times:
        first = tuned()
    assert first == pytest.approx(plain(), rel=2e-6) and outcome(tuned) == EVERYTHING
    reached_the_end = any(call.args[2] == 3 for call in times.call_args_list)
    assert reached_the_end == (first != tuned()) == (first_gain != 1)


def test_an_assertion_still_fails_in_a_program(every_optimization, monkeypatch):
    monkeypatch.delenv("FUSEVAL_STRICT")
    model = Awkward(lambda m, v, x, c, t: torch._assert_async(c.max() < 99, "too large") or v, True)
    samples = fields()
    samples[-1]["input"] += 200
    with pytest.raises(RuntimeError, match="too large"):
        FlowEvaluator(VelocityField(model), DataLoader(samples, 4), n_steps=4)()


def test_a_recording_hook_sees_exactly_the_plain_calls(every_optimization):
    seen = [], []
    for evaluator, shapes in zip(twins(Net), seen, strict=True):
        evaluator.objective.model.register_forward_hook(lambda m, i, out, shapes=shapes: shapes.append(out.shape))
        evaluator()
    assert seen[0] == seen[1] and len(seen[0]) == 24


def test_state_that_only_a_later_batch_changes(every_optimization):
    evaluators = twins(lambda: Awkward(latching_late, True))
    for evaluator in evaluators:
        evaluator.data_loader.dataset[9]["input"] += 100
    same(*evaluators), same(*evaluators)
    assert evaluators[0].objective.model.peak == 1 and scope(evaluators[0]) == "MODULES"


def test_a_model_that_insists_on_its_batch_size(every_optimization):
    evaluators = twins(lambda: Awkward(lambda m, v, x, c, t: v.view(4, 1, 8), True), max_batches=5)
    same(*evaluators), same(*evaluators)
    assert outcome(evaluators[0]) == WHOLE


def test_merged_members_are_capped(every_optimization):
    for cap in (1, None):
        evaluator = twins(Net, ensemble_size=4, ensemble_chunk_size=cap)[0]
        evaluator()
        assert ("up to 4 rows" in evaluator.explain().sections[0].used["regrouping"]) == bool(cap)


@pytest.mark.parametrize("grids", [(8, 16), (8, 16, 8, 12), (8, 9, 10, 11, 12, 13)])
def test_each_grid_has_its_own_plan(every_optimization, grids):
    model = nn.Conv1d(2, 1, 3, padding=1)
    model.gains = dict.fromkeys(grids, 1.0)
    field = VelocityField(model, lambda m, x, c, t: m(torch.cat([x, c], 1)) * m.gains[x.shape[2]])
    loader = [batch for size in grids for batch in DataLoader(fields(7, (1, size)), 4)]
    evaluators = [FlowEvaluator(field, loader, n_steps=2, ensemble_size=2, tune=tune) for tune in (True, False)]
    for size in grids:
        same(*evaluators)
        model.gains[size] += 1
    assert [section.scope.name for section in evaluators[0].explain().sections] == ["CALL"] * len(set(grids))
