import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ensemble_stats import LEVELS, count_widths, tie_unit
from .blocks import norms, positions, read, scored


@triton.jit
def factors(scale, point, points, keep):
    factor = tl.full(point.shape, 1, tl.float32)
    if scale is not None:
        factor = read(scale + point // points, keep)
    return factor


@triton.jit
def gaps_kernel(
    out, members, target, mask, scale, ensemble, samples, size, points, splits, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    # Member i against ROWS members j < i, and against the target for j = i, over a share of one sample.
    task, i = tl.program_id(0).to(tl.int64), tl.program_id(1)
    j = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    if tl.program_id(2) * ROWS <= i:
        absolute, squared = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS,), tl.float64)
        for block in range(tl.program_id(0) % splits, tl.cdiv(size, BLOCK), splits):
            point = tl.full((), BLOCK, tl.int64) * block + tl.arange(0, BLOCK)
            at = task // splits * size + point
            keep = scored(mask, at, point < size)
            others = j.to(tl.int64)[:, None] * samples * size + at[None, :]
            other = read(members + others, (j < i)[:, None] & keep[None, :])
            other = tl.where((j == i)[:, None], read(target + at, keep)[None, :], other)
            own = read(members + i.to(tl.int64) * samples * size + at, keep)
            l1, l2, _top = norms((own[None, :] - other) * factors(scale, point, points, keep)[None, :], 1)
            absolute, squared = absolute + l1, squared + l2
        row = out + (task * 2 * ensemble + i) * ensemble + j
        tl.store(row, absolute, mask=j <= i)
        tl.store(row + ensemble * ensemble, squared, mask=j <= i)


@triton.jit
def counts_kernel(
    out, members, target, mask, scale, ensemble, total, size, points, blocks, unit, width,
    LEVELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Each point's rank, and the narrowest central interval that covers its target; see the torch version.
    sample = (tl.program_id(0) // blocks).to(tl.int64)
    point = positions(tl.program_id(0) % blocks, BLOCK)
    at = sample * size + point
    keep = scored(mask, at, point < size)
    y, factor = read(target + at, keep), factors(scale, point, points, keep)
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
    share = unit // (ties.to(tl.int64) + 1)
    tl.atomic_add(levels + tl.where(inside, tl.ceil(level), LEVELS - 1).to(tl.int32), 1, mask=keep, sem="relaxed")
    tl.atomic_add(untied + below, 1, mask=keep & (ties == 0), sem="relaxed")
    tl.atomic_add(steps + below, share, mask=keep & (ties > 0), sem="relaxed")
    tl.atomic_add(steps + below + ties + 1, -share, mask=keep & (ties > 0), sem="relaxed")


def launch(members: Tensor, target: Tensor, mask: Tensor | None, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    ensemble, samples, size = len(members), len(target), target[0].numel()
    inputs = members, target, mask, None if scale is None else scale.float(), ensemble
    points, blocks = target[0, 0].numel(), triton.cdiv(size, 256)
    splits = max(1, min(blocks, 2048 // (samples * ensemble)))
    gaps = target.new_zeros((samples, splits, 2, ensemble, ensemble), dtype=torch.float64)
    counts = target.new_zeros((samples, sum(count_widths(ensemble))), dtype=torch.int64)
    grid = samples * splits, ensemble, triton.cdiv(ensemble, 16)
    gaps_kernel[grid](gaps, *inputs, samples, size, points, splits, ROWS=16, BLOCK=256)
    sizes = target.numel(), size, points, blocks, tie_unit(target), counts.shape[1]
    counts_kernel[(samples * blocks,)](counts, *inputs, *sizes, LEVELS=LEVELS, BLOCK=256)
    return gaps.sum(1), counts
