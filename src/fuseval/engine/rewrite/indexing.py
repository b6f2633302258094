"""Turns the ways to gather or scatter whole rows into `index_select` and `index_add`, which are faster and fuse."""

from typing import Any

import torch
from torch import Tensor, fx

from ..tape import Role
from ..watch import aten
from .nodes import Rules, added, instead, shape_of, stage


def _row_index(indices: list[Any]) -> fx.Node | None:
    """The index, if `indices` picks whole rows with a vector."""
    slot = indices[0].meta["slot"] if len(indices) == 1 else None
    return indices[0] if slot and len(slot.shape) == 1 and slot.dtype == torch.int64 else None


def _gather(node: fx.Node, x: fx.Node, indices: list[Any]) -> fx.Node | None:
    axis, index = len(indices) - 1, _row_index(indices[-1:])
    if not index or any(indices[:-1]):
        return None
    if stage(index) != Role.STATE:  # where it is hoisted, it costs nothing to allow negative indices
        index = added(index, _from_the_start, index, shape_of(x)[axis], shape=shape_of(index))
    elif axis:
        return None
    return instead(node, aten.index_select.default, x, axis, index)


def _from_the_start(index: Tensor, length: int) -> Tensor:
    return index.where(index >= 0, index + length)


def _scatter(
    node: fx.Node, x: fx.Node, indices: list[Any], values: fx.Node, accumulate: bool = False
) -> fx.Node | None:
    index = _row_index(indices)
    if not (accumulate and index and shape_of(values) == shape_of(index) + shape_of(x)[1:]):
        return None
    return instead(node, aten.index_add.default, x, 0, index, values)


def _broadcast_rows(index: Any, axis: int, table: fx.Node) -> fx.Node | None:
    """The vector of rows, if `index` repeats one across the table's other axes, as torch_scatter does."""
    shape = shape_of(index)
    if not shape or axis % len(shape) or shape_of(table)[1:] != shape[1:]:
        return None
    views = aten.expand.default, aten.unsqueeze.default, aten.reshape.default
    while shape_of(index) != shape[:1] and index.target in views and shape_of(index)[:1] == shape[:1]:
        index = index.args[0]
    return index if shape_of(index) == shape[:1] else None


def _scatter_rows(
    node: fx.Node, x: fx.Node, axis: int, index: Any, values: fx.Node, reduce: str = "sum", include_self: bool = True
) -> fx.Node | None:
    adds = reduce == "sum" and include_self and shape_of(index) == shape_of(values)
    rows = adds and _broadcast_rows(index, axis, x)
    return instead(node, aten.index_add.default, x, 0, rows, values) if rows else None


def _gather_rows(node: fx.Node, x: fx.Node, axis: int, index: Any, **_: Any) -> fx.Node | None:
    rows = _broadcast_rows(index, axis, x)
    return rows and instead(node, aten.index_select.default, x, 0, rows)


RULES: Rules = {
    aten.index.Tensor: _gather,
    aten.index_put.default: _scatter,
    aten.scatter_add.default: _scatter_rows,
    aten.scatter_reduce.two: _scatter_rows,
    aten.gather.default: _gather_rows,
}
