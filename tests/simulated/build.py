"""Compiles the tests' C++ once, into build/."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def library(name, sources, flags, headers=()):
    """The path of a shared library. It is built anew when a file, a flag, Python or torch has changed."""
    texts = [path.read_text() for path in (*sources, *headers)]
    digest = hashlib.sha256(repr((texts, flags, sys.version, torch.__version__)).encode()).hexdigest()
    path = ROOT / "build" / "simulated" / f"{name}-{digest[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        command = ["c++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", *sources, *flags, "-o", unfinished]
        subprocess.run(command, check=True)
        unfinished.replace(path)
    return path


def device_library():
    home = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = [abi, f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
    return library("device", [Path(__file__).with_name("device.cpp")], flags)


@functools.cache
def cuda_module():
    """`fuseval._C_cuda` from its own source, for tensors of the host."""
    import pybind11

    csrc = ROOT / "csrc"
    shim = Path(__file__).with_name("cuda")
    sources = sorted([*csrc.glob("cuda/*.cu"), csrc / "cuda" / "bindings.cpp"])
    headers = sorted([*csrc.glob("c[ou]*/*h"), *shim.iterdir()])
    flags = [f"-I{folder}" for folder in (shim, csrc, pybind11.get_include(), sysconfig.get_path("include"))]
    spec = importlib.util.spec_from_file_location("_C_cuda", library("cuda", sources, flags, headers))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
