"""The choice of plan, what is kept between calls, and what `explain()` says of it."""

import itertools
import os

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import Net, Springs, compiled, fields, molecules, scope, used

from fuseval import AtomisticEvaluator, FlowEvaluator, VelocityField, collect_predictions
from fuseval.compiler import CompiledCall, Snapshot, program, variants
from fuseval.compiler.agreement import TOLERANCES, discrepancy
from fuseval.compiler.passes import PASSES
from fuseval.ops.nn import layers
from fuseval.runtime import planner
from fuseval.runtime.plan import first_not_slower


@pytest.mark.parametrize(
    ("timings", "chosen"),
    [
        ({"good": [1], "plain": [5]}, "good"),
        ({"good": [1.2], "plain": [1]}, "good"),
        ({"good": [9, 1], "plain": [2, 2]}, "good"),  # a cold start
        ({"good": [2, 2], "plain": [1, 3]}, "good"),  # one lucky timing
        ({"good": [2, 2], "plain": [1, 1]}, "plain"),
        ({"good": [4, 4], "unfused": [2, 2, 2], "plain": [2]}, "unfused"),
    ],
)
def test_the_known_plan_stays_unless_it_is_clearly_slower_twice(timings, chosen):
    clock = {name: iter(seconds) for name, seconds in timings.items()}
    assert first_not_slower(list(timings), lambda name: next(clock[name])) == chosen
    assert not any(map(list, clock.values()))


def flow(model=None, call=None, **options):
    return FlowEvaluator(VelocityField(model or Net(), call), DataLoader(fields(), 4), **{"n_steps": 5} | options)


def potential(model=None, **options):
    return AtomisticEvaluator(model or Springs(), [molecules([3, 5, 2]) for _ in range(9)], **options)


@pytest.fixture
def clock(monkeypatch):
    """Has the planner's timings take these seconds in turn."""

    def timings(*seconds):
        ticks = itertools.accumulate(tick for took in itertools.cycle(seconds) for tick in (0, took))
        monkeypatch.setattr(planner, "clock", ticks.__next__)

    monkeypatch.delenv("FUSEVAL_BACKEND", raising=False)
    return timings


@pytest.mark.parametrize("make", [flow, potential])
@pytest.mark.parametrize(("seconds", "expected"), [((1, 4), "CALL"), ((9, 4, 1, 4), "CALL"), ((9, 4), "NOTHING")])
def test_the_first_call_decides_for_all(clock, make, seconds, expected):
    clock(*seconds)
    evaluator = make()
    first = evaluator()
    assert scope(evaluator) == expected and ("tracing" in used(evaluator)) == (expected == "CALL")
    clock(*reversed(seconds))
    assert evaluator() == first and scope(evaluator) == expected
    assert list(evaluator.explain().seconds) == ["loading", "checks", "model", "scoring"]


@pytest.fixture
def compilations(monkeypatch):
    built = []
    monkeypatch.setattr(variants, "StagedGraph", lambda *args: built.append(1) or program.StagedGraph(*args))
    return built


def test_programs_belong_to_the_model(every_optimization, compilations):
    model, springs = Net(), Springs()
    expected = flow(model)()
    potential(springs)()
    assert len(compilations) == 2
    second = flow(model)
    assert second() == expected and len(second.sweep([2, 3], ["euler", "rk4"])) == 4
    assert len(list(second.predictions())) == 6 and "regrouping" in used(second)
    collect_predictions(springs, [molecules([9, 20])] * 3, "cpu", ["energy", "forces"])
    assert len(compilations) == 2
    second.release()
    second()
    assert len(compilations) == 3


def test_a_scalar_read_from_a_weight_is_an_argument(every_optimization, compilations):
    def call(model, x, condition, t):
        return model(x, condition, t).clamp(max=model.out.bias[0].item() + 0.5) * model.out.bias[1].item()

    model = Net()
    for _ in range(5):
        assert flow(model, call)() == pytest.approx(flow(model, call, tune=False)(), rel=1e-6)
        model.out.bias.data += 0.1
    assert len(compilations) == 2


def test_an_unchanged_model_is_checked_but_not_traced_again(every_optimization, monkeypatch):
    evaluator, traces, record = flow(), [], CompiledCall._record
    evaluator()
    monkeypatch.setattr(CompiledCall, "_record", lambda *args: traces.append(1) or record(*args))
    evaluator.objective.model.out.weight.data *= 2
    assert evaluator() == pytest.approx(flow(evaluator.objective.model, tune=False)(), rel=1e-6) and not traces
    evaluator.objective.model.note = "anything"
    evaluator()
    assert len(traces) == 1


def test_a_change_that_no_snapshot_shows_is_caught_by_the_check(every_optimization, monkeypatch):
    def call(model, x, condition, t):
        return model(x, condition, t) * float(os.environ["GAIN"])

    model = Net()
    evaluator = flow(model, call)
    for gain in "13":
        monkeypatch.setenv("GAIN", gain)
        assert evaluator() == pytest.approx(flow(model, call, tune=False)(), rel=1e-6)


def test_a_loader_that_sets_the_model_up_for_each_batch(every_optimization):
    model = Net()

    def prepare(batch):
        model.viscosity = float(batch["input"][0, 0, 0])
        return batch["input"], batch["target"]

    got, expected = (flow(model, lambda m, *a: m(*a) * m.viscosity, prepare=prepare, tune=t)() for t in (True, False))
    assert got == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("factor", [1.1, 1.0003])
def test_a_disagreement_drops_its_cause(every_optimization, monkeypatch, factor):
    evaluator = flow()
    expected = evaluator()
    pack = layers.cpu_kernels().pack
    monkeypatch.setattr(layers.cpu_kernels(), "pack", lambda out, *rest: (pack(out, *rest), out.mul_(factor)))
    monkeypatch.delenv("FUSEVAL_STRICT")
    assert evaluator() == pytest.approx(expected, rel=1e-6)
    (section,) = evaluator.explain().sections
    assert "tracing" in section.used and "kernels" not in section.used and "differs" in section.unused["kernels"]


def test_a_models_own_noise_is_no_disagreement():
    weights = torch.randn(600, 8)
    weights -= weights.mean(0)  # so the inputs' offset cancels, and leaves its rounding errors

    def function(x):
        return {"y": x @ weights}

    x = 1000 + torch.randn(4, 600)
    run, names = compiled(function, [x], kernels=True)
    assert "linear" in names and discrepancy([run([x])["y"]], [x @ weights]) > TOLERANCES[torch.float32]


WITH_A_FLIP = {
    "a mask": lambda x, labels: {"y": (x @ torch.ones(600, 8)) * (labels == 1)},
    "an index": lambda x, labels: {"y": x @ torch.ones(600, 8) + torch.eye(8)[(labels[:, 0] - 1).floor().long()]},
    "another output": lambda x, labels: {"y": x @ torch.ones(600, 8), "noisy": (x + 1000).sin()},
}


@pytest.mark.parametrize("name", WITH_A_FLIP)
def test_other_noise_excuses_no_disagreement(monkeypatch, name):
    pack = layers.cpu_kernels().pack
    monkeypatch.setattr(layers.cpu_kernels(), "pack", lambda out, *rest: (pack(out, *rest), out.mul_(1.0003)))
    with pytest.raises(AssertionError, match="differs from the model's"):
        compiled(WITH_A_FLIP[name], [100 * torch.rand(4, 600), torch.ones(4, 1)], kernels=True)


def test_annotations_and_enums_of_extensions_are_no_state():
    kind = int | None
    backend = torch.nn.attention.SDPBackend.MATH
    assert Snapshot(lambda: (kind, backend)).unwatched is None


def convolutional(error, metrics, own_sampler):
    """Its predictions are off by `error`, relatively."""
    net = nn.Sequential(nn.Conv2d(8, 16, 5, padding=2), nn.GELU(), nn.Conv2d(16, 8, 1))
    inputs = [torch.randn(4, 8, 12, 12) for _ in range(3)]
    with torch.no_grad():
        loader = [{"input": c, "target": net(c) * (1 + error * torch.randn_like(c))} for c in inputs]
    field = VelocityField(net, lambda net, x, c, t: net(c) - x)
    if own_sampler:
        field.sample = lambda condition, x_init, **_: net(condition)
    return [FlowEvaluator(field, loader, n_steps=1, metrics=metrics, tune=tune) for tune in (True, False)]


@pytest.mark.parametrize("own_sampler", [False, True])
@pytest.mark.parametrize("metrics", [["rel_l2"], ["rel_max"], [lambda p, y: (p - y).abs().mean()]])
@pytest.mark.parametrize("error", [0.3, 2e-5])
def test_winograd_is_dropped_where_a_metric_would_show_it(every_optimization, error, metrics, own_sampler):
    tuned, plain = convolutional(error, metrics, own_sampler)
    first = tuned()
    assert first == pytest.approx(plain(), rel=1e-3) and tuned() == first
    assert ("winograd" in used(tuned)) == (error > 0.1), tuned.explain()


def test_explain_names_what_was_not_compiled(every_optimization):
    def call(model, x, condition, t):
        return model(x, condition, t) * x.numpy().mean()

    evaluator = flow(call=call)
    evaluator()
    (section,) = evaluator.explain().sections
    line = f"test_plans.py:{call.__code__.co_firstlineno + 1}"
    assert section.modules == ["model"] and "(numpy)" in section.reason and section.reason.endswith(line)
    assert line in evaluator.explain()


def test_one_switch_prints_the_graph_after_each_pass(every_optimization, monkeypatch, capsys):
    monkeypatch.setenv("FUSEVAL_PRINT_GRAPHS", "1")
    flow()()
    first, *_, last = capsys.readouterr().err.split("--- after ")[1:]
    assert first.startswith("trace") and "= tanh(" in first
    assert last.startswith(PASSES[-1].name) and "= tanh(" not in last and "= linear(" in last


@pytest.mark.triton
def test_tritons_interpreter_gets_no_workers(every_optimization, monkeypatch):
    """Two threads in it fail now and then."""
    pytest.importorskip("triton")
    monkeypatch.setenv("FUSEVAL_BACKEND", "triton")
    evaluator = FlowEvaluator(VelocityField(Net()), DataLoader(fields(), 4), n_steps=2)
    evaluator()
    assert "regrouping" in used(evaluator) and "workers" not in used(evaluator)


@pytest.mark.parametrize(
    "read",
    [
        lambda limit: limit.item(),
        lambda limit: limit.tolist(),
        lambda limit: (2 * limit).tolist() / 2,
        lambda limit: float(torch.zeros(3).add_(limit)[1]),
        lambda limit: len((torch.arange(200) < limit).nonzero()),
    ],
)
def test_a_buffer_that_is_read_on_the_host_is_traced_again_only_if_it_changes(every_optimization, counted, read):
    def call(model, x, condition, t):
        return model(x, condition, t) * (1 if read(model.limit) < 60 else 1 + 1e-6)  # too little for the check

    model = Net()
    model.register_buffer("limit", torch.tensor(50.0))
    evaluator = flow(model, call)
    evaluator()
    traces = counted(CompiledCall, "_record")
    model.out.weight.data *= 2
    evaluator()
    assert not traces
    model.limit.data += 50
    evaluator()
    assert traces


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_list_in_torchscript_is_watched(every_optimization, counted):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.factors = [(1.0, 2)]

        def forward(self, x):
            return x * self.factors[0][0]

    model = Net()
    model.scaled = torch.jit.script(Scaled())
    evaluator = flow(model, lambda model, x, condition, t: model.scaled(model(x, condition, t)))
    evaluator()
    evaluator()
    traces = counted(CompiledCall, "_record")
    evaluator()
    assert not traces
    model.scaled.factors = [(1.000001, 2)]
    evaluator()
    assert traces


def test_a_parameter_of_a_class_that_only_adds_methods(every_optimization):
    class Table(torch.nn.Parameter):
        def scaled(self):
            return self * self.gain

    class Doubling(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            out = super().__torch_function__(function, types, args, kwargs or {})
            return out * 2 if function is torch.add else out

    for kind, expected in ((Table, "CALL"), (Doubling, "MODULES")):

        def call(model, x, condition, t):
            return torch.add(model(x, condition, t), Table.scaled(model.table)) + torch.add(x, model.table)

        model = Net()
        model.table = kind(torch.randn(8))
        evaluator = flow(model, call)
        for model.table.gain in (1, 3):
            assert evaluator() == pytest.approx(flow(model, call, tune=False)(), rel=1e-5)
        assert scope(evaluator) == expected
