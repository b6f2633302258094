"""Ops that the graph spells in another way, so that analyses and passes meet one spelling.

A rule takes the emitter, the result's `TensorMeta` and the op's arguments, and returns a node or None.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from . import views
from .emitter import FULL, Emitter
from .internals import aten
from .nodes import dense_meta, is_tensor, meta_of, shape_of
from .sizes import Dim, product
from .tracing.trace import TensorMeta

INDEX_SELECT = aten.index_select.default
INDEX_ADD = aten.index_add.default


def from_the_start(index: Tensor, length: int) -> Tensor:
    """`x[index]` counts a negative index from the end, and `index_select` does not."""
    return torch.where(index < 0, index + length, index)


def rows_where(mask: Tensor) -> Tensor:
    return mask.nonzero().view(-1)


def _filled(value: Any = None) -> Callable[..., fx.Node]:
    """Without a `value`, it is the last argument."""

    def rule(emit: Emitter, meta: TensorMeta, *args: Any, **_: Any) -> fx.Node:
        fill = args[-1] if value is None else value
        return emit.like(fill, meta) if is_tensor(fill) else emit.full(meta, fill)

    return rule


def _converted(emit: Emitter, meta: TensorMeta, x: fx.Node, **_: Any) -> fx.Node | None:
    return emit.like(x, meta) if None not in meta_of(x).strides else None


def _times_ones(emit: Emitter, meta: TensorMeta, a: Any, b: Any) -> fx.Node | None:
    """`ones_like(x) * index` is a way to broadcast."""
    for ones, other in ((a, b), (b, a)):
        if is_tensor(ones) and is_tensor(other) and ones.target is FULL and ones.args[1] == 1:
            return None if meta.dtype.is_complex else emit.like(other, meta)
    return None


def _sum(emit: Emitter, meta: TensorMeta, x: fx.Node, *_: Any, **__: Any) -> fx.Node | None:
    """Over axes of length one, as in the backward pass of a broadcast."""
    lengths = [[size for size in shape if size != 1] for shape in (shape_of(x), meta.shape)]
    return emit.reshape(x, meta.shape) if lengths[0] == lengths[1] and meta_of(x).dtype == meta.dtype else None


def _slice_backward(emit: Emitter, meta: TensorMeta, part: fx.Node, _: Any, axis: int, start: Any, *rest: Any) -> Any:
    axis %= len(meta.shape)
    view = views.sliced(meta.shape, axis, start, shape_of(part)[axis], rest[-1], rest[0])
    return emit.replace_part(emit.full(meta, 0), view, part)


def _select_backward(emit: Emitter, meta: TensorMeta, part: fx.Node, _: Any, axis: int, index: Dim) -> fx.Node:
    return emit.replace_part(emit.full(meta, 0), views.select(meta.shape, axis % len(meta.shape), index), part)


def _padded(emit: Emitter, meta: TensorMeta, x: fx.Node, widths: list[Dim], *value: Any) -> fx.Node | None:
    """Without the outer axes that get nothing."""
    while widths and not any(widths[-2:]):
        widths = widths[:-2]
    return emit.call(aten.constant_pad_nd.default, (x, widths, *value), meta) if widths else x


def _vector(emit: Emitter, index: fx.Node) -> fx.Node:
    flat = emit.reshape(index, (product(shape_of(index)),))
    return emit.like(flat, meta_of(flat)._replace(dtype=torch.int64))


def _gather_rows(emit: Emitter, meta: TensorMeta, x: fx.Node, axis: int, rows: fx.Node) -> fx.Node:
    shape = (*shape_of(x)[:axis], *shape_of(rows), *shape_of(x)[axis + 1 :])
    return emit.reshape(emit.call(INDEX_SELECT, (x, axis, rows), dense_meta(shape, meta)), meta.shape)


def _single_index(emit: Emitter, x: fx.Node, indices: list[Any], picked: TensorMeta) -> tuple[int, fx.Node] | None:
    """The axis and a vector of positions on it, if `x[indices]`, which is `picked`, indexes only one axis."""
    axis = len(indices) - 1
    index = indices[axis]
    if any(indices[:axis]) or index is None or meta_of(index).device != meta_of(x).device:
        return None
    if meta_of(index).dtype in (torch.int64, torch.int32):
        vector = _vector(emit, index)
        return axis, emit.call(from_the_start, (vector, shape_of(x)[axis]), meta_of(vector))
    if len(shape_of(index)) != 1 or len(picked.shape) != len(shape_of(x)):
        return None
    return axis, emit.call(rows_where, (index,), dense_meta(picked.shape[axis : axis + 1], picked, torch.int64))


def _index(emit: Emitter, meta: TensorMeta, x: fx.Node, indices: list[Any]) -> fx.Node | None:
    single = _single_index(emit, x, indices, meta)
    return single and _gather_rows(emit, meta, x, *single)


def _masked(emit: Emitter, meta: TensorMeta, x: fx.Node, mask: Any, value: fx.Node) -> fx.Node | None:
    """`x[mask] = number`."""
    if meta_of(mask).dtype != torch.bool or shape_of(value) or meta_of(mask).device != meta.device:
        return None
    mask = emit.reshape(mask, shape_of(mask) + (1,) * (len(meta.shape) - len(shape_of(mask))))
    return emit.call(aten.where.self, (mask, value, x), meta)


def _index_put(emit: Emitter, meta: TensorMeta, x: fx.Node, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if len(indices) == 1 and not accumulate:
        return _masked(emit, meta, x, indices[0], values)
    if (
        not accumulate
        or len(indices) != 1
        or len(shape_of(indices[0])) != 1
        or len(shape_of(values)) != len(meta.shape)
    ):
        return None
    single = _single_index(emit, x, indices, meta_of(values))
    if not single or shape_of(values) != shape_of(single[1]) + meta.shape[1:]:
        return None
    return emit.call(INDEX_ADD, (x, *single, values), meta)


def _index_add(emit: Emitter, meta: TensorMeta, x: fx.Node, axis: int, index: Any, values: Any, **scale: Any) -> Any:
    if len(shape_of(index)) != 1 or not meta.shape:
        return None
    return emit.call(INDEX_ADD, (x, axis % len(meta.shape), _vector(emit, index), values), meta, scale)


def _norm(emit: Emitter, meta: TensorMeta, x: fx.Node, order: Any = 2, *axes: Any, **options: Any) -> fx.Node | None:
    """The older spelling, which TorchScript keeps."""
    if options or meta_of(x).dtype != meta.dtype or (axes and not axes[0]):
        return None
    return emit.call(aten.linalg_vector_norm.default, (x, 2 if order is None else order, *axes), meta)


def _repeated_vector(emit: Emitter, index: Any, axis: int, table: fx.Node) -> fx.Node | None:
    """The vector of rows, if `index` repeats one across the table's other axes, as torch_scatter does."""
    shape = shape_of(index)
    if not shape or axis % len(shape) or shape_of(table)[1:] != shape[1:]:
        return None
    axis = 0
    while any(size != 1 for own, size in enumerate(shape_of(index)) if own != axis):
        if index.target is views.PERMUTE:
            axis = index.args[1][axis]
        elif index.target is views.EXPAND:
            axis -= len(shape_of(index)) - len(shape_of(index.args[0]))
        else:
            return None
        index = index.args[0]
        if axis < 0 or shape_of(index)[axis] != shape[0]:
            return None
    return emit.reshape(index, shape[:1])


def _scatter(
    emit: Emitter, meta: TensorMeta, x: fx.Node, axis: int, index: Any, values: Any, reduce: str = "sum", **options: Any
) -> fx.Node | None:
    adds = reduce == "sum" and options.get("include_self", True) and shape_of(index) == shape_of(values)
    rows = _repeated_vector(emit, index, axis, x) if adds else None
    return rows and emit.call(INDEX_ADD, (x, 0, rows, values), meta)


def _gather(emit: Emitter, meta: TensorMeta, x: fx.Node, axis: int, index: Any, **_: Any) -> fx.Node | None:
    rows = _repeated_vector(emit, index, axis, x)
    return rows and _gather_rows(emit, meta, x, 0, rows)


def _index_select(emit: Emitter, meta: TensorMeta, x: fx.Node, axis: int, index: fx.Node) -> fx.Node | None:
    return _gather_rows(emit, meta, x, axis % len(meta.shape), _vector(emit, index)) if meta.shape else None


NORMAL_FORMS: dict[str, Callable[..., fx.Node | None]] = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _filled(0)),
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"], _filled(0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _filled(1)),
    **dict.fromkeys(["full", "full_like", "new_full", "fill", "scalar_tensor"], _filled()),
    "clone": lambda emit, meta, x, **_: x,
    "copy": lambda emit, meta, x, source, *_: emit.like(source, meta),
    "_to_copy": _converted,
    "mul": _times_ones,
    "sum": _sum,
    "constant_pad_nd": _padded,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "embedding": lambda emit, meta, table, index, *_: _gather_rows(emit, meta, table, 0, _vector(emit, index)),
    "index_select": _index_select,
    "index": _index,
    "gather": _gather,
    "index_add": _index_add,
    "norm": _norm,
    "index_put": _index_put,
    "scatter_add": _scatter,
    "scatter_reduce": _scatter,
}
