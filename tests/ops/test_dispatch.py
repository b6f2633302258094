import copy
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fuseval import ops
from fuseval.ops import backend, dispatch, rk_stage


def python(*arguments, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_the_extensions_are_built(monkeypatch):
    monkeypatch.delenv("FUSEVAL_BACKEND", raising=False)
    assert backend("cpu") == "cpp"
    assert backend("mps") == "torch"
    if shutil.which("nvcc"):
        assert dispatch.cuda_kernels().error_stats


def test_a_misspelt_back_end(monkeypatch):
    monkeypatch.setenv("FUSEVAL_BACKEND", "pytorch")
    with pytest.raises(ValueError, match="FUSEVAL_BACKEND is 'pytorch'"):
        backend("cpu")


def test_without_the_extension_the_fallback_says_so_once():
    script = """
import sys, torch
sys.modules["fuseval._C"] = None
import fuseval
for _ in range(3):
    assert fuseval.score_fields(torch.ones(1, 1, 4), torch.zeros(1, 1, 4))["mae"] == 1
assert not {"triton", "torch._dynamo", "matplotlib", "ase"} & set(sys.modules)
"""
    result = python("-W", "always", "-c", script, FUSEVAL_BACKEND="")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("pure-torch fallback") == 1


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_the_builds_for_older_processors(capability):
    if capability == "avx2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("this processor has no AVX2")
    tests = Path(__file__).parents[1]
    files = [str(tests / name) for name in ("ops/test_fields.py", "ops/test_atoms.py", "compiler/test_layers.py")]
    result = python(
        "-m", "pytest", "-qx", "-k", "not (torch or triton or cuda or billion)", *files, ATEN_CPU_CAPABILITY=capability
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.triton
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_the_triton_kernels_compile(architecture):
    pytest.importorskip("triton")
    result = python(str(Path(__file__).with_name("compile_triton.py")), architecture, TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()[::2]) == {"rk_stage", "denormalize", "field_stats", "ensemble_stats"}


@pytest.mark.first
@pytest.mark.parametrize("name", [name for name in ops.__all__ if name != "backend"])
def test_the_check_before_first_use_passes(device, name):
    """On a CPU, the C++ kernels stand in for the CUDA ones, whose arithmetic they share."""
    op = importlib.import_module(getattr(ops, name).__module__)._OP
    chosen = backend(device)
    if chosen == "torch" or (chosen == "triton" and op.cuda and device.type == "cpu"):
        pytest.skip(f"{name} has no kernel on this back end")
    if op.cuda and device.type == "cuda" and not dispatch.has_cuda_kernels():
        pytest.skip("the CUDA extension is not built")
    op.check(op.cpu if chosen == "cpp" else op.gpu_kernel(), device)


@pytest.mark.parametrize(
    "kernel", [lambda x, *_: x + 1, lambda x, *_: x * torch.nan, lambda *_: 1 / 0], ids=["wrong", "nan", "broken"]
)
def test_a_bad_gpu_kernel_is_replaced_with_one_warning(kernel):
    op = importlib.import_module(rk_stage.__module__)._OP
    op = copy.copy(op)  # a new `Op` would join `OPS`
    op.cuda = kernel
    op.trusted = {}
    x = torch.ones(3)
    with pytest.warns(UserWarning, match="rk_stage kernel failed on cpu") as caught:
        results = [op._on_gpu(x.device, x, [x], [2.0]).tolist() for _ in range(3)]
    assert results == [[3, 3, 3]] * 3 and len(caught) == 1
