"""A worker takes seconds to start, so most tests share one."""

import concurrent.futures
import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import cloudpickle
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from toys import Net, Springs, fields, molecules

from fuseval import (
    AtomisticEvaluator,
    Convention,
    FieldEvaluator,
    FlowEvaluator,
    RolloutEvaluator,
    VelocityField,
    register_metric,
)
from fuseval.atomistic import metrics
from fuseval.runtime.background.submitter import Submitter

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as if this file were a script


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def submitter():
    submitter = Submitter()
    yield submitter
    submitter.close(wait=False)


@pytest.fixture
def shared(submitter):
    def with_the_shared_worker(evaluator):
        evaluator._submitter = submitter
        return evaluator

    return with_the_shared_worker


def flow(model=None, loader=None, call=None, **options):
    loader = DataLoader(fields(), 4) if loader is None else loader
    return FlowEvaluator(VelocityField(model or Net(), call), loader, **{"n_steps": 3} | options)


def submit(evaluator, **options):
    return evaluator.submit(cores=1, **options)


def scored(evaluator):
    return submit(evaluator).result(60).metrics


def held_until(gate):
    """A `prepare` that waits for this file."""

    def prepare(batch):
        gate.with_suffix(".reached").touch()
        eventually(gate.exists)
        return batch["input"], batch["target"]

    return prepare


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def worker_of(evaluator):
    return psutil.Process(evaluator.submitter().dispatcher.process.pid)


def train(after_step):
    torch.manual_seed(0)
    model = Net()
    model.out = nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(1), model.out)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    evaluator = flow(model, DataLoader(fields(), 4, shuffle=True))
    results = []
    for batch in DataLoader(fields(), 4, shuffle=True):
        model(batch["target"], batch["input"], torch.rand(len(batch["input"]))).square().mean().backward()
        optimizer.step()
        results.append(after_step(evaluator, model))
    return model, results


@pytest.mark.parametrize("kind", [FieldEvaluator, RolloutEvaluator])
def test_deterministic_surrogates(shared, kind):
    model = nn.Linear(8, 8)
    data = DataLoader(
        [{"input": u, "target": u.flip(0), "nu": n % 2} for n, u in enumerate(torch.randn(6, 3, 2, 8))], 4
    )
    options = {"layout": "btc*", "groups": "nu", "weights": torch.rand(8), "spectra": True, "keep_worst": 1}
    evaluator = shared(kind(model, data, call=lambda model, history: model(history), **options))
    for _ in range(2):
        evaluator()
        future = submit(evaluator)
        torch.testing.assert_close(future.weights, model.state_dict())
        model.weight.data += 0.1
        for name in ("metrics", "breakdowns", "calibration", "fields"):
            torch.testing.assert_close(getattr(future.result(60), name), getattr(evaluator.report(), name))


def test_results_and_weights_are_those_of_the_moment_and_training_is_undisturbed(shared):
    plain, _ = train(lambda evaluator, model: None)
    _, expected = train(lambda evaluator, model: (evaluator(), copy.deepcopy(model.state_dict())))
    model, futures = train(lambda evaluator, model: submit(shared(evaluator), weights_of=model))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for future, (values, weights) in zip(futures, expected, strict=True):
        assert isinstance(future, concurrent.futures.Future)
        assert future.result(60).metrics == pytest.approx(values, rel=1e-6)
        torch.testing.assert_close(future.weights, weights, rtol=0, atol=0)


SCALE = 1.0


class Scaled(Net):
    shift = 0.0

    def forward(self, x, condition, t):
        return SCALE * super().forward(x, condition, t) + self.shift


def test_whatever_changed_counts(shared, monkeypatch):
    model = Scaled()
    evaluator = model.evaluator = shared(flow(model))
    script = getattr(torch.jit, "script", lambda module: module)  # torch 2.16 has no TorchScript
    changes = [
        lambda: None,
        lambda: setattr(evaluator, "n_steps", 2),
        lambda: evaluator.metrics.append({"largest": lambda p, y: (p - y).flatten(1).amax(1)}),
        lambda: setattr(model, "shift", 0.5),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: setattr(model, "out", nn.Linear(32, 8)),
        lambda: model.lift.register_forward_hook(lambda module, inputs, output: -output),
        lambda: nn.utils.parametrizations.weight_norm(model.encode).parametrizations.weight.original0.data.mul_(2),
        lambda: setattr(model, "time", script(nn.Linear(1, 32))),
        lambda: setattr(evaluator, "data_loader", [{"input": torch.ones(3, 1, 8), "target": torch.ones(3, 1, 8)}]),
    ]
    seen = []
    for change in changes:
        change()
        future = submit(evaluator)
        seen.append(evaluator())
        assert future.result(60).metrics == pytest.approx(seen[-1], rel=1e-6)
    assert len(set(map(str, seen))) == len(changes)
    evaluator.objective.load_state_dict(future.weights)


def test_what_a_pass_leaves_in_the_replica_does_not_reach_the_next(shared):
    class Caching(Net):
        def forward(self, x, condition, t):
            vars(self).setdefault("cached", self.out.bias.clone())
            return self.cached.expand_as(x)

    evaluator = shared(flow(Caching()))
    scored(evaluator)
    evaluator.objective.model.out.bias.data += 1
    assert scored(evaluator) == pytest.approx(evaluator(), rel=1e-6)


def test_tensors_arrive_as_they_are(shared):
    originals = [
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.randn(6, 6)[1::2].T,
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.randn(4).bfloat16(),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.ones(1).expand(5),
        torch.eye(3).to_sparse(),
    ]
    expected = pickle.dumps(originals)

    def prepare(batch):
        torch.testing.assert_close(originals, pickle.loads(expected), rtol=0, atol=0)
        assert originals[0].is_contiguous(memory_format=torch.channels_last)
        assert torch.get_default_dtype() == torch.float64 and torch.get_num_threads() == 1
        return batch["input"], batch["target"]

    evaluator = shared(flow(prepare=prepare))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            future = submit(evaluator)
    finally:
        torch.set_default_dtype(torch.float32)
    assert future.result(60) and not any(weight.is_inference() for weight in future.weights.values())


class Counting(Dataset):
    """Counts how often it is pickled, and notes each read in a file."""

    def __init__(self, items, log):
        self.items = items
        self.log = log
        self.sent = 0

    def __getstate__(self):
        self.sent += 1
        return vars(self)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        with self.log.open("a") as file:
            print(os.getpid(), file=file)
        return self.items[index]


def test_the_loader_is_sent_once_and_keeps_its_workers(shared, tmp_path):
    data = Counting(fields(), tmp_path / "log")
    loader = DataLoader(data, 4, num_workers=1, persistent_workers=True)
    evaluator = shared(flow(loader=loader))
    next(iter(loader))
    expected = evaluator()
    data.log.unlink()
    data.sent = 0  # unless they are forked, this process's workers were sent it too
    assert scored(evaluator) == scored(evaluator) == pytest.approx(expected, rel=1e-6)
    assert data.sent == 1 and len(set(data.log.read_text().split())) == 1
    del data.items[9:]
    evaluator.data_loader = loader
    assert len(submit(evaluator).result(60).indices) == 9 and data.sent == 2


def test_a_potential_with_a_registered_metric_keeps_its_cache(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_REGISTERED", dict(metrics._REGISTERED))
    register_metric("median")(lambda prediction, label: float((prediction - label).abs().median()))
    model = Springs()
    data = Counting([molecules([3, 4]), molecules([5])], tmp_path / "log")
    options = {"metrics": ["mae", "median"], "convention": Convention(), "cache": True}
    evaluator = shared(AtomisticEvaluator(model, DataLoader(data, None), **options))
    scored(evaluator)
    model.out.weight.data *= 2
    report = submit(evaluator).result(60)
    assert len(data.log.read_text().split()) == 2
    assert report.metrics == pytest.approx(evaluator(), rel=1e-5) and report.standard_errors["energy_mae"] > 0


def test_the_worker_keeps_its_plan(every_optimization, shared):
    class Inspected(FlowEvaluator):
        def __call__(self):
            from fuseval.runtime.cache import _CACHES

            super().__call__()
            self.report().counts = [entry.turn for entry in _CACHES[id(self.objective.model)].values()]

    field = VelocityField(Net(), lambda model, x, condition, t: model(x, condition, t))
    evaluator = shared(Inspected(field, DataLoader(fields(), 4), n_steps=3))
    futures = [submit(evaluator) for _ in range(3)]
    assert [future.result(60).counts for future in futures] == [[1], [2], [3]]
    assert "tracing" in futures[-1].explanation.optimizations


class Diverged(Exception):
    def scale(self):
        return SCALE


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_an_exception_arrives_with_its_traceback(shared):
    def diverge(model, x, condition, t):
        raise Diverged("too large")

    def refuse(model, x, condition, t):
        raise Picky(1, 2)

    method = Diverged.scale
    error = submit(shared(flow(call=diverge))).exception(60)
    assert type(error) is Diverged and "in diverge" in str(error.__cause__) and Diverged.scale is method
    with pytest.raises(RuntimeError, match="Picky: 1 and 2"):
        scored(shared(flow(call=refuse)))
    evaluator = shared(flow())
    evaluator.objective.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"can't be sent to a worker.*lock"):
        submit(evaluator)
    del evaluator.objective.lock
    assert scored(evaluator) == pytest.approx(evaluator(), rel=1e-6)


def test_a_full_queue_waits_or_drops_the_oldest(shared, tmp_path):
    gate = tmp_path / "gate"
    evaluator = shared(flow(prepare=held_until(gate)))
    running = submit(evaluator)
    eventually(running.running)
    *dropped, newest = [submit(evaluator, max_pending=2, when_full="drop") for _ in range(3)]
    assert all(future.cancelled() and not future.weights for future in dropped)
    assert concurrent.futures.wait(dropped, 0).done == set(dropped)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(submit, evaluator, max_pending=2)
        assert not concurrent.futures.wait([waiting], 0.2).done
        gate.touch()
        assert waiting.result(60).result(60).metrics == newest.result().metrics == running.result().metrics


@pytest.mark.parametrize(
    "options", [{"cores": 0}, {"cores": [10**6]}, {"max_pending": 0}, {"when_full": "skip"}, {"weights_of": "model"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} is .*expected"):
        flow().submit(**options)


def test_a_killed_worker_is_replaced_and_release_leaves_nothing(shared, tmp_path):
    gate = tmp_path / "gate"
    loader = DataLoader(fields(), 4, num_workers=1, persistent_workers=True)
    evaluator = shared(flow(loader=loader, prepare=held_until(gate)))
    futures = [submit(evaluator) for _ in range(2)]
    eventually(gate.with_suffix(".reached").exists)
    processes = [worker_of(evaluator), *worker_of(evaluator).children()]
    processes[0].kill()
    assert all(isinstance(future.exception(60), BrokenProcessPool) for future in futures)
    gate.touch()
    first = scored(evaluator)
    processes += [worker_of(evaluator), *worker_of(evaluator).children()]
    assert pickle.loads(cloudpickle.dumps(evaluator)).submitter().dispatcher is None
    last = submit(evaluator)
    evaluator.release()
    assert last.result(0).metrics == first and len(processes) == 4
    eventually(lambda: all(map(is_gone, processes)))


def test_a_dropped_evaluator_finishes_and_takes_its_worker_along():
    evaluator = flow()
    expected = evaluator()
    cores = sorted(os.sched_getaffinity(0))[-1:] if sys.platform == "linux" else 1
    future = evaluator.submit(device="cpu", cores=cores)
    worker = worker_of(evaluator)
    assert cores == 1 or worker.cpu_affinity() == cores
    del evaluator
    gc.collect()
    assert future.result(60).metrics == pytest.approx(expected, rel=1e-6)
    eventually(lambda: is_gone(worker))


SCRIPT = """
import signal, sys, time, torch
from fuseval import FlowEvaluator, VelocityField

signal.signal(signal.SIGINT, signal.default_int_handler)

class Model(torch.nn.Linear):
    def forward(self, x, condition, t):
        print("scoring", flush=True)
        time.sleep(float(sys.argv[1]))
        return x

loader = torch.utils.data.DataLoader([{"target": torch.ones(1, 4)}], num_workers=1, persistent_workers=True)
evaluator = FlowEvaluator(VelocityField(Model(1, 1)), loader, n_steps=1)
evaluator.submit().add_done_callback(lambda future: print(*future.result().metrics))
time.sleep(float(sys.argv[1]))
"""


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_script_without_a_main_guard(tmp_path, ending):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script, "100" if ending else "0"], stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "scoring\n"
        if ending is None:
            assert run.stdout.read().endswith("rel_l2\n")  # the end waits for what is pending
            return
        processes = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(ending)
        run.wait(30)
    assert len(processes) == 2
    eventually(lambda: all(map(is_gone, processes)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", [None, "cpu"])
def test_after_cuda_has_started(gpu, device):
    if gpu.type != "cuda":
        pytest.skip("another process has no simulated device")
    evaluator = flow(Net().cuda())
    future = evaluator.submit(device=device)
    assert future.result(120).metrics == pytest.approx(evaluator(), rel=1e-3)
    assert f"on {device or 'cuda'}" in future.explanation
    evaluator.release()
