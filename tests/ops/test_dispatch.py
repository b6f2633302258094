import dataclasses
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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
    files = [str(tests / name) for name in ("ops/test_fields.py", "ops/test_atoms.py", "engine/test_layers.py")]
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


@pytest.mark.parametrize("kernel", [lambda x, *_: x + 1, lambda *_: 1 / 0], ids=["wrong", "broken"])
def test_a_bad_gpu_kernel_is_replaced_with_one_warning(kernel):
    op = importlib.import_module(rk_stage.__module__)._OP
    op, x = dataclasses.replace(op, cuda=kernel, trusted={}), torch.ones(3)
    with pytest.warns(UserWarning, match="rk_stage kernel failed on cpu") as caught:
        results = [op._on_gpu(x.device, x, [x], [2.0]).tolist() for _ in range(3)]
    assert results == [[3, 3, 3]] * 3 and len(caught) == 1
