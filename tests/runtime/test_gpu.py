"""What only an accelerator can show. Parity and the cases run on it through the `device` fixture."""

import gc
import io
import threading
import warnings

import numpy as np
import pytest
import torch
from runtime import test_awkward_flows as flows
from runtime import test_awkward_potentials as potentials
from simulated.work import counted
from torch import nn
from torch.utils.data import DataLoader
from toys import Net, Springs, fields, molecules, scope, used

from fuseval import (
    AtomisticEvaluator,
    FlowEvaluator,
    RolloutEvaluator,
    VelocityField,
    collect_predictions,
    score_fields,
)
from fuseval.cli.main import main
from fuseval.compiler.program import _copied
from fuseval.ops import rk_stage
from fuseval.runtime.routes import Route

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fuseval's .* kernel failed")]


@pytest.fixture(autouse=True)
def no_timings(monkeypatch):
    monkeypatch.setattr("fuseval.runtime.planner.clock", lambda: 0.0)


def flow(device, batches=8, call=None, **options):
    torch.manual_seed(0)
    options |= {"n_steps": 5, "ensemble_size": 2, "metrics": ["rel_l2", "crps"], "normalizer": (1.0, 2.0)}
    return FlowEvaluator(VelocityField(Net(), call).to(device), DataLoader(fields(4 * batches - 1), 4), **options)


def potential(device, batches=8, **options):
    torch.manual_seed(0)
    model = Springs().to(device)
    loader = [molecules([3, 5, 2 + number % 2]) for number in range(batches)]
    return AtomisticEvaluator(model, loader, atomic_energies={"H": -1, "C": -2, "O": -3}, **options)


def model_of(evaluator):
    return evaluator.objective if isinstance(evaluator, FlowEvaluator) else evaluator.model


def syncs(call, device):
    """Of a repeated call."""
    call()
    if device.type == "sim":
        with counted() as counts:
            call()
        return counts.syncs
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("make", [flow, potential])
@pytest.mark.parametrize("tune", [False, True])
def test_the_host_seldom_waits(gpu, make, tune):
    evaluator = make(gpu, 20, tune=tune)
    assert syncs(evaluator, gpu) <= (3 if tune else 1)
    assert evaluator() == pytest.approx(make("cpu", 20, tune=False)(), rel=1e-3)
    assert ("regrouping" in used(evaluator)) == tune


@pytest.mark.parametrize("tune", [True, False])
def test_a_rollout_does_not_wait_at_each_lead(gpu, tune):
    def rollout(device):
        torch.manual_seed(0)
        data = [{"input": torch.randn(4, 2, 16, 3), "target": torch.randn(4, 10, 16, 3)} for _ in range(3)]
        options = {"layout": "bt*c", "weights": torch.rand(16), "threshold": 1.2, "spectra": True, "tune": tune}
        return RolloutEvaluator(nn.Conv1d(6, 3, 1).to(device), data, **options)

    evaluator = rollout(gpu)
    assert evaluator() == pytest.approx(rollout("cpu")(), 2e-3)
    assert syncs(evaluator, gpu) < 10


def test_the_cuda_kernels_score_a_pass(sim, monkeypatch):
    evaluator = potential(sim)
    evaluator()
    with counted() as in_torch:
        evaluator()
    torch.sim.use_cuda_kernels(monkeypatch)
    assert evaluator() == pytest.approx(potential("cpu", tune=False)(), rel=1e-4)
    with counted() as counts:
        evaluator()
    assert counts.launches < in_torch.launches - 50


CHANGES = {
    "scales": lambda x: 1.01 * x,
    "mixes structures": lambda x: x - x.mean(),
    "draws": lambda x: x + torch.randn_like(x),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("graphs", [False, True])
def test_the_first_batch_shows_a_change_that_no_snapshot_does(gpu, monkeypatch, change, graphs):
    tuned = potential(gpu, graphs=graphs)
    plain = potential(gpu, tune=False)
    assert tuned() == pytest.approx(tuned())
    verdicts = []
    accepts = Route.accepts
    monkeypatch.setattr(Route, "accepts", lambda *args: verdicts.append(accepts(*args)) or verdicts[-1])
    monkeypatch.setattr(nn.SiLU, "forward", lambda _, x: CHANGES[change](nn.functional.silu(x)))
    assert tuned() == pytest.approx(plain(), rel=1e-4)
    assert verdicts[0] is False
    assert ("regrouping" in used(tuned)) == (change == "scales")


def test_a_custom_operator_is_kept(gpu, monkeypatch):
    """As cuEquivariance's and OpenEquivariance's have to be."""
    calls = []

    @torch.library.custom_op("fuseval_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        calls.append(len(x))
        return x / 2

    def call(m, x, c, t):
        return halve(m(x, c, t))

    expected = flow("cpu", 2, call, tune=False)()
    monkeypatch.setenv("FUSEVAL_BACKEND", "triton")
    evaluator = flow(gpu, 2, call)
    calls.clear()
    assert evaluator() == pytest.approx(expected, rel=1e-4)
    assert "triton" in used(evaluator) and len(calls) >= 5


def test_collected_predictions_come_in_one_copy_and_can_be_saved(gpu):
    evaluator = potential(gpu)

    def collect():
        return collect_predictions(evaluator.model, evaluator.loader, gpu, ["energy", "forces"], tune=False)

    assert syncs(collect, gpu) == 1
    file = io.BytesIO()
    torch.save(collect(), file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), collect())


def test_labels_and_weights_as_lists_and_arrays(gpu):
    evaluators = potential(gpu), potential("cpu", tune=False)
    for batch in (batch for evaluator in evaluators for batch in evaluator.loader):
        batch |= {"energy": batch["energy"].tolist(), "forces": batch["forces"].numpy(), "weight": np.arange(3)}
    assert syncs(evaluators[0], gpu) <= 3
    assert evaluators[0]() == pytest.approx(evaluators[1](), rel=1e-4)


def test_tensors_inside_a_dict(gpu):
    results = []
    for device in (gpu, "cpu"):
        evaluator = potentials.twins(lambda m, e, b: e * b["extra"]["inner"]["gain"])[0]
        evaluator.model.to(device)
        for batch in evaluator.loader:
            batch["extra"] = {"inner": {"gain": batch["pos"][:, 0].abs()}, "name": "water"}
        results.append(evaluator())
    assert results[0] == pytest.approx(results[1], rel=1e-4)


@pytest.mark.parametrize("make", [flow, potential])
def test_a_default_device(gpu, make):
    expected = make("cpu", tune=False)()
    evaluator = make(gpu)
    with gpu:
        assert evaluator() == pytest.approx(expected, rel=1e-4)
        assert "regrouping" in used(evaluator) and evaluator.report().to_json()


@pytest.mark.parametrize("make", [flow, potential])
def test_batches_that_are_on_the_device_already(gpu, make):
    evaluator = make(gpu)
    name = "loader" if make is potential else "data_loader"
    setattr(evaluator, name, [{k: v.to(gpu) for k, v in batch.items()} for batch in getattr(evaluator, name)])
    assert evaluator() == pytest.approx(make("cpu", tune=False)(), rel=1e-4)
    assert {"regrouping", "tracing"} <= used(evaluator)


def test_tf32_keeps_the_merging(gpu, request):
    evaluator = flow(gpu)
    exact = evaluator()
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    assert evaluator() == pytest.approx(exact, rel=4e-3)
    assert "regrouping" in used(evaluator), evaluator.explain()


def test_half_precision_weights_keep_the_merging(gpu):
    evaluator = flow(gpu)
    exact = evaluator()
    evaluator.objective.half()
    assert evaluator() == pytest.approx(exact, rel=1e-2) and "regrouping" in used(evaluator)


def test_chunks_follow_the_spare_memory(sim, monkeypatch):
    def rows_per_call(capacity):
        monkeypatch.setattr(torch.sim, "capacity", torch.sim.memory_allocated() + capacity)
        evaluator = flow(sim)
        evaluator()
        return int(evaluator.explain().sections[0].used["regrouping"].split()[-2])

    assert rows_per_call(48 << 30) == pytest.approx(1024 * rows_per_call(48 << 20), rel=1e-3)


def test_large_batches_go_up_on_a_side_stream(gpu):
    loader = [{"input": torch.randn(2, 1, 1 << 16), "target": torch.randn(2, 1, 1 << 16)} for _ in range(3)]
    field = VelocityField(nn.Conv1d(1, 1, 1), lambda m, x, c, t: m(x + c))
    expected = FlowEvaluator(field, loader, n_steps=1, tune=False)()
    before = torch.accelerator.current_stream()
    assert FlowEvaluator(field.to(gpu), loader, n_steps=1)() == pytest.approx(expected, rel=1e-3)
    assert torch.accelerator.current_stream() == before


@pytest.mark.parametrize("make", [flow, potential])
def test_a_device_without_streams_still_merges(sim, monkeypatch, make):
    for name in ("Stream", "mem_get_info"):
        monkeypatch.delattr(torch.sim, name)
    evaluator = make(sim, graphs=True)
    assert evaluator() == pytest.approx(make("cpu", tune=False)(), rel=1e-4)
    assert used(evaluator) == {"regrouping", "tracing"}


def test_a_side_stream(gpu):
    if gpu.type != "cuda":
        pytest.skip("the simulated device does all work at once")
    expected = flow(gpu)(), potential(gpu)()
    with torch.cuda.stream(torch.cuda.Stream()):
        target = torch.zeros(4, 1, 512, 512, device="cuda")
        torch.cuda._sleep(200_000_000)  # work on any other stream would now read zeros
        target += 2
        assert score_fields(target + 1, target, ["rel_l2"]) == {"rel_l2": pytest.approx(0.5)}
        assert flow(gpu)() == pytest.approx(expected[0], rel=1e-5)
        assert potential(gpu)() == pytest.approx(expected[1], rel=1e-5)


@pytest.mark.parametrize("make", [flow, potential])
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_graphs_follow_new_weights(gpu, monkeypatch, make, kernels):
    graphed = make(gpu, 2, graphs=True)
    plain = make("cpu", 2, tune=False)
    for assign in (False, False, True):
        with monkeypatch.context() as patch:
            patch.setenv("FUSEVAL_BACKEND", kernels)
            got = graphed()
        assert got == pytest.approx(plain(), rel=1e-4) and "graphs" in used(graphed), graphed.explain()
        assert ("triton" in used(graphed)) == (kernels == "triton")
        for model in map(model_of, (graphed, plain)):
            model.load_state_dict({name: 1.2 * value for name, value in model.state_dict().items()}, assign=assign)


def test_graphs_capture_what_torch_compiles(gpu, monkeypatch):
    if gpu.type == "sim":  # Inductor has no code for it
        monkeypatch.setattr(torch, "compile", lambda function, options: function)
    evaluator = flow(gpu, 2, graphs=True, compile=True)
    for _ in range(2):
        assert evaluator() == pytest.approx(flow("cpu", 2, tune=False)(), rel=1e-4)
        assert {"graphs", "inductor"} <= used(evaluator)


class Blocks(nn.Module):
    """Has all that is rewritten around products and convolutions."""

    def __init__(self):
        super().__init__()
        self.lift = nn.Linear(16, 35)
        self.down = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool2d(2))
        self.up = nn.ConvTranspose2d(4, 2, 1)
        self.out = nn.Sequential(nn.Linear(6, 5), nn.GELU("tanh"), nn.Flatten(), nn.Linear(30, 8))

    def forward(self, x, condition, t):
        h = self.down(self.lift(torch.cat([condition[:, 0], x[:, 0]], 1)).tanh().view(-1, 1, 5, 7))
        return self.out(torch.cat([self.up(h), h], 1).flatten(2))[:, None]


def test_the_rewrites_around_products(gpu, monkeypatch, capsys, request):
    convolutions = torch.backends.cudnn.conv
    before = convolutions.fp32_precision
    request.addfinalizer(lambda: setattr(convolutions, "fp32_precision", before))
    convolutions.fp32_precision = "ieee"
    field = VelocityField(Blocks())
    loader = DataLoader(fields(16), 4)
    expected = list(FlowEvaluator(field, loader, n_steps=2, tune=False).predictions())
    monkeypatch.setenv("FUSEVAL_BACKEND", "triton")
    monkeypatch.setenv("FUSEVAL_PRINT_GRAPHS", "1")
    got = list(FlowEvaluator(field.to(gpu), loader, n_steps=2).predictions())
    torch.testing.assert_close(got, expected, check_device=False)
    graph = capsys.readouterr().err.rpartition("--- after")[2]
    assert "_addmm_activation(" in graph and not any(f"= {op}" in graph for op in ("cat(", "gelu(", "max_pool2d"))


@pytest.mark.parametrize(("solver", "euler_last"), [("euler", False), ("heun", True), ("rk4", False)])
@pytest.mark.parametrize("graphs", [False, True])
def test_the_last_kernel_takes_an_euler_step(gpu, monkeypatch, solver, euler_last, graphs):
    options = {"call": lambda m, x, c, t: m(x, c, t).tanh() - x, "solver": solver, "euler_last": euler_last}
    options |= {"times": [0.0, 0.1, 0.5, 1.0]}
    expected = flow("cpu", 2, tune=False, **options)()
    monkeypatch.setenv("FUSEVAL_BACKEND", "triton")
    stages = []
    monkeypatch.setattr("fuseval.flow.solvers.stepper", lambda x: lambda *args: stages.append(1) or rk_stage(*args))
    evaluator = flow(gpu, 2, graphs=graphs, **options)
    assert evaluator() == pytest.approx(expected, rel=1e-5) and "triton" in used(evaluator)
    assert bool(stages) == (solver != "euler")


def test_literals_and_old_times_need_no_new_capture(sim):
    def call(m, x, c, t):
        return m(x, c, t) * torch.tensor([0.5], device=x.device)

    first = flow(sim, call=call, graphs=True)
    expected = first()
    again = FlowEvaluator(first.objective, first.data_loader, n_steps=5, ensemble_size=2, graphs=True)
    again.normalizer = first.normalizer
    del first
    _copied.cache_clear()
    gc.collect()
    with counted() as counts:
        assert again()["rel_l2"] == pytest.approx(expected["rel_l2"])
    assert "graphs" in used(again) and counts.captures == 0


def test_a_graph_freezes_no_scalar_of_the_host(gpu):
    gain = torch.tensor(1.0)
    graphed, plain = (flow(d, call=lambda m, x, c, t: m(x, c, t) * gain, graphs=True) for d in (gpu, "cpu"))
    for _ in range(2):
        assert graphed() == pytest.approx(plain(), rel=1e-4) and "graphs" in used(graphed)
        gain += 1


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_run_that_waits_costs_only_the_graph(gpu, monkeypatch, foreseen):
    if not foreseen:
        monkeypatch.setattr("fuseval.compiler.program._is_on_the_host", lambda node: False)
    gain = torch.full((8,), 2.0)
    graphed, plain = (flow(d, call=lambda m, x, c, t: m(x, c, t) * gain.to(x), graphs=True) for d in (gpu, "cpu"))
    before = torch.accelerator.current_stream()
    assert graphed() == graphed() == pytest.approx(plain(), rel=1e-4)
    assert torch.accelerator.current_stream() == before and torch.rand(2, device=gpu).sum() > 0
    assert "regrouping" in used(graphed) and "graphs" not in used(graphed)
    assert ("from the host" if foreseen else "can't be captured") in graphed.explain()


def test_a_large_pool_is_not_kept(sim, monkeypatch):
    monkeypatch.setattr("fuseval.runtime.graphs.MOST_BYTES", 100_000)
    evaluator = flow(sim, graphs=True)
    gc.collect()
    before = torch.sim.memory_allocated()
    evaluator()
    gc.collect()
    assert torch.sim.memory_allocated() - before < 100_000 and "between passes" in evaluator.explain()


@pytest.mark.parametrize("make", [flow, potential])
@pytest.mark.parametrize("graphs", [None, False, True])
@pytest.mark.parametrize("small", [True, False])
def test_graphs_are_for_small_kernels(gpu, monkeypatch, make, graphs, small):
    if not small:
        monkeypatch.setattr("fuseval.runtime.routes.SMALL_TENSOR_BYTES", 1)
    evaluator = make(gpu, graphs=graphs)
    evaluator()
    assert ("graphs" in used(evaluator)) == bool(small and graphs), evaluator.explain()
    assert ("graphs=True" in evaluator.explain()) == (small and graphs is None)


def test_nothing_is_captured_while_another_thread_may_use_the_device(gpu):
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    evaluator = flow(gpu, graphs=True)
    thread.start()
    try:
        expected = evaluator()
    finally:
        done.set()
        thread.join()
    assert "graphs" not in used(evaluator) and __name__ in evaluator.explain()
    assert evaluator() == expected and "graphs" in used(evaluator)


def test_graphs_outlive_those_of_another_model(gpu):
    """torch gives up a stream's cuBLAS workspace with any graph that was captured on it."""
    first = flow(gpu, graphs=True)
    second = flow(gpu, 3, graphs=True)
    first()
    expected = second()
    del first
    gc.collect()
    torch.get_device_module(gpu).empty_cache()
    bystanders = [torch.ones(1 << 20, device=gpu) for _ in range(16)]
    assert second() == expected and all(bystander.eq(1).all() for bystander in bystanders)


@pytest.mark.parametrize("capturable", [True, False])
def test_training_goes_on_unharmed(gpu, every_optimization, capturable):
    def train(validate):
        call = None if capturable else lambda m, x, c, t: m(x, c, t) * x.max().item() + torch.randn_like(x)
        evaluator = flow(gpu, 2, graphs=True, call=call)
        model = evaluator.objective.model
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            x = torch.randn(4, 1, 8, device=gpu)
            optimizer.zero_grad()
            model(x, x, x[:, 0, 0]).square().mean().backward()
            optimizer.step()
            if validate:
                evaluator()
                assert ("graphs" in used(evaluator)) == capturable
        return {name: value.cpu() for name, value in model.state_dict().items()}

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


# These mix in tensors of the host, so their own code fails on a GPU.
FOR_THE_CPU = {
    "own generator",
    "DLPack",
    "cache of a function",
    "legacy constructor",
    "numpy",
    "row position",
    "tensor of a tensor",
    "written, then read",
    "cuts in a tensor",
}


@pytest.mark.parametrize("name", sorted(flows.ZOO.keys() - FOR_THE_CPU))
def test_the_zoo_of_flows(gpu, name):
    quirk, expected = flows.ZOO[name]
    evaluators = flows.twins(lambda: flows.Awkward(quirk, True).to(gpu))
    flows.same(*evaluators)
    if expected is not None and expected[0] == "CALL":
        assert flows.outcome(evaluators[0]) == expected, evaluators[0].explain()


@pytest.mark.parametrize("name", sorted(potentials.ZOO.keys() - FOR_THE_CPU))
def test_the_zoo_of_potentials(gpu, name, monkeypatch):
    monkeypatch.setattr("fuseval.runtime.routes.CALLS_PER_TRACE", 0.1)  # as `every_optimization` does on the CPU
    quirk, expected = potentials.ZOO[name]
    evaluators = potentials.twins(quirk)
    for evaluator in evaluators:
        evaluator.model.to(gpu)
    potentials.same(*evaluators)
    assert (scope(evaluators[0]) == "CALL") == (expected is not None), evaluators[0].explain()


def test_the_check_of_the_command_line(gpu, capsys):
    assert main(["info", "--check"]) == 0
    rows = capsys.readouterr().out.splitlines()
    assert any(row.startswith("flow, graphs") and row.endswith("ok") for row in rows)
