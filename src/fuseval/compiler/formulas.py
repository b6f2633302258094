"""The table of aten ops that fuse: each as a formula in the IR, by the op's name.

A formula takes the op's arguments, with an `Expr` for each tensor; booleans are 0 and 1. It may leave out the axes
of length one. Where it does not cover the arguments, it raises `NotImplementedError`.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..ops.nn.primitives import Primitive
from .ir import Expr, apply
from .nodes import is_aten, is_tensor, meta_of, name_of, shape_of
from .sizes import Size

_MOST_PRODUCTS = 32  # the largest exponent that is multiplied out


def _primitive(name: str) -> Callable[..., Expr]:
    return functools.partial(apply, Primitive[name])


where, equal, maximum, minimum = map(_primitive, ["choose", "equal", "maximum", "minimum"])
sqrt, exp, log, log1p, sigmoid = map(_primitive, ["sqrt", "exp", "log", "log1p", "sigmoid"])


def _unless(option: Any, value: Expr) -> Expr:
    if option is not None:
        raise NotImplementedError
    return value


def _clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _power(x: Any, exponent: Any) -> Expr:
    if isinstance(exponent, Expr) or not 0 < abs(exponent) <= _MOST_PRODUCTS or 2 * exponent % 1:
        return apply(Primitive.pow, x, exponent)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent % 1:
        return _power(sqrt(x), 2 * exponent)
    return x if exponent == 1 else _power(x * x, exponent // 2) * (x if exponent % 2 else 1)


def _lerp(x: Expr, end: Expr, weight: Expr | float) -> Expr:
    """It starts from the nearer end, as torch does, so that weights of 0 and 1 give the ends exactly."""
    span = end - x
    from_start = span * weight + x
    from_end = span * (weight - 1) + end
    if isinstance(weight, Expr):
        return where(weight < 0.5, from_start, from_end)
    return from_start if weight < 0.5 else from_end


def _expm1(x: Expr) -> Expr:
    """Near zero it is 2 tanh(x/2) / (1 - tanh(x/2)), which does not cancel."""
    half = apply(Primitive.tanh, x * 0.5)
    return where(x < 0.5, 2 * half / (1 - half), exp(x) - 1)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return apply(Primitive.gelu, x)
    # (1 + tanh u) / 2 is the logistic function of 2u = √(8/π) (x + 0.044715 x³).
    slope = math.sqrt(8 / math.pi)
    return x * sigmoid(x * (x * x * (0.044715 * slope) + slope))


def _gelu_backward(gradient: Expr, x: Expr, approximate: str = "none") -> Expr:
    slope = x * exp(x * x * -0.5) * (2 * math.pi) ** -0.5 + apply(Primitive.normal_cdf, x)
    return _unless(None if approximate == "none" else approximate, gradient * slope)


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    scaled = x * beta
    return where(scaled > threshold, x, log1p(exp(scaled)) * (1 / beta))


def _softplus_backward(gradient: Expr, x: Expr, beta: float, threshold: float) -> Expr:
    scaled = x * beta
    return where(scaled > threshold, gradient, gradient * sigmoid(scaled))


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return where(x > 0, x * scale, _expm1(x * input_scale) * (alpha * scale))


def _elu_backward(gradient: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr) -> Expr:
    below = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return gradient * where(x > 0, scale, below * input_scale)


def _mean(x: Expr, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return x.sum(dim) / x.count(dim)


def _variance(x: Expr, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Expr:
    centred = x - _mean(x, dim)
    return (centred * centred).sum(dim) / max(0, x.count(dim) - (1 if correction is None else correction))


def _norm(x: Expr, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return _unless(None if ord == 2 else ord, sqrt((x * x).sum(dim)))


def _softmax(x: Expr, dim: int, half_to_float: bool) -> Expr:
    weights = exp(x - x.max([dim]))
    return weights * (1 / weights.sum([dim]))


def _safe_softmax(x: Expr, dim: int, dtype: Any = None) -> Expr:
    return where(x.max([dim]) <= -math.inf, 0, _softmax(x, dim, False))


FORMULAS: dict[str, Callable[..., Expr]] = {
    "_to_copy": lambda x, **_: x,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "div": lambda a, b, rounding_mode=None: _unless(rounding_mode, a / b),
    "addcmul": lambda x, a, b, value=1: a * value * b + x,
    "lerp": _lerp,
    "neg": operator.neg,
    "abs": lambda x: maximum(x, -x),
    "sgn": lambda x: (x > 0) - (x < 0),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _power,
    "expm1": _expm1,
    **{name: _primitive(name) for name in ("sqrt", "exp", "log", "log1p", "sin", "cos", "acos", "maximum", "minimum")},
    # Conditions.
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "eq": equal,
    "ne": lambda a, b: 1 - equal(a, b),
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda a, b: where(a, 1 - equal(b, 0), 0),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": minimum,
    # Activations.
    **{name: _primitive(name) for name in ("tanh", "sigmoid", "silu")},
    "relu": lambda x: maximum(x, 0),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "softshrink": lambda x, width=0.5: x - _clamp(x, -width, width),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * apply(Primitive.tanh, log1p(exp(x))),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "leaky_relu_backward": lambda gradient, x, slope, is_result: where(x > 0, gradient, gradient * slope),
    "sigmoid_backward": lambda gradient, y: gradient * y * (1 - y),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "gelu_backward": _gelu_backward,
    "softplus_backward": _softplus_backward,
    "elu_backward": _elu_backward,
    # Reductions.
    "sum": lambda x, dim=None, keepdim=False, dtype=None: x.sum(dim),
    "mean": _mean,
    "amax": lambda x, dim=None, keepdim=False: x.max(dim),
    "var": _variance,
    "std": lambda *args, **options: sqrt(_variance(*args, **options)),
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_safe_softmax": _safe_softmax,
    "_softmax_backward_data": lambda gradient, y, dim, dtype: y * (gradient - (gradient * y).sum([dim])),
}
_GIVE_BOOLEANS = frozenset({"gt", "ge", "lt", "le", "eq", "ne", "logical_not", "logical_and"})


def formula_of(node: fx.Node, dtype: torch.dtype, device: str = "cpu") -> Expr | None:
    """The node in the IR, if the table has its op and it can be computed in `dtype` on that kind of device."""
    name = name_of(node)
    if name not in FORMULAS or not is_aten(node):
        return None
    for value in (node, *node.all_input_nodes):
        allowed = (dtype, torch.bool) if value is not node or name in _GIVE_BOOLEANS else (dtype,)
        if not is_tensor(value) or meta_of(value).dtype not in allowed or meta_of(value).device.type != device:
            return None
    if 0 in shape_of(node) or any(isinstance(value, Size | complex) for value in (*node.args, *node.kwargs.values())):
        return None
    leaves: dict[fx.Node, Any] = {
        source: Expr(None, (), shape_of(source), source=source) for source in node.all_input_nodes
    }
    try:
        args, kwargs = fx.map_arg((node.args, node.kwargs), leaves.__getitem__)
        return FORMULAS[name](*args, **kwargs)
    except NotImplementedError:
        return None
