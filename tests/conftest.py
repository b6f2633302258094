"""One test body runs on every back end: ask for the `device` fixture."""

import multiprocessing
import os
from pathlib import Path

import properties  # noqa: F401  (it sets Hypothesis's profile)
import pytest
import torch

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms on a GPU
multiprocessing.set_forkserver_preload(["fuseval"])  # or each worker of a loader would import torch
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="run the GPU's tests on the simulated device")


def pytest_configure(config):
    if config.option.simulated:
        import simulated.device  # noqa: F401


class ModuleForGpu(pytest.Module):
    """A test module that is skipped if it imports a package which the GPU's machine lacks."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and not (cause.name or "").startswith("fuseval"):
                pytest.skip(f"{self.nodeid}: {cause}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.option.markexpr == "gpu":
        return ModuleForGpu.from_parent(parent, path=module_path)
    return None


def urgency(item):
    """On a GPU, each kernel runs once; then what no CPU can show; then parity, with further dtypes last."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return (
        item.get_closest_marker("first") is None,
        parameters.get("dtype", torch.float32) != torch.float32,
        "device" in parameters,
    )


def pytest_collection_modifyitems(config, items):
    if config.option.markexpr == "gpu":
        items.sort(key=urgency)
    for item in items:
        if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or config.option.simulated):
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """A fault of the compiler fails the test, where users would only lose an optimization."""
    monkeypatch.setenv("FUSEVAL_STRICT", "1")


@pytest.fixture(
    params=[
        "cpp",
        "torch",
        pytest.param("triton", marks=pytest.mark.triton),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """Select a back end, and return the device for it. A GPU kernel that falls back fails the test."""
    import fuseval.ops

    if request.param == "triton":
        pytest.importorskip("triton", minversion="3.7.1")
        if torch.cuda.is_available():
            pytest.skip("the interpreter is for machines without a GPU")
    name, kind = ("triton", "cuda") if request.param == "cuda" else (request.param, "cpu")
    if kind == "cuda" and request.config.option.simulated:
        name = "torch"
        kind = "sim:0"
    monkeypatch.setenv("FUSEVAL_BACKEND", name)
    assert fuseval.ops.backend(kind) == name
    yield torch.device(kind)
    fallen = [op for op in fuseval.ops.dispatch.OPS if not all(op.trusted.values())]
    for op in fallen:
        op.trusted.clear()  # or each later test would fail too
    assert not [op.name for op in fallen]


@pytest.fixture
def gpu(request):
    """The CUDA device, or the simulated one."""
    return torch.device("sim" if request.config.option.simulated else "cuda", 0)


@pytest.fixture
def sim(request):
    """The simulated device, for a test that reads its counts."""
    if not request.config.option.simulated:
        pytest.skip("needs --simulated")
    return torch.device("sim", 0)


@pytest.fixture(params=["cpp", "torch"])
def cpu_backend(request, monkeypatch):
    """The two CPU back ends, for tests that are too slow in Triton's interpreter."""
    monkeypatch.setenv("FUSEVAL_BACKEND", request.param)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    if "FUSEVAL_TEST_DATA" not in os.environ:
        pytest.skip("FUSEVAL_TEST_DATA is not set")
    return Path(os.environ["FUSEVAL_TEST_DATA"])


@pytest.fixture
def every_optimization(monkeypatch):
    """Use each optimization that agrees, however small the job. No choice then depends on a timing."""
    monkeypatch.setattr("fuseval.runtime.routes.CALLS_PER_TRACE", 0.1)
    monkeypatch.delenv("FUSEVAL_BACKEND", raising=False)
    torch.use_deterministic_algorithms(True)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


@pytest.fixture
def counted(monkeypatch):
    """Counts the calls of a method."""

    def count(owner, name):
        calls, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(1) or method(*args, **options))
        return calls

    return count
