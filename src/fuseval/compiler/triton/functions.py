"""The primitives that Triton's core language lacks. Its interpreter has no libdevice."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    # 1 - 2 / (exp(2x) + 1) cancels near zero, where five terms of the series are exact in float32.
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def log1p(x):
    # The factor x / (u - 1) undoes the rounding of u.
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * tl.where(x > 1e8, 1.0, x / (u - 1)))


@triton.jit
def normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def row_sum(x, inside):
    return tl.sum(tl.where(inside, x, 0.0), 1)[:, None]


@triton.jit
def row_max(x, inside):
    """With NaN where the row has one, which `tl.max` skips."""
    return tl.max(tl.where(inside, x, float("-inf")), 1)[:, None] + row_sum(tl.where(x != x, x, 0.0), inside)
