"""The ops that a generated kernel computes, each as a formula: those of the common table, norms, and moves of data."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ..formulas import FORMULAS, formula_of
from ..internals import aten
from ..ir import Expr, Operand
from ..nodes import arguments_of, is_tensor, meta_of, shape_of
from ..normal_forms import INDEX_ADD, INDEX_SELECT
from ..sizes import Shape
from ..views import RESHAPE

# Each term of a sum, and each piece of a concatenation, is written out in the kernel.
_MOST_TERMS = 4
_MOST_PIECES = 4


@dataclass(frozen=True, eq=False)
class Viewed(Expr):
    """Its one operand, reshaped."""


@dataclass(frozen=True, eq=False)
class Gathered(Expr):
    """`index_select` along `axes[0]`. The operands are the table and the index."""


@dataclass(frozen=True, eq=False)
class Scattered(Expr):
    """`index_add` along `axes[0]`. The operands are the values, whose shape it has, the index and the start."""


@dataclass(frozen=True, eq=False)
class Concatenated(Expr):
    """Its operands, one after another along `axes[0]`."""


@dataclass(frozen=True, eq=False)
class Summed(Expr):
    """The sum of its one operand over the short axis `axes[0]`, which is not the last: x, y and z, as a rule."""


def _leaf(node: Any) -> Any:
    return None if node is None else Expr(None, (), shape_of(node), source=node)


def _viewed(x: Expr, shape: Shape) -> Expr:
    return Viewed(None, (x,), shape)


def _standardized(x: Expr, axes: list[int], epsilon: float) -> Expr:
    return (x - FORMULAS["mean"](x, axes)) * FORMULAS["rsqrt"](FORMULAS["var"](x, axes, correction=0) + epsilon)


def _affine(x: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, epsilon: float) -> Expr:
    return _affine(_standardized(_leaf(x), list(range(-len(shape), 0)), epsilon), _leaf(weight), _leaf(bias))


def _group_norm(x: Any, weight: Any, bias: Any, rows: Any, channels: Any, points: Any, groups: Any, eps: float) -> Expr:
    grouped = _standardized(_viewed(_leaf(x), (rows, groups, channels // groups * points)), [2], eps)
    columns = [value and replace(_leaf(value), shape=(channels, 1)) for value in (weight, bias)]
    return _affine(_viewed(grouped, (rows, channels, points)), *columns)


NORMS: dict[Any, Any] = {aten.native_layer_norm.default: _layer_norm, aten.native_group_norm.default: _group_norm}


def _are_float32(node: fx.Node, *values: Any) -> bool:
    """And on the node's device, and not empty."""
    kind = torch.float32, meta_of(node).device
    return all(is_tensor(v) and (meta_of(v).dtype, meta_of(v).device) == kind and 0 not in shape_of(v) for v in values)


def _gathered(node: Any) -> Expr | None:
    table, axis, index = node.args
    if not _are_float32(node, table):
        return None
    return Gathered(None, (_leaf(table), _leaf(index)), shape_of(node), (axis,))


def _scattered(node: Any) -> Expr | None:
    # Atomic additions come in any order, as those of torch's own kernel do.
    if node.kwargs or torch.are_deterministic_algorithms_enabled():
        return None
    start, axis, index, values = node.args
    if not _are_float32(node, start, values) or len(shape_of(index)) != 1 or not shape_of(node):
        return None
    return Scattered(None, (_leaf(values), _leaf(index), _leaf(start)), shape_of(values), (axis % len(shape_of(node)),))


def _concatenated(node: Any) -> Expr | None:
    pieces = node.args[0]
    axis = (arguments_of(node).get("dim") or 0) % len(shape_of(node))
    if len(pieces) > _MOST_PIECES or not _are_float32(node, *pieces):
        return None
    if not all(isinstance(shape_of(piece)[axis], int) for piece in pieces):
        return None
    return Concatenated(None, tuple(map(_leaf, pieces)), shape_of(node), (axis,))


def _summed(node: Any) -> Expr | None:
    x = node.args[0]
    shape = shape_of(x)
    axes = arguments_of(node).get("dim") or []
    if len(axes) != 1 or not shape or not _are_float32(node, node, x):
        return None
    axis = axes[0] % len(shape)
    length = shape[axis]
    if not isinstance(length, int) or length > _MOST_TERMS or all(size == 1 for size in shape[axis + 1 :]):
        return None
    return Summed(None, (_leaf(x),), (*shape[:axis], 1, *shape[axis + 1 :]), (axis,))


def _normalized(node: Any) -> Expr | None:
    """Of the first item of a norm, if the others are not used."""
    norm, position = node.args
    if norm.target not in NORMS or len(norm.users) > 1 or position or not _are_float32(node, *norm.all_input_nodes):
        return None
    return NORMS[norm.target](*norm.args)


_OWN = {
    RESHAPE: lambda node: _viewed(_leaf(node.args[0]), shape_of(node)),
    INDEX_SELECT: _gathered,
    INDEX_ADD: _scattered,
    aten.cat.default: _concatenated,
    aten.sum.dim_IntList: _summed,
    operator.getitem: _normalized,
}


def formula_for(node: fx.Node) -> Expr | None:
    if not is_tensor(node) or 0 in shape_of(node):
        return None
    own = _OWN[node.target](node) if node.target in _OWN else None
    return own or formula_of(node, torch.float32, meta_of(node).device.type)


def parts_of(formula: Operand) -> Iterator[Expr]:
    """Itself and all below it, each once."""
    seen: set[Expr] = set()
    pending = [formula]
    while pending:
        part = pending.pop()
        if isinstance(part, Expr) and part not in seen:
            seen.add(part)
            pending += part.operands
            yield part
