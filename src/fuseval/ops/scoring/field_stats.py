"""Every sum and maximum that the field metrics need, in one read of the members and the target."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import ensemble_of, float64_map, point_step
from ..dispatch import Op, cpu_kernels, ramp
from ..fallback import CACHED, pieces, wide


class FieldStats(NamedTuple):
    """The columns of `field_stats`. `e` is the members' mean minus the target `y`; sums run over points.

    With weights, each term of a sum is multiplied by its point's, and a difference by that of the point it starts at.
    """

    points: Any  # Σ 1 over those that are scored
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
    weights: Tensor | None = None,
) -> Tensor:
    """Return `FieldStats` per sample and channel, `(B, C, 9 + 2 * axes)` in float64 and physical units.

    Fields whose channels come last in memory are read as they lie. Complex ones give a complex table, in which only
    the target's mean has an imaginary part.

    Args:
        members: `(E, B, C, *grid)`.
        target: `(B, C, *grid)`.
        scale, shift: `(C,)` float64; a physical value is `x * scale + shift`.
        mask: boolean, of the target's shape; only the points that are True are read.
        axes: how many trailing axes, at most 3, to take differences along.
        weights: `(B or 1, 1, *grid)` float64, positive wherever a point is scored.
    """
    members, target, mask, weights = ensemble_of(members, target, mask, weights)
    samples, channels, *grid = target.shape
    if not 0 <= axes <= min(len(grid), 3):
        raise ValueError(f"derivatives need a grid of up to 3 axes; got {axes} for shape {tuple(target.shape)}.")
    maps = float64_map("scale", scale, channels, target), float64_map("shift", shift, channels, target)
    if not target.numel():
        return wide(target.new_zeros(samples, channels, FIXED_COLUMNS + 2 * axes))
    return _OP.pick(members, target)(members, target, mask, weights, *maps, grid[len(grid) - axes :])


def _torch(
    members: Tensor, target: Tensor, mask: Tensor | None, weights: Tensor | None,
    scale: Tensor | None, shift: Tensor | None, axes: list[int],
) -> Tensor:  # fmt: skip
    rows = max(1, (CACHED if target.is_cpu else 1 << 24) * len(target) // members.numel())
    if rows < len(target):
        each = None if weights is None else weights.expand(len(target), *weights.shape[1:])
        parts = zip(pieces(members, rows, 1), *(pieces(v, rows) for v in (target, mask, each)), strict=False)
        return torch.cat([_torch(x, y, keep, own, scale, shift, axes) for x, y, keep, own in parts])

    shape = (*target.shape[:2], -1)
    y = wide(target).reshape(shape)
    gaps = wide(members).reshape(len(members), *shape) - y
    e = gaps[0]
    variance = None
    if len(members) > 1:
        e = gaps.mean(0)
        variance = gaps.sub_(e).abs().square_().sum(0).div_(len(members) - 1)
    if scale is not None:
        e = e.mul_(scale[:, None])
        y = y * scale[:, None]
        variance = None if variance is None else variance.mul_(scale[:, None].square())
    keep = None if mask is None else mask.to(y.device).reshape(shape)

    def scored(values: Tensor, where: Tensor | None = keep) -> Tensor:
        return values if where is None else values.where(where, 0)

    weight = None if weights is None else weights.reshape(len(weights), 1, -1)

    def total(values: Tensor) -> Tensor:
        return (values if weight is None else values * weight).sum(2)

    def squares(values: Tensor, weight: Tensor | None = weight) -> Tensor:
        return torch.linalg.vector_norm((values if weight is None else values * weight.sqrt()).flatten(2), dim=2) ** 2

    size = scored(e).abs()
    physical = scored(y if shift is None else y + shift[:, None])
    points = total(size.new_ones(()).expand_as(size) if keep is None else keep.double())
    mean = total(physical) / points.where(points > 0, 1)
    columns = [points, squares(size), total(size), size.amax(2), mean]
    columns += [squares(scored(physical - mean[..., None])), total(physical.abs())]
    if variance is None:
        columns += [torch.zeros_like(mean)] * 2
    else:
        columns += [total(scored(variance).sqrt()), total(scored(variance))]
    for axis in range(-len(axes), 0):
        both = None if keep is None else keep.view(*shape, *axes)
        if both is not None:
            both = both.narrow(axis, 1, axes[axis] - 1) & both.narrow(axis, 0, axes[axis] - 1)
        first = None if weight is None else weight.unflatten(2, (-1, *axes)).narrow(axis, 0, axes[axis] - 1)
        columns += [squares(scored(values.view(*shape, *axes).diff(dim=axis), both), first) for values in (e, y)]
    return torch.stack(columns, 2)


def _cpu(
    members: Tensor, target: Tensor, mask: Tensor | None, weights: Tensor | None,
    scale: Tensor | None, shift: Tensor | None, axes: list[int],
) -> Tensor:  # fmt: skip
    samples, channels, *grid = target.shape
    out = target.new_empty((samples, channels, FIXED_COLUMNS + 2 * len(axes)), dtype=torch.float64)
    sizes = members.shape[0], samples, channels, math.prod(grid), 1 if weights is None else len(weights)
    steps = point_step(members, channels), point_step(target, channels)
    cpu_kernels().field_stats(out, members, target, mask, weights, scale, shift, *sizes, steps, axes)
    return out


def _example(device: torch.device) -> tuple[Any, ...]:
    target = ramp(device, 2, 5, 7, 2).movedim(-1, 1)
    mask = (target > -0.9).contiguous()
    weights = ramp(device, 2, 1, 5, 7).double() + 2
    return ramp(device, 3, 2, 2, 5, 7), target, mask, weights, *ramp(device, 2, 2).double(), [5, 7]


_OP = Op("field_stats", _torch, _cpu, _example)
