"""What a machine needs so that the package installs on it, and its GPU can be checked."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fuseval.cli.info import _without_cuda_kernels

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and cmake")
def test_the_cpu_kernels_outlive_a_failing_cuda_build(tmp_path, monkeypatch):
    """The project's build files over empty sources, which compile in no time."""
    pybind11 = pytest.importorskip("pybind11")
    source = tmp_path / "source"
    cuda = source / "csrc" / "cuda"
    cuda.mkdir(parents=True)
    shutil.copy(ROOT / "CMakeLists.txt", source)
    shutil.copy(ROOT / "csrc" / "cuda" / "CMakeLists.txt", cuda)
    (source / "csrc" / "bindings.cpp").touch()
    for path in (ROOT / "csrc" / "cuda").glob("*.c*"):
        (cuda / path.name).touch()

    def installed(name, *options):
        build = tmp_path / "build"
        found = f"-Dpybind11_DIR={pybind11.get_cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"
        run("cmake", "-S", source, "-B", build, *found, *options)
        run("cmake", "--build", build)
        run("cmake", "--install", build, "--prefix", tmp_path / name)
        return {path.name.partition(".")[0] for path in (tmp_path / name / "fuseval").iterdir()}

    def info(name):
        module = SimpleNamespace(origin=tmp_path / name / "fuseval" / "_C.so")
        with monkeypatch.context() as patch:
            patch.setattr("importlib.util.find_spec", lambda name: module)
            return _without_cuda_kernels()

    whole = installed("whole")
    assert {"_C", "_C_cuda"} <= whole
    (cuda / "error_stats.cu").write_text("#error broken\n")
    assert installed("broken source") == whole - {"_C_cuda"}
    assert "the compilation failed" in info("broken source")
    (cuda / "error_stats.cu").write_text("")
    assert installed("unknown architecture", "-DCMAKE_CUDA_ARCHITECTURES=11") == whole - {"_C_cuda"}
    assert "the compilation failed" in info("unknown architecture")


def test_the_gpu_tests_need_only_torch_triton_and_pytest():
    script = """
import sys, pytest
from importlib.machinery import PathFinder
absent = "ase e3nn flowpde hypothesis lightning matplotlib psutil scipy scoringrules torchdiffeq xnn".split()
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *args: None if name in absent else find(name, *args)
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-q"]))
"""
    listing = run(sys.executable, "-c", script, cwd=ROOT, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    tests = [line for line in listing.splitlines() if "::" in line]
    assert "test_the_check_before_first_use" in tests[0]
    modules = "ops/test_fields", "ops/test_atoms", "flow/test_cases", "flow/test_metrics", "atomistic/test_metrics"
    assert {f"tests/{module}.py" for module in modules} <= {test.partition("::")[0] for test in tests}
