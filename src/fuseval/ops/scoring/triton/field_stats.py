import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...checks import point_step
from ..field_stats import FIXED_COLUMNS
from .blocks import located, norms, positions, read, scored, unit_of, weights_at


@triton.jit
def mean_error(members, target, at, target_at, keep, ensemble, size):
    """The mean minus the target; the target; the mean and the widest gap from the first member."""
    y, pivot = read(target + target_at, keep), read(members + at, keep)
    drift, widest = tl.zeros_like(y), tl.zeros_like(y)
    for _ in range(1, ensemble):
        at += size
        gap = read(members + at, keep) - pivot
        drift, widest = drift + gap, tl.maximum(widest, tl.abs(gap))
    return pivot - y + drift / ensemble, y, drift / ensemble, widest


@triton.jit
def kernel(
    out, members, target, mask, weights, scale, shift, ensemble, size, channels, points, blocks, depth, height, width,
    weight_rows, step, target_step,
    AXES: tl.constexpr, ENSEMBLE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # One block of one plane: the columns of FieldStats.
    plane = (tl.program_id(0) // blocks).to(tl.int64)
    point = positions(tl.program_id(0) % blocks, BLOCK)
    at = located(plane, point, points, step)
    target_at = located(plane, point, points, target_step)
    keep = scored(mask, plane * points + point, point < points)
    weight = weights_at(weights, weight_rows, plane // channels, point, points, keep).to(tl.float32)
    out += tl.program_id(0).to(tl.int64) * (9 + 2 * AXES)
    a, b = tl.full((), 1, tl.float64), tl.full((), 0, tl.float64)
    if scale is not None:
        a = tl.load(scale + plane % channels)
    if shift is not None:
        b = tl.load(shift + plane % channels)
    e, y, drift, widest = mean_error(members, target, at, target_at, keep, ensemble, size)

    count = tl.sum(weight, 0).to(tl.float64)
    share = weight * (1 / tl.where(count > 0, count, 1.0)).to(tl.float32)
    absolute, squared, top = norms(e, weight, 0)
    # The mean in two steps, so that an offset costs no digits.
    rough = tl.sum(y * share, 0)
    centred = tl.where(keep, y - rough, 0.0)
    rest = tl.sum(centred * share, 0).to(tl.float64)
    scatter = tl.abs(norms(centred, weight, 0)[1] - rest * rest * count)
    physical = tl.where(keep, centred * a.to(tl.float32) + (rough * a + b).to(tl.float32), 0.0)
    spread, variance = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
    if ENSEMBLE:
        pivot, unit, squares, member = read(members + at, keep), unit_of(widest), tl.zeros_like(y), at
        for _ in range(ensemble):
            gap = (read(members + member, keep) - pivot - drift) / unit
            squares, member = squares + gap * gap, member + size
        spread, variance, _top = norms(tl.sqrt(squares / (ensemble - 1)) * unit, weight, 0)
    tl.store(out, count)
    tl.store(out + 1, squared * a * a)
    tl.store(out + 2, absolute * tl.abs(a))
    tl.store(out + 3, tl.where(absolute == absolute, top * tl.abs(a), absolute))
    tl.store(out + 4, tl.where(count > 0, (rough + rest) * a + b, 0.0))
    tl.store(out + 5, scatter * a * a)
    tl.store(out + 6, norms(physical, weight, 0)[0])
    tl.store(out + 7, spread * tl.abs(a))
    tl.store(out + 8, variance * a * a)

    stride = tl.full((), 1, tl.int64)
    for back in tl.static_range(AXES):
        extent = width if back == 0 else (height if back == 1 else depth)
        pair = scored(mask, plane * points + point + stride, keep & (point // stride % extent < extent - 1))
        next_e, next_y, _drift, _widest = mean_error(
            members, target, at + stride * step, target_at + stride * target_step, pair, ensemble, size
        )
        tl.store(out + 7 + 2 * (AXES - back), norms(tl.where(pair, next_e - e, 0.0), weight, 0)[1] * a * a)
        tl.store(out + 8 + 2 * (AXES - back), norms(tl.where(pair, next_y - y, 0.0), weight, 0)[1] * a * a)
        stride *= extent


@triton.jit
def merge(out, parts, blocks, columns, BLOCK: tl.constexpr):
    # One plane: its blocks' columns added up, except the maximum (3), the mean (4) and the scatter (5).
    plane, column = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    parts += plane * blocks * columns
    sums, top = tl.zeros((BLOCK, 16), tl.float64), tl.zeros((BLOCK,), tl.float64)
    weighted, between = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for first in range(0, blocks, BLOCK):
        block = first + tl.arange(0, BLOCK)
        rows, inside = parts + block.to(tl.int64) * columns, block < blocks
        sums += tl.load(rows[:, None] + column[None, :], mask=inside[:, None] & (column < columns)[None, :], other=0.0)
        top = tl.maximum(top, tl.load(rows + 3, mask=inside, other=0.0))
        weighted += tl.load(rows, mask=inside, other=0.0) * tl.load(rows + 4, mask=inside, other=0.0)
    total = tl.sum(sums, 0)
    count = tl.sum(tl.where(column == 0, total, 0.0), 0)
    mean = tl.sum(weighted, 0) / tl.where(count > 0, count, 1.0)
    for first in range(0, blocks, BLOCK):
        block = first + tl.arange(0, BLOCK)
        rows, inside = parts + block.to(tl.int64) * columns, block < blocks
        gap = tl.load(rows + 4, mask=inside, other=0.0) - mean
        between += tl.load(rows, mask=inside, other=0.0) * gap * gap
    total = tl.where((column == 3) & (total == total), tl.max(top, 0), total)
    total = tl.where(column == 4, mean, tl.where(column == 5, total + tl.sum(between, 0), total))
    tl.store(out + plane * columns + column, total, mask=column < columns)


def launch(
    members: Tensor, target: Tensor, mask: Tensor | None, weights: Tensor | None,
    scale: Tensor | None, shift: Tensor | None, axes: list[int],
) -> Tensor:  # fmt: skip
    samples, channels, *grid = target.shape
    planes, points, columns = samples * channels, math.prod(grid), FIXED_COLUMNS + 2 * len(axes)
    block = min(2048, max(32, triton.next_power_of_2(points)))
    blocks = triton.cdiv(points, block)
    parts = target.new_empty((samples, channels, blocks * columns), dtype=torch.float64)
    sizes = len(members), target.numel(), channels, points, blocks, *[1, 1, 1, *axes][-3:]
    kernel[(planes * blocks,)](
        parts, members, target, mask, weights, scale, shift, *sizes,
        1 if weights is None else len(weights), point_step(members, channels), point_step(target, channels),
        AXES=len(axes), ENSEMBLE=len(members) > 1, BLOCK=block, num_warps=max(1, block // 512),
    )  # fmt: skip
    if blocks == 1:
        return parts
    out = parts.new_empty((samples, channels, columns))
    merge[(planes,)](out, parts, blocks, columns, BLOCK=64)
    return out
