"""Elementwise aten ops in terms of the row program's instructions, by the op's name."""

import operator
from collections.abc import Callable
from typing import Any

from ...ops.nn.row_program import Opcode
from .cells import Cells, Unfusable


def _sigmoid(x: Cells) -> Cells:
    return 1 / ((x * -1).of(Opcode.exp) + 1)


def _silu_backward(gradient: Cells, x: Cells) -> Cells:
    gate = _sigmoid(x)
    return gradient * gate * (x * (1 - gate) + 1)


def _softplus(x: Cells, beta: float = 1, threshold: float = 20) -> Cells:
    return ((scaled := x * beta) > threshold).choose(x, scaled.of(Opcode.exp).of(Opcode.log1p) * (1 / beta))


def _clamp(x: Cells, min: Any = None, max: Any = None) -> Cells:
    x = x if min is None else (x < min).choose(min, x)
    return x if max is None else (x > max).choose(max, x)


def _power(x: Cells, exponent: Any) -> Cells:
    if isinstance(exponent, Cells) or not isinstance(x, Cells) or not 0 < abs(exponent) <= 16 or 2 * exponent % 1:
        raise Unfusable
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent % 1:
        return _power(x.of(Opcode.root), 2 * exponent)
    return x if exponent == 1 else _power(x * x, exponent // 2) * (x if exponent % 2 else 1)


FORMULAS: dict[str, Callable[..., Cells]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "div": lambda a, b: a / b,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: x.of(Opcode.root),
    "rsqrt": lambda x: 1 / x.of(Opcode.root),
    "pow": _power,
    "exp": lambda x: x.of(Opcode.exp),
    "log1p": lambda x: x.of(Opcode.log1p),
    "abs": lambda x: (x < 0).choose(x * -1, x),
    "sgn": lambda x: (x > 0) - (x < 0),
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "eq": lambda a, b: a.apply(Opcode.equal, a, b),
    "where": Cells.choose,
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "relu": lambda x: _clamp(x, 0),
    "threshold_backward": lambda gradient, x, threshold: (x <= threshold).choose(0, gradient),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * y * (1 - y),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "silu": lambda x: x / ((x * -1).of(Opcode.exp) + 1),
    "silu_backward": _silu_backward,
    "softplus": _softplus,
    "softplus_backward": lambda gradient, x, beta, threshold: (x * beta > threshold).choose(
        gradient, gradient * _sigmoid(x * beta)
    ),
}
COMPARISONS = frozenset({"gt", "ge", "lt", "le", "eq"})  # the only ones whose result may be boolean

# Ops that only move values about, or pad them with zeros.
REARRANGEMENTS = frozenset(
    {"reshape", "view", "expand", "permute", "transpose", "t", "unsqueeze", "squeeze", "select", "slice", "clone"}
    | {"split", "split_with_sizes", "unbind", "getitem", "cat", "stack", "slice_backward", "select_backward"}
)
