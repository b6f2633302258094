"""A pass changes nothing that training can see, and holds on to nothing."""

import copy
import gc
import pickle
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import Net, Springs, fields, molecules, scope, used

from fuseval import AtomisticEvaluator, FlowEvaluator, VelocityField
from fuseval.compiler.program import Program


def flow(**options):
    return FlowEvaluator(VelocityField(Net()), DataLoader(fields(), 4), **{"n_steps": 3} | options)


def potential(**options):
    return AtomisticEvaluator(Springs(), [molecules([3, 5, 2]) for _ in range(6)], **options)


def process_state():
    with ThreadPoolExecutor(1) as fresh:
        inherited = fresh.submit(torch.get_num_threads).result()
    flags = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()
    return torch.get_num_threads(), inherited, threading.active_count(), flags, torch.get_rng_state().tolist()


@pytest.mark.parametrize("make", [flow, potential])
def test_the_process_is_left_as_it_was(every_optimization, make):
    evaluator = make()
    before = process_state()
    first = evaluator()
    assert process_state() == before and "workers" in used(evaluator)
    assert evaluator() == first and process_state() == before


@pytest.mark.parametrize("failure", [ZeroDivisionError("the model's own"), KeyboardInterrupt(), "Ctrl-C"], ids=str)
def test_a_failure_of_the_model(every_optimization, failure):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

    def call(model, x, condition, t):
        if condition.max() > 100 and 0.11 < t[0] < 0.13:
            if failure != "Ctrl-C":
                raise failure
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return model(x, condition, t)

    data, field = fields(), VelocityField(Net(), call)
    evaluator = FlowEvaluator(field, DataLoader(data, 4), n_steps=50)
    expected, before = evaluator(), process_state()
    data[9]["input"] += 1000
    with pytest.raises(KeyboardInterrupt if failure == "Ctrl-C" else type(failure)) as caught:
        evaluator()
    assert failure in ("Ctrl-C", caught.value) and process_state() == before and field.training
    data[:] = fields()
    assert evaluator() == expected


def test_out_of_memory_means_fewer_rows(every_optimization, monkeypatch):
    def hungry(program, *arguments):
        if threading.current_thread() is not threading.main_thread():
            raise torch.OutOfMemoryError
        return run(program, *arguments)

    def atoms_per_call():
        assert evaluator() == pytest.approx(expected, rel=1e-5) and scope(evaluator) == "CALL"
        return int(re.search(r"up to (\d+)", evaluator.explain())[1])

    evaluator, run = potential(), Program.__call__
    expected = AtomisticEvaluator(evaluator.model, evaluator.loader, tune=False)()
    monkeypatch.setattr(Program, "__call__", hungry)
    monkeypatch.delenv("FUSEVAL_STRICT")
    assert atoms_per_call() // 2 == atoms_per_call()


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}])
def test_training_ends_with_the_same_bits(every_optimization, options):
    def train(validate):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv1d(1, 16, 3, padding=1), nn.BatchNorm1d(16), nn.Dropout(), nn.Conv1d(16, 1, 3, padding=1)
        )
        loader, optimizer = DataLoader(fields(), 4, shuffle=True), torch.optim.Adam(model.parameters())
        evaluator = FlowEvaluator(VelocityField(model, lambda m, x, c, t: m(x + c)), loader, n_steps=2, **options)
        for _ in range(3):
            for batch in loader:
                optimizer.zero_grad()
                (model(batch["input"] + torch.randn(1)) - batch["target"]).square().mean().backward()
                if validate:
                    evaluator()
                optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("make", [flow, potential])
def test_pickling_and_copying(every_optimization, make):
    evaluator = make()
    expected = evaluator()
    for twin in (pickle.loads(pickle.dumps(evaluator)), copy.deepcopy(evaluator)):
        assert twin.report().metrics == twin() == expected


def test_two_threads_and_forked_workers(every_optimization):
    evaluators = flow(), potential(), flow()
    evaluators[2].data_loader = DataLoader(fields(), 4, num_workers=2)
    expected = [evaluator() for evaluator in evaluators]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda evaluator: evaluator(), evaluators * 3)) == expected * 3


@pytest.mark.parametrize("make", [flow, potential])
def test_a_thousand_calls_leak_nothing(every_optimization, make):
    evaluator, process = make(), psutil.Process()

    def after(calls):
        for _ in range(calls):
            evaluator()
        gc.collect()
        return process.memory_info().rss, len(gc.get_objects()), process.num_threads()

    (memory, objects, threads), now = after(50), after(1000)
    assert now[0] < memory + (10 << 20) and now[1] < objects + 500 and now[2] <= threads + 1


@pytest.mark.parametrize("make", [flow, potential])
def test_bf16_is_close_and_reports_its_deviation(every_optimization, make):
    evaluator = make()
    torch.manual_seed(0)
    coarse = make(precision="bf16", tune=False)
    assert coarse() == pytest.approx(evaluator(), rel=0.02) and coarse() != evaluator()
    assert "e-0" in coarse.explain().partition("deviation")[2]


@pytest.mark.parametrize("make", [flow, potential])
def test_compiling_once_for_any_weights(every_optimization, monkeypatch, make):
    from torch._inductor import compile_fx

    compiled, original = [], compile_fx.compile_fx
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda *args, **options: compiled.append(1) or original(*args, **options)
    )
    evaluator = make(compile=True)
    plain = copy.copy(evaluator)
    plain.runtime = make(tune=False).runtime
    counts = []
    for _ in range(2):
        assert evaluator() == pytest.approx(plain(), rel=1e-5) and "inductor" in used(evaluator), evaluator.explain()
        counts.append(len(compiled))
        model = getattr(evaluator, "model", None) or evaluator.objective
        model.load_state_dict({name: 1.5 * value for name, value in model.state_dict().items()}, assign=True)
    assert counts[0] == counts[1] > 0


def test_a_model_that_the_user_compiled_stays_compiled(every_optimization):
    graphs = []
    model = torch.compile(Net(), backend=lambda graph, inputs: graphs.append(1) or graph)
    evaluator = FlowEvaluator(VelocityField(model), DataLoader(fields(), 4), n_steps=3)
    assert evaluator() == evaluator() and "workers" in used(evaluator)
    before = len(graphs)
    model(torch.zeros(3, 1, 8), torch.zeros(3, 1, 8), torch.zeros(3))
    assert len(graphs) == before + 1


def test_the_progress_bar(capsys):
    flow()()
    assert not capsys.readouterr().err
    flow(progress=True)()
    assert "validating" in capsys.readouterr().err
