"""Chooses the implementation of an op that runs on a given tensor."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .devices import current

KERNEL_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
OPS: list["Op"] = []
_BUILDS = {"AVX512": "_C_avx512", "AVX2": "_C_avx2"}


@functools.cache
def cpu_kernels() -> Any:
    """The C++ module for this processor's instruction set, or None if it was not built."""
    try:
        baseline = importlib.import_module("fuseval._C")
    except ImportError as error:
        warnings.warn(
            f"fuseval is using its slower pure-torch fallback ({error}). For the fast path, install GCC or "
            "Clang and reinstall fuseval with pip's --force-reinstall --no-cache-dir.",
            stacklevel=2,
        )
        return None
    build = _BUILDS.get(torch.backends.cpu.get_cpu_capability())
    return importlib.import_module(f"fuseval.{build}") if build else baseline


@functools.cache
def has_cuda_kernels(kind: str = "cuda") -> bool:
    """For this kind of device. They are built where nvcc was found at installation."""
    return kind == "cuda" and importlib.util.find_spec("fuseval._C_cuda") is not None


def cuda_kernels() -> Any:
    return importlib.import_module("fuseval._C_cuda")


@functools.cache
def choose(kind: str, forced: str | None) -> tuple[str, str]:
    """The back end for a kind of device under a value of FUSEVAL_BACKEND, and the reason."""
    if forced not in (None, "", "cpp", "triton", "torch"):
        raise ValueError(f"FUSEVAL_BACKEND is {forced!r}; expected 'torch', 'cpp' or 'triton', or unset it.")
    if forced == "torch" or (forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        return forced, f"FUSEVAL_BACKEND={forced}"
    if kind == "cpu":
        module = cpu_kernels()
        return ("cpp", f"{module.__name__} is loaded") if module else ("torch", "the extension is not built")
    if kind != "cuda":
        return "torch", f"there are no kernels for {kind}"
    if importlib.util.find_spec("triton") is None:
        return "torch", "Triton is not installed"
    return "triton", "Triton is installed"


def backend(device: torch.device | str = "cpu") -> str:
    """Name the kernels that run on `device`: "cpp", "triton" or "torch"."""
    return choose(torch.device(device).type, os.environ.get("FUSEVAL_BACKEND"))[0]


@dataclass
class Op:
    """The three implementations of an op. They take the same arguments, checked and contiguous.

    `example(device)` makes the tiny arguments on which the GPU kernel has to agree with the torch
    version before it is used. Triton kernels leave float64 to torch.
    """

    name: str
    fallback: Callable[..., Any]
    cpu: Callable[..., Any]
    example: Callable[[torch.device], tuple[Any, ...]]
    cuda: Callable[..., Any] | None = None  # None: the Triton kernel of the same name
    trusted: dict[torch.device, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        OPS.append(self)

    def pick(self, *values: Tensor) -> Callable[..., Any]:
        """The implementation for these floating-point inputs."""
        for value in values:
            if type(value) is not Tensor or value.dtype not in KERNEL_DTYPES:
                return self.fallback
        kind = "cpu" if value.is_cpu else value.device.type
        forced = os.environ.get("FUSEVAL_BACKEND")
        name = choose(kind, forced)[0]
        if name == "cpp":
            return self.cpu
        if self.cuda:
            takes = forced != "torch" and has_cuda_kernels(kind)
        else:
            takes = name == "triton" and all(value.dtype != torch.float64 for value in values)
        return functools.partial(self._on_gpu, value.device) if takes else self.fallback

    def gpu_kernel(self) -> Callable[..., Any]:
        return self.cuda or importlib.import_module(f"fuseval.ops.scoring.triton.{self.name}").launch

    def check(self, kernel: Callable[..., Any], device: torch.device) -> None:
        """Raise unless `kernel` agrees with the torch version on the example, also in where it gives NaN."""
        example = self.example(device)
        torch.testing.assert_close(kernel(*example), self.fallback(*example), rtol=1e-4, atol=1e-5, equal_nan=True)

    def _on_gpu(self, device: torch.device, *arguments: Any) -> Any:
        if not self.trusted.get(device, True):
            return self.fallback(*arguments)
        try:
            kernel = self.gpu_kernel()
            with current(device):
                if device not in self.trusted:
                    self.check(kernel, device)
                    self.trusted[device] = True
                return kernel(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.trusted[device] = False
            warnings.warn(
                f"fuseval's {self.name} kernel failed on {device}, so its torch version runs instead: "
                f"{type(error).__name__}: {error}",
                stacklevel=3,
            )
            return self.fallback(*arguments)


def ramp(device: torch.device, *shape: int) -> Tensor:
    """Irregular float32 values for an op's example, made without a random generator."""
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float32, device=device).square().add(count).sin().view(shape)
