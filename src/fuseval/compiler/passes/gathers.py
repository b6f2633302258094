"""Multiplies rows by weights before they are gathered, and after they are scattered, where there are far fewer.

A message `cat([h[i], h[j], e]) @ W` becomes `(h @ W1)[i] + (h @ W2)[j] + e @ W3`, and its backward pass likewise.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import fx

from ..emitter import FULL
from ..internals import aten
from ..nodes import Role, absorbs, added, instead, meta_of, remove_dead_nodes, shape_of, stage
from ..normal_forms import INDEX_ADD, INDEX_SELECT, rows_where
from ..sizes import is_static, row_axis
from ..views import SLICE
from .layer_nodes import full_precision, part_of
from .rules import rewrite

_MM = aten.mm.default
_ADD = aten.add.Tensor
_CAT = aten.cat.default
_FEWEST_COLUMNS = 32  # with fewer, moving the other side of the product takes as long as the product
_MOST_FIXED_ROWS = 1024  # of a table such as an embedding


def multiply_fewer_rows(graph: fx.Graph) -> None:
    rewrite(graph, {_MM: _gathered_later, aten.addmm.default: _with_bias})
    for node in list(graph.nodes):
        if _is_cut_for_a_scatter(node) and (terms := _terms(node)):
            _multiply_each_slice(node, terms)
    remove_dead_nodes(graph)
    rewrite(graph, {INDEX_ADD: _scattered_first})


def _product(x: fx.Node, weights: fx.Node) -> fx.Node:
    return added(x, _MM, x, weights, shape=(shape_of(x)[0], shape_of(weights)[1]))


def _joined(parts: Sequence[fx.Node], axis: int) -> fx.Node:
    shape = list(shape_of(parts[0]))
    shape[axis] = sum(shape_of(part)[axis] for part in parts)
    return parts[0] if len(parts) == 1 else added(parts[0], _CAT, list(parts), axis, shape=shape)


def _is_by_weights(x: fx.Node, weights: fx.Node) -> bool:
    fixed = stage(weights) == Role.WEIGHTS and is_static(shape_of(weights))
    return fixed and row_axis(shape_of(x)) == 0 and full_precision(x, weights)


def _spreads(table: fx.Node, index: Any) -> bool:
    """Whether the index is likely to have more entries than the table has rows, and those rows are wide."""
    shape = shape_of(table)
    wide = len(shape) == 2 and isinstance(shape[1], int) and shape[1] >= _FEWEST_COLUMNS
    short = wide and (not isinstance(shape[0], int) or shape[0] <= _MOST_FIXED_ROWS)
    return short and shape[:1] != shape_of(index) and index.target is not rows_where


def _is_gathered(x: Any) -> bool:
    return x.target is INDEX_SELECT and x.args[1] == 0 and _spreads(x.args[0], x.args[2])


def _gathered_later(node: fx.Node, x: Any, weights: fx.Node) -> fx.Node | None:
    pieces: Any = x.args[0] if x.target is _CAT and x.args[1:] in ((1,), (-1,)) else [x]
    if not (_is_by_weights(x, weights) and full_precision(*pieces) and any(map(_is_gathered, pieces))):
        return None
    if any(len(shape_of(piece)) != 2 for piece in pieces):  # `cat` skips an empty vector
        return None
    factors: list[Any] = []  # each gather by itself, and the pieces between them joined
    for gathered, run in itertools.groupby(pieces, _is_gathered):
        alike = list(run)
        factors += alike if gathered else [_joined(alike, 1)]
    cuts = itertools.accumulate((shape_of(factor)[1] for factor in factors), initial=0)
    terms = []
    for factor, (start, stop) in zip(factors, itertools.pairwise(cuts), strict=True):
        own = part_of(weights, 0, start, stop)
        if _is_gathered(factor):
            table, *where = factor.args
            terms.append(added(node, INDEX_SELECT, _product(table, own), *where, shape=shape_of(node)))
        else:
            terms.append(_product(factor, own))
    return functools.reduce(lambda total, term: added(node, _ADD, total, term, shape=shape_of(node)), terms)


def _with_bias(node: fx.Node, bias: fx.Node, x: fx.Node, weights: fx.Node, **scales: Any) -> fx.Node | None:
    product = None if scales else _gathered_later(node, x, weights)
    return product and instead(node, _ADD, product, bias)


def _terms(node: Any) -> list[Any] | None:
    """The products with weights that the node is the sum of, if nothing else uses them."""
    if node.target is _MM:
        return [node.args] if _is_by_weights(*node.args) else None
    if node.target is not _ADD or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    parts = [_terms(x) if len(x.users) == 1 and shape_of(x) == shape_of(node) else None for x in node.args]
    return parts[0] + parts[1] if parts[0] and parts[1] else None


def _as_one(terms: Sequence[Any]) -> tuple[fx.Node, fx.Node]:
    """The two factors of one product that is their sum."""
    rows, weights = zip(*terms, strict=True)
    return _joined(rows, 1), _joined(weights, 0)


def _is_cut_for_a_scatter(node: fx.Node) -> bool:
    """Whether it is only used in runs of its columns, as the gradient of a concatenation is."""
    slices: list[Any] = list(node.users)
    if len(shape_of(node)) != 2 or not all(user.target is SLICE and user.args[1] == 1 for user in slices):
        return False
    if not all(is_static(shape_of(user)[1:]) and user.args[4:] in ((), (1,)) for user in slices):
        return False
    scattered = any(reader.target is INDEX_ADD for user in slices for reader in user.users)
    return scattered and sum(shape_of(user)[1] for user in slices) <= shape_of(node)[1]


def _multiply_each_slice(node: fx.Node, terms: Sequence[Any]) -> None:
    with node.graph.inserting_before(node):
        x, weights = _as_one(terms)
    user: Any
    for user in list(node.users):
        with node.graph.inserting_before(user):
            start = user.args[2]
            user.replace_all_uses_with(_product(x, part_of(weights, 1, start, start + shape_of(user)[1])))


def _scattered_first(node: fx.Node, base: Any, axis: int, index: fx.Node, values: Any, **scale: Any) -> fx.Node | None:
    if scale or axis or not (absorbs(values, _MM, _ADD) and _spreads(base, index) and (terms := _terms(values))):
        return None
    x, weights = _as_one(terms)
    shape = shape_of(base)[0], shape_of(x)[1]
    zeros = added(node, FULL, list(shape), 0, shape=shape)
    zeros.kwargs = {"dtype": meta_of(node).dtype, "device": meta_of(node).device}
    zeros.meta["role"] = Role.STATE.value
    product = _product(added(node, INDEX_ADD, zeros, 0, index, x, shape=shape), weights)
    return product if base.target is FULL and base.args[1] == 0 else instead(node, _ADD, base, product)
