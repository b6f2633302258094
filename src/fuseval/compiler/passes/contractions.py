"""Turns `(x * weights).sum(axes)` into a matrix product, which skips the weights' zeros and makes no large tensor."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from ..internals import aten
from ..nodes import Role, absorbs, added, instead, is_tensor, shape_of, stage
from ..sizes import Shape, product
from ..views import EXPAND, PERMUTE, RESHAPE
from .attention import reshaped
from .layer_nodes import full_precision
from .rules import rewrite

_FEWEST_COLUMNS = 3  # with fewer, each value of `x` meets too few weights


def use_contractions(graph: fx.Graph) -> None:
    rewrite(graph, {aten.sum.dim_IntList: _contraction})


def _contraction(node: fx.Node, terms: Any, axes: Any = None, keep: bool = False, **options: Any) -> fx.Node | None:
    if options or not axes or not absorbs(terms, aten.mul.Tensor) or not all(map(is_tensor, terms.args)):
        return None
    weights, x = sorted(map(_unexpanded, terms.args), key=stage)
    if stage(weights) != Role.WEIGHTS or stage(x) != Role.STATE or not full_precision(node, x, weights):
        return None
    whole = shape_of(terms)
    summed = sorted(axis % len(whole) for axis in axes)
    of_x, of_weights = (_padded(shape_of(factor), len(whole)) for factor in (x, weights))
    kept = [axis for axis in range(len(whole)) if axis not in summed]
    rows = [axis for axis in kept if of_weights[axis] == 1 and of_x[axis] == whole[axis]]
    columns = [axis for axis in kept if of_x[axis] == 1 != of_weights[axis]]
    batch = [axis for axis in kept if of_x[axis] == of_weights[axis] != 1]
    inner = [axis for axis in summed if of_x[axis] == of_weights[axis] == whole[axis]]
    count, height, width = (product([whole[axis] for axis in group]) for group in (batch, rows, columns))
    if len(batch + rows + columns + inner) != len(whole) or not isinstance(width, int) or width < _FEWEST_COLUMNS:
        return None

    left = _matrices(x, of_x, [batch, rows, inner + columns])
    right = _matrices(weights, of_weights, [batch, inner, columns + rows])
    result = added(node, aten.bmm.default, left, right, shape=(count, height, width))
    order = batch + rows + columns
    result = reshaped(result, tuple(whole[axis] for axis in order))
    return instead(node, RESHAPE, _permuted(result, list(map(order.index, kept))), list(shape_of(node)))


def _unexpanded(factor: Any) -> fx.Node:
    return factor.args[0] if factor.target is EXPAND else factor


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _matrices(factor: fx.Node, shape: Shape, groups: Sequence[Sequence[int]]) -> fx.Node:
    """With one axis for each group of its own."""
    moved = _permuted(reshaped(factor, shape), [axis for group in groups for axis in group])
    return reshaped(moved, tuple(product([shape[axis] for axis in group]) for group in groups))


def _permuted(x: fx.Node, order: list[int]) -> fx.Node:
    return added(x, PERMUTE, x, order, shape=[shape_of(x)[axis] for axis in order])
