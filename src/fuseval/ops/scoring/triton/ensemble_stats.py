import torch
import triton
import triton.language as tl
from torch import Tensor

from ...checks import point_step
from ..ensemble_stats import LEVELS, count_widths, tie_unit
from .blocks import located, norms, positions, read, scored, weights_at


@triton.jit
def factors(scale, point, points, keep):
    factor = tl.full(point.shape, 1, tl.float32)
    if scale is not None:
        factor = read(scale + point // points, keep)
    return factor


@triton.jit
def gaps_kernel(
    out, members, target, mask, weights, scale, ensemble, weight_rows, step, target_step, samples, size, points, splits,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Member i against ROWS members j < i, and against the target for j = i, over a share of one sample.
    task, i = tl.program_id(0).to(tl.int64), tl.program_id(1)
    j = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    if tl.program_id(2) * ROWS <= i:
        absolute, squared = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS,), tl.float64)
        for block in range(tl.program_id(0) % splits, tl.cdiv(size, BLOCK), splits):
            point = tl.full((), BLOCK, tl.int64) * block + tl.arange(0, BLOCK)
            sample = task // splits
            keep = scored(mask, sample * size + point, point < size)
            at = sample * size + located(point // points, point % points, points, step)
            target_at = sample * size + located(point // points, point % points, points, target_step)
            weight = weights_at(weights, weight_rows, sample, point % points, points, keep).to(tl.float32)
            others = j.to(tl.int64)[:, None] * samples * size + at[None, :]
            other = read(members + others, (j < i)[:, None] & keep[None, :])
            other = tl.where((j == i)[:, None], read(target + target_at, keep)[None, :], other)
            own = read(members + i.to(tl.int64) * samples * size + at, keep)
            gaps = (own[None, :] - other) * factors(scale, point, points, keep)[None, :]
            l1, l2, _top = norms(gaps, weight[None, :], 1)
            absolute, squared = absolute + l1, squared + l2
        row = out + (task * 2 * ensemble + i) * ensemble + j
        tl.store(row, absolute, mask=j <= i)
        tl.store(row + ensemble * ensemble, squared, mask=j <= i)


@triton.jit
def counts_kernel(
    out, members, target, mask, weights, scale, ensemble, weight_rows, step, target_step,
    total, size, points, blocks, unit, width, LEVELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Each point's rank, and the narrowest central interval that covers its target; see the torch version.
    sample = (tl.program_id(0) // blocks).to(tl.int64)
    point = positions(tl.program_id(0) % blocks, BLOCK)
    keep = scored(mask, sample * size + point, point < size)
    at = sample * size + located(point // points, point % points, points, step)
    target_at = sample * size + located(point // points, point % points, points, target_step)
    y, factor = read(target + target_at, keep), factors(scale, point, points, keep)
    below, ties = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    under, over = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), float("inf"), tl.float32)
    for _ in range(ensemble):
        d = (read(members + at, keep) - y) * factor
        below, ties, at = below + (d < 0).to(tl.int32), ties + (d == 0).to(tl.int32), at + total
        under, over = tl.where((d < 0) & (d > under), d, under), tl.where((d > 0) & (d < over), d, over)
    last = ensemble - 1
    between = under.to(tl.float64) / (under.to(tl.float64) - over) + (below - 1)
    low, high = tl.where(ties > 0, below, between), tl.where(ties > 0, below + ties - 1, between)
    level = tl.maximum(tl.maximum(2 * low - last, last - 2 * high), 0.0) * 100 / last - 1e-9
    inside = (ties > 0) | ((below > 0) & (below < ensemble) & (level <= 100))
    untied = out + sample * width
    levels = untied + ensemble + 1
    steps = levels + LEVELS
    vote = (weights_at(weights, weight_rows, sample, point % points, points, keep) * unit).to(tl.int64)
    share = vote // (ties.to(tl.int64) + 1)
    tl.atomic_add(levels + tl.where(inside, tl.ceil(level), LEVELS - 1).to(tl.int32), vote, mask=keep, sem="relaxed")
    tl.atomic_add(untied + below, vote, mask=keep & (ties == 0), sem="relaxed")
    tl.atomic_add(steps + below, share, mask=keep & (ties > 0), sem="relaxed")
    tl.atomic_add(steps + below + ties + 1, -share, mask=keep & (ties > 0), sem="relaxed")


def launch(
    members: Tensor, target: Tensor, mask: Tensor | None, weights: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    ensemble, samples, size = len(members), len(target), target[0].numel()
    steps = point_step(members, target.shape[1]), point_step(target, target.shape[1])
    factors = None if scale is None else scale.float()
    inputs = members, target, mask, weights, factors, ensemble, 1 if weights is None else len(weights), *steps
    points, blocks = target[0, 0].numel(), triton.cdiv(size, 256)
    splits = max(1, min(blocks, 2048 // (samples * ensemble)))
    gaps = target.new_zeros((samples, splits, 2, ensemble, ensemble), dtype=torch.float64)
    counts = target.new_zeros((samples, sum(count_widths(ensemble))), dtype=torch.int64)
    grid = samples * splits, ensemble, triton.cdiv(ensemble, 16)
    gaps_kernel[grid](gaps, *inputs, samples, size, points, splits, ROWS=16, BLOCK=256)
    sizes = target.numel(), size, points, blocks, tie_unit(target), counts.shape[1]
    counts_kernel[(samples * blocks,)](counts, *inputs, *sizes, LEVELS=LEVELS, BLOCK=256)
    return gaps.sum(1), counts
