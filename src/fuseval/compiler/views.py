"""Views in a few normal forms, and how to write through them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .errors import Unsupported
from .internals import aten
from .sizes import Dim, Inexact, Shape, Size, contiguous, magnitude, product, quotient, symbols_of
from .tracing.schemas import by_name, schema_of
from .tracing.trace import TensorMeta

RESHAPE = aten.reshape.default
PERMUTE = aten.permute.default
EXPAND = aten.expand.default
SLICE = aten.slice.Tensor
SELECT = aten.select.int

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}


class View(NamedTuple):
    """`op(x, *args)`, which has this shape."""

    op: Any
    args: tuple[Any, ...]
    shape: Shape
    dtype: Any = None  # if it is not that of `x`


def reshape(shape: Sequence[Dim]) -> View:
    return View(RESHAPE, (list(shape),), tuple(shape))


def permute(shape: Shape, order: Sequence[int]) -> View:
    return View(PERMUTE, (list(order),), tuple(shape[axis] for axis in order))


def sliced(shape: Shape, axis: int, start: Any, length: Dim, step: int = 1, end: Any = None) -> View:
    """The end is left out where the slice reaches it, so that both spellings are one.

    The given `end` only counts where the start and the length follow different sizes, as for a second list of edges.
    """
    start = start or 0
    if isinstance(start, int) and isinstance(whole := shape[axis], int):
        start = min(whole, max(0, start + whole if start < 0 else start))
    with contextlib.suppress(Inexact):
        end = start + length * step
        if magnitude(start) < 0 <= magnitude(end):
            end = None
    return View(SLICE, (axis, start, end, step), (*shape[:axis], length, *shape[axis + 1 :]))


def select(shape: Shape, axis: int, index: Dim) -> View:
    return View(SELECT, (axis, index), shape[:axis] + shape[axis + 1 :])


def normal_views(op: Any, args: Sequence[Any], source: TensorMeta, results: Sequence[TensorMeta]) -> Iterator[View]:
    """The view behind each result of `op`."""
    name = schema_of(op).name
    given = by_name(op, args, {})
    shape = source.shape
    axis = given["dim"] % max(len(shape), 1) if isinstance(given.get("dim"), int) else 0
    start: Dim = 0
    for position, result in enumerate(results):
        if name in _RESHAPES and result.dtype == source.dtype:
            yield reshape(result.shape)
        elif name in ("t", "transpose", "permute"):
            yield permute(shape, _order(len(shape), given))
        elif name == "expand":
            yield View(EXPAND, (list(result.shape),), result.shape)
        elif name == "slice" and symbols_of(result.shape[axis]) not in ((), symbols_of(shape[axis])):
            # Its length may be known only once it has been taken.
            yield View(SLICE, (axis, given["start"] or 0, given["end"], given["step"]), result.shape)
        elif name == "slice":
            yield sliced(shape, axis, given["start"], result.shape[axis], given["step"], given["end"])
        elif name in _SPLITS:
            start += results[position - 1].shape[axis] if position else 0
            yield sliced(shape, axis, start, result.shape[axis])
        elif name in ("select", "unbind"):
            yield select(shape, axis, given.get("index", position))
        elif len(results) == 1:
            yield View(
                aten.conj_physical.default if name == "_conj" else op, tuple(args[1:]), result.shape, result.dtype
            )
        else:
            raise Unsupported(f"the model takes views that can't be followed ({op})")


def _order(axes: int, given: dict[str, Any]) -> list[int]:
    if "dims" in given:
        return [axis % axes for axis in given["dims"]]
    order = list(range(axes))
    if axes > 1:
        first = given.get("dim0", 0) % axes
        second = given.get("dim1", 1) % axes
        order[first] = second
        order[second] = first
    return order


def memory_order(meta: TensorMeta) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    axes = range(len(meta.shape))
    return list(axes) if None in meta.strides else sorted(axes, key=lambda axis: -magnitude(meta.strides[axis]))


def dense_strides(shape: Shape, order: Sequence[int]) -> list[Dim]:
    """Those of a tensor with no gaps, whose axes lie in this order in memory."""
    strides = dict(zip(order, contiguous([shape[axis] for axis in order]), strict=True))
    return [strides[axis] for axis in range(len(shape))]


def strided_views(base: TensorMeta, result: TensorMeta) -> list[View]:
    """`as_strided` as ordinary views of the tensor that owns the memory. Autograd uses it after a write to a slice."""
    if _is_diagonal(base, result):
        return [View(aten.diagonal.default, (), result.shape)]
    try:
        if None in (*base.strides, *result.strides, result.offset) or base.offset:
            raise Inexact
        views = [permute(base.shape, memory_order(base))]
        dense = zip(views[0].shape, contiguous(views[0].shape), memory_order(base), strict=True)
        if any(size != 1 and stride != base.strides[axis] for size, stride, axis in dense):
            raise Inexact
        # The memory is cut into an axis for each stride, and a last one for the gaps.
        order = [axis for axis in memory_order(result) if result.shape[axis] != 1]
        strides = [product(base.shape), *(result.strides[axis] for axis in order), 1]
        views.append(reshape(list(map(quotient, strides, strides[1:]))))
        offset = result.offset
        for axis, length in enumerate([*(result.shape[axis] for axis in order), 1]):
            start, offset = _divided(offset, strides[axis + 1])
            if magnitude(start + length) > magnitude(views[-1].shape[axis]):
                raise Inexact
            views.append(sliced(views[-1].shape, axis, start, length))
    except Inexact:
        raise Unsupported("the model takes a view by its strides that is no slice (as_strided)") from None
    ranks = sorted(range(len(order)), key=order.__getitem__)
    return [*views, permute(views[-1].shape, [*ranks, len(order)]), reshape(result.shape)]


def _is_diagonal(base: TensorMeta, result: TensorMeta) -> bool:
    """Of a square matrix, as `fill_diagonal_` takes it."""
    if len(result.shape) != 1 or base.shape != result.shape * 2 or (base.offset, result.offset) != (0, 0):
        return False
    return base.strides == (base.shape[0], 1) and result.strides == (base.shape[0] + 1,)


def _divided(offset: Dim, stride: Dim) -> tuple[Dim, Dim]:
    if isinstance(offset, Size):
        return quotient(offset, stride), 0
    return divmod(offset, stride) if isinstance(stride, int) else (0, offset)


# From a view's arguments and the shape that it was taken of: the view that undoes it.
INVERSES: dict[Any, Callable[[View, TensorMeta], View]] = {
    RESHAPE: lambda view, source: reshape(source.shape),
    PERMUTE: lambda view, source: permute(view.shape, sorted(range(len(view.shape)), key=view.args[0].__getitem__)),
    aten.view_as_real.default: lambda view, source: View(aten.view_as_complex.default, (), source.shape, source.dtype),
    aten.view_as_complex.default: lambda view, source: View(aten.view_as_real.default, (), source.shape, source.dtype),
}
# For a view of a part: the op that gives the whole with that part replaced.
SCATTERS = {
    SLICE: aten.slice_scatter.default,
    SELECT: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
