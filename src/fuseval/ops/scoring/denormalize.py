"""The per-channel affine map back to physical units."""

import math

import torch
from torch import Tensor

from ..checks import dense, float64_map
from ..dispatch import Op, cpu_kernels, ramp
from ..fallback import wide


def denormalize(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return `x * scale + shift` for `(B, C, ...)` fields and `(C,)` float64 maps.

    Half precision comes back as float32: physical values often exceed its range.
    """
    x = dense("x", x)
    if x.dim() < 2 or scale is None or shift is None:
        raise ValueError(f"expected x of shape (B, C, ...) with a scale and a shift; x is {tuple(x.shape)}.")
    maps = float64_map("scale", scale, x.shape[1], x), float64_map("shift", shift, x.shape[1], x)
    out = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    return _OP.pick(x)(out, x, *maps) if x.numel() else out


def _torch(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    return torch.addcmul(shift.view(shape), wide(x), scale.view(shape)).to(out)


def _cpu(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    cpu_kernels().denormalize(out, x, scale, shift, len(x) * len(scale), len(scale), math.prod(x.shape[2:]))
    return out


_OP = Op(
    "denormalize",
    _torch,
    _cpu,
    lambda device: (ramp(device, 2, 3, 5), ramp(device, 2, 3, 5), *ramp(device, 2, 3).double()),
)
