"""Adds nodes to a graph in normal form: one spelling for each thing, and each value computed once."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from . import guards, views
from .internals import TO_COPY, aten
from .nodes import Role, dense_meta, meta_of, role_of, shape_of
from .sizes import Shape, Size, symbols_of
from .tracing.trace import Location, TensorMeta
from .views import EXPAND, PERMUTE, RESHAPE, SCATTERS, SLICE, View

FULL = aten.full.default


class Emitter:
    def __init__(self, dynamic: Collection[int]) -> None:
        self.graph = fx.Graph()
        self.dynamic = dynamic  # the symbols that only the running call can tell
        self.unbound = set(dynamic)  # those of them that it has not told so far
        self.location: Location | None = None
        self._known: dict[Any, fx.Node] = {}

    def placeholder(self, name: str, role: Role, meta: TensorMeta | None) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["role"] = int(role)
        if meta is not None:
            node.meta["tensor"] = meta
        return node

    def call(self, target: Any, args: Sequence[Any], meta: TensorMeta | None, kwargs: Any = None) -> fx.Node:
        sizes: list[Size] = []
        key = target, _key(args, sizes), _key(list(kwargs.items()), sizes) if kwargs else None
        if key not in self._known:
            self._known[key] = self._node(target, args, meta, kwargs, sizes)
        return self._known[key]

    def effect(self, target: Any, args: Sequence[Any], meta: TensorMeta | None = None, kwargs: Any = None) -> fx.Node:
        """A node that runs in every call, in its place, even if nothing uses it."""
        node = self._node(target, args, meta, kwargs, [])
        node.meta["role"] |= Role.STATE.value
        node.meta["effect"] = True
        return node

    def _node(self, target: Any, args: Any, meta: TensorMeta | None, kwargs: Any, sizes: list[Size]) -> fx.Node:
        name = target.__name__.partition(".")[0].strip("_")
        node = self.graph.create_node("call_function", target, tuple(args), kwargs, name)
        role = role_of(node.all_input_nodes)
        if sizes:
            late = any(symbol in self.dynamic for size in sizes for symbol in size.symbols)
            role = (role | Role.STATE.value) if late else (role or Role.CONTEXT.value)
        node.meta["role"] = role
        node.meta["location"] = self.location
        if meta is not None:
            node.meta["tensor"] = meta
        return node

    def item(self, results: fx.Node, position: int, meta: TensorMeta | None) -> fx.Node:
        return self.call(operator.getitem, (results, position), meta)

    def full(self, meta: TensorMeta, value: Any) -> fx.Node:
        return self.call(FULL, (list(meta.shape), value), meta, {"dtype": meta.dtype, "device": meta.device})

    def view(self, x: Any, view: View, recorded: TensorMeta | None = None) -> fx.Node:
        if view.op is PERMUTE:
            order = view.args[0]
            if x.target is PERMUTE:
                return self.view(x.args[0], views.permute(shape_of(x.args[0]), [x.args[1][a] for a in order]), recorded)
            moved = [axis for axis in order if shape_of(x)[axis] != 1]
            view = views.reshape(view.shape) if moved == sorted(moved) else view
        if view.op is SLICE:
            self._check_fit(x, view)
        if view.op is RESHAPE and x.target is RESHAPE:
            x = x.args[0]
        if view.op in (RESHAPE, EXPAND, SLICE) and view.shape == shape_of(x):
            return x
        meta = recorded or dense_meta(view.shape, meta_of(x), view.dtype)
        if x.target is FULL and view.dtype is None:
            return self.full(meta, x.args[1])
        return self.call(view.op, (x, *view.args), meta)

    def _check_fit(self, whole: fx.Node, view: View) -> None:
        """A slice that passes the end comes out shorter, and kernels trust its length. Unrelated sizes may do that."""
        axis, *span = view.args
        numbers = shape_of(whole)[axis], view.shape[axis], *span
        related = {(), symbols_of(numbers[0])}
        if self.unbound.isdisjoint(symbols_of(view.shape[axis])) and not related.issuperset(map(symbols_of, numbers)):
            self.effect(guards.check_slice, numbers)

    def bind(self, symbol: int, value: fx.Node) -> None:
        self.effect(guards.bind, (guards.SIZES, symbol, value))
        self.unbound.discard(symbol)

    def reshape(self, x: fx.Node, shape: Shape) -> fx.Node:
        return self.view(x, views.reshape(shape))

    def like(self, x: fx.Node, meta: TensorMeta) -> fx.Node:
        """`x` as `copy_` would put it into such a tensor."""
        own = meta_of(x)
        if (own.dtype, own.device) != (meta.dtype, meta.device):
            x = self._converted(x, meta)
        return self.view(x, View(EXPAND, (list(meta.shape),), meta.shape))

    def _converted(self, x: Any, to: TensorMeta) -> fx.Node:
        """Values that are broadcast are converted before that."""
        if x.target is EXPAND or (x.target is PERMUTE and x.args[0].target is EXPAND):
            return self.view(self._converted(x.args[0], to), View(x.target, x.args[1:], shape_of(x)))
        converted = meta_of(x)._replace(dtype=to.dtype, device=to.device)
        return self.call(TO_COPY, (x,), converted, {"dtype": to.dtype, "device": to.device})

    def replace_part(self, whole: fx.Node, view: View, part: fx.Node) -> fx.Node:
        """`whole` with `part` in the place of its `view`."""
        if view.op is SLICE:
            self._check_fit(whole, view)
        if view.shape == shape_of(whole):
            return part
        if part.target is view.op and part.args == (
            whole,
            *view.args,
        ):  # `x[i] += y` ends by assigning `x[i]` to itself
            return whole
        return self.call(SCATTERS[view.op], (whole, part, *view.args), meta_of(whole))

    def scalar(self, number: fx.Node, dtype: torch.dtype) -> fx.Node:
        """A float that changes between passes, as a tensor."""
        meta = TensorMeta((), dtype, torch.device("cpu"), ())
        return self.call(aten.scalar_tensor.default, (number,), meta, {"dtype": dtype, "device": meta.device})


def _key(items: Sequence[Any], sizes: list[Size]) -> tuple[Any, ...]:
    """Equal for equal arguments. It also collects the sizes among them."""
    key = []
    for item in items:
        if isinstance(item, list | tuple):
            item = _key(item, sizes)
        elif type(item) is Size:
            sizes.append(item)
        elif type(item) is not int and not isinstance(item, fx.Node):
            item = repr(item)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
        key.append(item)
    return tuple(key)
