"""One stage of an explicit Runge-Kutta method."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import dense
from .dispatch import Op, cpu_kernels, ramp

MAX_SLOPES = 4


def rk_stage(x: Tensor, slopes: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return `x + Σ weights[j] * slopes[j]` for one to four slopes of the shape and dtype of `x`."""
    if not 0 < len(slopes) == len(weights) <= MAX_SLOPES:
        raise ValueError(f"got {len(slopes)} slopes and {len(weights)} weights; expected 1 to 4 of each.")
    x = dense("x", x)
    slopes = [dense("a slope", slope, x.shape, x, x.dtype) for slope in slopes]
    return _OP.pick(x, *slopes)(x, slopes, weights)


def _torch(x: Tensor, slopes: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    step = slopes[0].to(dtype) * weights[0]
    for slope, weight in zip(slopes[1:], weights[1:], strict=True):
        step.add_(slope, alpha=weight)
    return step.add_(x).to(x.dtype if x.is_floating_point() else dtype)


def _cpu(x: Tensor, slopes: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    out = torch.empty_like(x)
    cpu_kernels().rk_stage(out, x, slopes, weights, x.numel())
    return out


_OP = Op("rk_stage", _torch, _cpu, lambda device: (ramp(device, 37), list(ramp(device, 2, 37)), [0.5, -0.25]))
