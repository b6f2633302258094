"""How close a compiled call has to come to the user's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.devices import fetched
from .tracing.trace import TensorKind, Trace

# From a call's structure, an output's position and its root mean square: what an error in it is measured against.
ErrorScale = Callable[[Any, int, float], float]

# Of a whole call, by the coarsest type in it. Its own rounding is some tens of ulps, and more in a deep network.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 5e-5, torch.complex64: 5e-5}
_FLOAT64 = 1e-9
_TF32 = TOLERANCES[torch.float16]  # it has as many digits


def uses_tf32(device: torch.device) -> tuple[bool, bool]:
    """Whether float32 products, and convolutions, may round to TF32 there. cuDNN's do by default."""
    if device.type == "cpu":
        return False, False
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # since torch 2.9, where the older switches raise once these have been set
        return matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    return matmul.allow_tf32, cudnn.allow_tf32


def tolerance(trace: Trace) -> float:
    """It follows the precision in force. Libraries use TF32 or not depending on the batch size."""
    kinds = {kind for step in trace.steps for kind in step.results if isinstance(kind, TensorKind) and kind.axes}
    coarsest = max((TOLERANCES.get(kind.dtype, _FLOAT64) for kind in kinds), default=_FLOAT64)
    convolves = any("convolution" in str(step.op) for step in trace.steps)
    for device in {kind.device for kind in kinds if kind.dtype is torch.float32}:
        products, convolutions = uses_tf32(device)
        if products or (convolves and convolutions):
            return max(coarsest, _TF32)
    return coarsest


def discrepancy(
    got: Sequence[Tensor], expected: Sequence[Tensor], scale: Callable[[int, float], float] | None = None
) -> float:
    """The largest relative distance between two lists of outputs; infinite if they differ in kind."""
    return max(distances(got, expected, scale), default=0.0)


def distances(
    got: Sequence[Tensor], expected: Sequence[Tensor], scale: Callable[[int, float], float] | None = None
) -> list[float]:
    """The same for each output."""
    if [value.shape for value in got] != [value.shape for value in expected]:
        return [math.inf]
    gaps = []
    values = fetched([*got, *expected])
    for position, pair in enumerate(zip(values[: len(got)], values[len(got) :], strict=True)):
        a, b = (value.to(torch.promote_types(value.dtype, torch.float64)) for value in pair)
        if not math.isfinite(b.norm()):
            finite = b.isfinite()
            a = a.where(finite, a.isfinite())
            b = b.where(finite, 0)
        root = max(b.numel(), 1) ** 0.5
        magnitude = float(b.norm()) / root
        gap = float((a - b).norm()) / root / max(scale(position, magnitude) if scale else magnitude, 1e-300)
        gaps.append(math.inf if math.isnan(gap) else gap)
    return gaps
