"""Pieces that the kernels share."""

import triton
import triton.language as tl


@triton.jit
def positions(block, BLOCK: tl.constexpr):
    """The int64 offsets of a block."""
    return block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def read(pointers, inside):
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def located(plane, point, points, step):
    """The offsets of a plane's points, which are `step` apart: 1, or the number of channels if these come last."""
    return (plane // step * points + point) * step + plane % step


@triton.jit
def weights_at(weights, rows, sample, point, points, inside):
    """In float64; 0 outside. There is a row of weights for each sample, or one for all."""
    weight = inside.to(tl.float64)
    if weights is not None:
        weight = tl.load(weights + sample % rows * points + point, mask=inside, other=0.0)
    return weight


@triton.jit
def scored(mask, at, inside):
    """Which of the points `at` exist and are not masked out."""
    if mask is not None:
        inside = inside & (tl.load(mask + at, mask=inside, other=0) != 0)
    return inside


@triton.jit
def unit_of(size):
    """A divisor that brings values up to `size` near 1."""
    return tl.minimum(tl.maximum(size, 1e-30), 1e30)


@triton.jit
def norms(values, weight, axis: tl.constexpr):
    """Σw|v|, Σwv² and max|v| along an axis, in float64. The sums show NaN; the maximum skips it."""
    size = tl.abs(values)
    top = tl.max(size, axis)
    unit = unit_of(top)
    size = size * tl.expand_dims(1 / unit, axis)
    unit = unit.to(tl.float64)
    return tl.sum(weight * size, axis) * unit, tl.sum(weight * size * size, axis) * unit * unit, top.to(tl.float64)
