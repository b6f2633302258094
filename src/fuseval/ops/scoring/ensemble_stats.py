"""Distances among an ensemble's members, and where the target falls among them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import ensemble_of, float64_map, planes, point_step
from ..dispatch import Op, cpu_kernels, ramp
from ..fallback import wide

LEVELS = 102  # 0 to 100 percent, then "outside the ensemble"
MAX_MEMBERS = 4096


class EnsembleStats(NamedTuple):
    """Per sample, in physical units. `x` are the members and `y` is the target; norms run over the sample.

    With weights, a point counts for its weight, in the norms too.
    """

    l1_error: Tensor  # (B,) mean of |xᵢ - y|₁
    l1_pairs: Tensor  # (B,) mean of |xᵢ - xⱼ|₁ over i ≠ j
    l2_error: Tensor  # (B,) the same two with |·|₂
    l2_pairs: Tensor
    ranks: Tensor  # (B, E + 1) how many points have that many members below the target; ties are shared out evenly
    levels: Tensor  # (B, 102) how many points are first covered by the central interval of that percentage


def ensemble_stats(
    members: Tensor,
    target: Tensor,
    scale: Tensor | None = None,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
) -> EnsembleStats:
    """Compare `(E, B, C, *grid)` members with their target. The other arguments are those of `field_stats`."""
    members, target, mask, weights = ensemble_of(members, target, mask, weights)
    if members.is_complex() or target.is_complex():
        raise TypeError(
            "ensemble metrics order the members, so they need real fields; got complex ones. "
            "Pass the real and imaginary parts as channels."
        )
    size = len(members)
    if not 2 <= size <= MAX_MEMBERS:
        raise ValueError(f"ensemble metrics need 2 to {MAX_MEMBERS} members; got {size}.")
    scale = float64_map("scale", scale, target.shape[1], target)
    kernel = _OP.pick(members, target) if target.numel() else _torch
    rows = max(1, (1 << 21) // size**2)  # bounds the (rows, E, E) tables
    heaviest: Any = 1.0 if weights is None else weights.max()  # the kernels take weights of at most 1
    unit = tie_unit(target) / heaviest
    parts = []
    for first in range(0, max(len(target), 1), rows):
        some = slice(first, first + rows)
        own = None if weights is None else (weights if len(weights) == 1 else weights[some]) / heaviest
        keep = mask if mask is None else mask[some]
        gaps, counts = kernel(planes("members", members[:, some], 2), target[some], keep, own, scale)
        gaps *= heaviest
        gaps[:, 1].sqrt_()
        errors = gaps.diagonal(dim1=2, dim2=3).mean(2)
        pairs = gaps.tril(-1).sum((2, 3)) / math.comb(size, 2)
        untied, levels, steps = counts.split(count_widths(size), 1)
        ranks = (untied + steps[:, :-1].cumsum(1)).double() / unit
        parts.append((errors[:, 0], pairs[:, 0], errors[:, 1], pairs[:, 1], ranks, levels.double() / unit))
    return EnsembleStats(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))


def count_widths(members: int) -> list[int]:
    """The parts of a row of `counts`: the ranks of points without a tie, the levels, and the steps of those with one.

    A target with `b` members below it and `t` equal to it adds `1 / (t + 1)` to each rank from `b` to `b + t`. That is
    kept as a step up at `b` and a step down at `b + t + 1`, in whole numbers, whose sum does not depend on the order.
    """
    return [members + 1, LEVELS, members + 2]


def tie_unit(target: Tensor) -> int:
    """What one point of weight 1 counts for: the largest power of two with which a sample stays below 2⁶²."""
    return 1 << (62 - target.shape[1:].numel().bit_length())


# Each version returns `gaps`, (B, 2, E, E): Σ|xᵢ - xⱼ| and Σ(xᵢ - xⱼ)² below the diagonal, and the same
# against the target on it; and `counts`, an int64 row per sample.


def _torch(
    members: Tensor, target: Tensor, mask: Tensor | None, weights: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    size = len(members)
    last = len(members) - 1
    d = wide(members) - wide(target)
    if scale is not None:
        d *= scale.view(-1, *[1] * (target.dim() - 2))
    keep = (torch.ones_like(target, dtype=torch.bool) if mask is None else mask).to(d.device).flatten(1)
    d = d.flatten(2).masked_fill_(~keep, 0)
    weight = d.new_ones(()) if weights is None else weights.expand(target.shape).flatten(1)

    gaps = d.new_zeros(len(target), 2, size, size)
    for i in range(size):
        pairs = d[: i + 1] - d[i]
        pairs[i] = d[i]
        weighted = pairs.abs_() if weights is None else pairs.abs_() * weight
        gaps[:, 0, i, : i + 1] = weighted.sum(2).T
        gaps[:, 1, i, : i + 1] = weighted.mul_(pairs).sum(2).T

    # The members next to the target place it among the quantiles, at a position from 0 to E - 1.
    below = (d < 0).sum(0)
    ties = (d == 0).sum(0)
    under = d.where(d < 0, -math.inf).amax(0)
    over = d.where(d > 0, math.inf).amin(0)
    between = below - 1 + under / (under - over)
    low = between.where(ties == 0, below)
    high = between.where(ties == 0, below + ties - 1)
    level = torch.maximum(2 * low - last, last - 2 * high).clamp(min=0) * (100 / last) - 1e-9
    inside = (ties > 0) | ((below > 0) & (below < size) & (level <= 100))
    counts = below.new_zeros(len(target), sum(count_widths(size)))
    untied, levels, steps = counts.split(count_widths(size), 1)
    votes = (weight * tie_unit(target)).long() * keep
    levels.scatter_add_(1, level.ceil().where(inside, LEVELS - 1).long(), votes)
    untied.scatter_add_(1, below, votes * (ties == 0))
    share = votes // (ties + 1) * (ties > 0)
    steps.scatter_add_(1, below, share).scatter_add_(1, below + ties + 1, -share)
    return gaps, counts


def _cpu(
    members: Tensor, target: Tensor, mask: Tensor | None, weights: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    size, samples, channels, *grid = members.shape
    splits = max(1, min(64 // samples, target[0].numel() // 2048, (1 << 21) // (samples * size**2)))
    gaps = target.new_zeros((samples, splits, 2, size, size), dtype=torch.float64)
    counts = target.new_zeros((samples, splits, sum(count_widths(size))), dtype=torch.int64)
    sizes = size, samples, channels, math.prod(grid), 1 if weights is None else len(weights)
    steps = point_step(members, channels), point_step(target, channels)
    cpu_kernels().ensemble_stats(
        gaps, counts, members, target, mask, weights, scale, *sizes, steps, splits, tie_unit(target)
    )
    return gaps.sum(1), counts.sum(1)


def _example(device: torch.device) -> tuple[Any, ...]:
    target = ramp(device, 2, 2, 9)
    members = ramp(device, 3, 2, 2, 9)
    members[:2, ..., :3] = target[..., :3]  # ties
    return members, target, target > -0.9, ramp(device, 2, 1, 9).double().abs(), ramp(device, 2).double()


_OP = Op("ensemble_stats", _torch, _cpu, _example)
