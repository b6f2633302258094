"""How close a compiled call has to come to the user's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .tracing.trace import TensorKind, Trace

# From a call's structure, an output's position and its root mean square: what an error in it is measured against.
ErrorScale = Callable[[Any, int, float], float]

# Of a whole call, by the coarsest type in it. Its own rounding is some tens of ulps, and more in a deep network.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 5e-5, torch.complex64: 5e-5}
_FLOAT64 = 1e-9
_TF32 = 2e-3


def tolerance(trace: Trace) -> float:
    kinds = {kind for step in trace.steps for kind in step.results if isinstance(kind, TensorKind) and kind.axes}
    coarsest = max((_TOLERANCES.get(kind.dtype, _FLOAT64) for kind in kinds), default=_FLOAT64)
    # cuDNN convolves in TF32 by default, or not, depending on the batch size. Products do so on request.
    if coarsest > _FLOAT64 and any(kind.device.type == "cuda" for kind in kinds):
        convolves = any(step.op is torch.ops.aten.convolution.default for step in trace.steps)
        if convolves or torch.backends.cuda.matmul.allow_tf32:
            return max(coarsest, _TF32)
    return coarsest


def discrepancy(
    got: Sequence[Tensor], expected: Sequence[Tensor], scale: Callable[[int, float], float] | None = None
) -> float:
    """The largest relative distance between two lists of outputs; infinite if they differ in kind."""
    if [value.shape for value in got] != [value.shape for value in expected]:
        return math.inf
    worst = 0.0
    for position, pair in enumerate(zip(got, expected, strict=True)):
        a, b = (value.detach().cpu().to(torch.promote_types(value.dtype, torch.float64)) for value in pair)
        if not math.isfinite(b.norm()):
            finite = b.isfinite()
            a = a.where(finite, a.isfinite())
            b = b.where(finite, 0)
        root = max(b.numel(), 1) ** 0.5
        magnitude = float(b.norm()) / root
        gap = float((a - b).norm()) / root / max(scale(position, magnitude) if scale else magnitude, 1e-300)
        worst = max(worst, math.inf if math.isnan(gap) else gap)
    return worst
