"""Every sum and maximum that the field metrics need, in one read of the members and the target."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import ensemble_of, float64_map
from ..dispatch import Op, cpu_kernels, ramp
from ..fallback import CACHED, pieces, wide


class FieldStats(NamedTuple):
    """The columns of `field_stats`. `e` is the members' mean minus the target `y`; sums run over points."""

    points: Any  # how many are scored
    squared: Any  # Σ e²
    absolute: Any  # Σ |e|
    maximum: Any  # max |e|
    target_mean: Any
    target_scatter: Any  # Σ (y - mean)²
    target_absolute: Any  # Σ |y|
    spread: Any  # Σ of the members' standard deviation, with E - 1 degrees of freedom; 0 for one member
    variance: Any  # Σ of its square
    differences: Any  # two columns for each axis: Σ (Δe)² and Σ (Δy)² between neighbours


FIXED_COLUMNS = len(FieldStats._fields) - 1


def field_stats(
    members: Tensor,
    target: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    axes: int = 0,
) -> Tensor:
    """Return `FieldStats` per sample and channel, `(B, C, 9 + 2 * axes)` in float64 and physical units.

    Args:
        members: `(E, B, C, *grid)`.
        target: `(B, C, *grid)`.
        scale, shift: `(C,)` float64; a physical value is `x * scale + shift`.
        mask: boolean, of the target's shape; only the points that are True are read.
        axes: how many trailing axes, at most 3, to take differences along.
    """
    members, target, mask = ensemble_of(members, target, mask)
    samples, channels, *grid = target.shape
    if not 0 <= axes <= min(len(grid), 3):
        raise ValueError(f"derivatives need a grid of up to 3 axes; got {axes} for shape {tuple(target.shape)}.")
    maps = float64_map("scale", scale, channels, target), float64_map("shift", shift, channels, target)
    if not target.numel():
        return wide(target.new_zeros(samples, channels, FIXED_COLUMNS + 2 * axes))
    return _OP.pick(members, target)(members, target, mask, *maps, grid[len(grid) - axes :])


def _torch(
    members: Tensor, target: Tensor, mask: Tensor | None, scale: Tensor | None, shift: Tensor | None, axes: list[int]
) -> Tensor:
    rows = max(1, (CACHED if target.is_cpu else 1 << 24) * len(target) // members.numel())
    if rows < len(target):
        parts = zip(pieces(members, rows, 1), pieces(target, rows), pieces(mask, rows), strict=False)
        return torch.cat([_torch(*part, scale, shift, axes) for part in parts])

    shape = (*target.shape[:2], -1)
    y = wide(target).reshape(shape)
    gaps = wide(members).reshape(len(members), *shape) - y
    e, variance = gaps[0], None
    if len(members) > 1:
        e = gaps.mean(0)
        variance = gaps.sub_(e).square_().sum(0).div_(len(members) - 1)
    if scale is not None:
        e, y = e.mul_(scale[:, None]), y * scale[:, None]
        variance = None if variance is None else variance.mul_(scale[:, None].square())
    keep = None if mask is None else mask.to(y.device).reshape(shape)

    def scored(values: Tensor, where: Tensor | None = keep) -> Tensor:
        return values if where is None else values.where(where, 0)

    def squares(values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values.flatten(2), dim=2).square()

    points = torch.full_like(y[..., 0], y.shape[2]) if keep is None else keep.sum(2).double()
    size, physical = scored(e).abs(), scored(y if shift is None else y + shift[:, None])
    mean = physical.sum(2) / points.clamp(min=1)
    columns = [points, squares(size), size.sum(2), size.amax(2), mean]
    columns += [squares(scored(physical - mean[..., None])), physical.abs().sum(2)]
    if variance is None:
        columns += [torch.zeros_like(mean)] * 2
    else:
        columns += [scored(variance).sqrt().sum(2), scored(variance).sum(2)]
    for axis in range(-len(axes), 0):
        both = None if keep is None else keep.view(*shape, *axes)
        if both is not None:
            both = both.narrow(axis, 1, axes[axis] - 1) & both.narrow(axis, 0, axes[axis] - 1)
        columns += [squares(scored(values.view(*shape, *axes).diff(dim=axis), both)) for values in (e, y)]
    return torch.stack(columns, 2)


def _cpu(
    members: Tensor, target: Tensor, mask: Tensor | None, scale: Tensor | None, shift: Tensor | None, axes: list[int]
) -> Tensor:
    samples, channels, *grid = target.shape
    out = target.new_empty((samples, channels, FIXED_COLUMNS + 2 * len(axes)), dtype=torch.float64)
    sizes = members.shape[0], samples * channels, channels, math.prod(grid)
    cpu_kernels().field_stats(out, members, target, mask, scale, shift, *sizes, axes)
    return out


def _example(device: torch.device) -> tuple[Any, ...]:
    target = ramp(device, 2, 2, 5, 7)
    return ramp(device, 3, 2, 2, 5, 7), target, target > -0.9, *ramp(device, 2, 2).double(), [5, 7]


_OP = Op("field_stats", _torch, _cpu, _example)
