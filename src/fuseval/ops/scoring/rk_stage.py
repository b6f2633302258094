"""One stage of an explicit Runge-Kutta method."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..checks import dense
from ..dispatch import Op, cpu_kernels, ramp

MAX_SLOPES = 4


def rk_stage(x: Tensor, slopes: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return `x + Σ weights[j] * slopes[j]` for one to four slopes of the shape and dtype of `x`."""
    if not 0 < len(slopes) == len(weights) <= MAX_SLOPES:
        raise ValueError(f"got {len(slopes)} slopes and {len(weights)} weights; expected 1 to 4 of each.")
    x = dense("x", x)
    slopes = [dense("a slope", slope, x.shape, x, x.dtype) for slope in slopes]
    return _OP.pick(x, *slopes)(x, slopes, weights)


def stepper(x: Tensor) -> Callable[[Tensor, Sequence[Tensor], Sequence[float]], Tensor]:
    """`rk_stage` for a loop that has itself made sure that all slopes have the shape, dtype and device of `x`.

    The kernel is chosen once. The checks would take as long as a small model does.
    """
    kernel = _OP.pick(x) if x.is_contiguous() and not x.is_neg() else rk_stage

    def step(x: Tensor, slopes: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
        for slope in slopes:
            if (
                type(slope) is not Tensor
                or slope.layout is not torch.strided
                or not slope.is_contiguous()
                or slope.is_neg()
            ):
                return rk_stage(x, slopes, weights)
        return kernel(x, slopes, weights)

    return step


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
