"""Rewrites a traced graph to use faster kernels. A rule takes a node and its arguments, and returns a
better node or None.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..ops import layers
from .plan import Plan
from .tape import Role
from .watch import aten


def stage(node: fx.Node) -> Role:
    """The stage that computes a node: that of its one role, or else the step."""
    role = node.meta.get("role", Role.STATE)
    return Role(role) if role in (Role.WEIGHTS, Role.CONTEXT, Role.TIME) else Role.STATE


def optimise(graph: fx.Graph, plan: Plan) -> None:
    """Rewrite `graph` in place, and give every node its role."""
    graph.eliminate_dead_code()
    for rules in [_TIDY, *[_KERNELS] * plan.kernels, *[_FUSIONS] * (plan.kernels and not plan.fused)]:
        for node in list(graph.nodes):
            _inherit_role(node)
            rule = rules.get(node.target)
            with graph.inserting_before(node):
                better = rule and rule(node, *node.args, **node.kwargs)
            if better:
                node.replace_all_uses_with(better)
                graph.erase_node(node)
        graph.eliminate_dead_code()
    for node in graph.nodes:
        _inherit_role(node)
        if plan.compiled and stage(node) == Role.STATE and node.target in layers.FAKES:
            node.target = _operator(node.target)
        elif plan.compiled and node.target is layers.pointwise:
            node.target, node.args = _pointwise_in_torch, (*node.args[:2], node.args[3])


def _pointwise_in_torch(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """The kernel's layout follows its input's, which is the compiler's to choose."""
    return torch.nn.functional.linear(x.movedim(1, -1), matrix, bias).movedim(-1, 1)


@functools.cache
def _operator(kernel: Callable[..., Tensor]) -> Any:
    """A kernel as a torch operator, which Inductor can call."""
    custom = torch.library.custom_op(f"fuseval::{kernel.__name__}", kernel, mutates_args=())
    custom.register_fake(layers.FAKES[kernel])
    return getattr(torch.ops.fuseval, kernel.__name__).default


def _inherit_role(node: fx.Node) -> None:
    if node.op == "call_function":
        node.meta["role"] = functools.reduce(
            int.__or__, (int(n.meta["role"]) for n in node.all_input_nodes), int(node.meta.get("role", 0))
        )


def _add(like: fx.Node, target: Callable[..., Any], *args: Any, result: bool = True) -> fx.Node:
    """A new node before `like`. As the `result`, it stands for the same value."""
    node = like.graph.call_function(target, args)
    if result:
        node.meta.update(like.meta)
    _inherit_role(node)
    return node


def _shape(node: Any) -> tuple[int, ...] | None:
    return node.meta["slot"].shape if isinstance(node, fx.Node) and "slot" in node.meta else None


def _float32(*nodes: fx.Node | None) -> bool:
    return all(n is None or (n.meta["slot"].dtype == torch.float32 and 0 not in n.meta["slot"].shape) for n in nodes)


def _absorbs(node: Any, *targets: Any) -> bool:
    """Whether `node` is such a call, and its only user may do its work later."""
    return (
        isinstance(node, fx.Node)
        and node.target in targets
        and len(node.users) == 1
        and not any(n.meta.get("volatile") for n in node.all_input_nodes)
    )


def _same(node: fx.Node, x: fx.Node) -> fx.Node:
    return x


def _copy(node: fx.Node, x: fx.Node, **options: Any) -> fx.Node | None:
    # A copy that is asked for a layout may be there for a kernel's sake.
    return None if options or node.meta["volatile"] or x.meta["volatile"] else x


def _view(node: fx.Node, x: fx.Node, shape: list[int]) -> fx.Node | None:
    # Hoisting and the kernels change strides. Only memory that is written later needs a true view.
    return None if node.meta["volatile"] else _add(node, aten.reshape.default, x, shape)


def _filled(value: float | None, node: fx.Node, like: Any, *args: Any, **options: Any) -> None:
    """Note the constant. One that takes only its shape from another tensor does not wait for that tensor."""
    if not node.meta["volatile"]:
        node.meta["fill"] = fill = args[-1] if value is None else value
        if isinstance(like, fx.Node):
            slot = node.meta["slot"]
            node.target, node.args, node.meta["role"] = (aten.full.default, (list(slot.shape), fill), Role.WEIGHTS)
            node.kwargs = {"dtype": slot.dtype, "device": slot.device}


def _matrix_product(node: fx.Node, x: fx.Node, matrix: fx.Node, bias: fx.Node | None = None) -> fx.Node | None:
    columns = node.meta["slot"].shape[1]
    if stage(matrix) != Role.WEIGHTS or not _float32(x, matrix, bias) or (bias and _shape(bias) != (columns,)):
        return None
    return _add(node, layers.linear, x, _add(node, layers.pack, matrix, result=False), bias, columns, "", None)


def _addmm(node: fx.Node, bias: fx.Node, x: fx.Node, matrix: fx.Node, **scales: float) -> fx.Node | None:
    return None if scales else _matrix_product(node, x, matrix, bias)


def _convolution(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None, *options: Any) -> fx.Node | None:
    stride, padding, dilation, transposed, _, groups = options
    shape, (outputs, inputs, *size) = node.meta["slot"].shape, weight.meta["slot"].shape
    if (
        stage(weight) != Role.WEIGHTS
        or not _float32(x, weight, bias)
        or transposed
        or {*stride, *dilation, groups} != {1}
    ):
        return None
    if set(size) == {1} and not any(padding):
        matrix = _add(node, aten.reshape.default, weight, [outputs, inputs], result=False)
        packed = _add(node, layers.pack, _add(node, aten.t.default, matrix, result=False), result=False)
        return _add(node, layers.pointwise, x, matrix, packed, bias)
    if not layers.takes_filter(size):
        return None
    packed, padding = (_add(node, layers.pack_filters, weight, result=False), (list(padding) * len(size))[: len(size)])
    return _add(node, layers.convolution, x, packed, bias, list(shape), size, padding, None)


def _group_norm(node: fx.Node, source: fx.Node, position: int) -> fx.Node | None:
    if position != 0 or not _absorbs(source, aten.native_group_norm.default):
        return None
    x, weight, bias, _, _, _, groups, epsilon = arguments = list[Any](source.args)
    if not _float32(*arguments[:3]) or len(x.meta["slot"].shape) < 3:
        return None
    offset, shape = None, x.meta["slot"].shape
    if _absorbs(x, aten.add.Tensor) and not x.kwargs and not x.meta["volatile"]:
        for full, other in (x.args, x.args[::-1]):
            if (
                _shape(full) == shape
                and _shape(other) == (*shape[:2], *[1] * (len(shape) - 2))
                and _float32(full, other)
            ):
                x, offset = full, other
    return _add(node, layers.group_norm, x, weight, bias, groups, epsilon, offset, False)


def _linear_behind(node: Any) -> fx.Node | None:
    """The matrix product whose only use is to become `node`, perhaps in another shape."""
    while _absorbs(node, aten.reshape.default):
        node = node.args[0]
    return node if _absorbs(node, layers.linear) and node.args[-1] is None else None


def _reshaped(node: fx.Node, product: fx.Node, *args: Any) -> fx.Node:
    """`product` with these arguments in place of its last ones, in the shape of `node`."""
    better = _add(node, layers.linear, *product.args[: -len(args)], *args)
    better.meta["slot"] = product.meta["slot"]
    return (
        better
        if _shape(node) == _shape(product)
        else _add(node, aten.reshape.default, better, [*node.meta["slot"].shape])
    )


def _activation(name: str, node: fx.Node, x: fx.Node) -> fx.Node | None:
    if name == "silu" and _absorbs(x, layers.group_norm) and not x.args[-1]:
        return _add(node, layers.group_norm, *x.args[:-1], True)
    product = _linear_behind(x)
    return _reshaped(node, product, name, None) if product and not product.args[-2] else None


def _residual(node: fx.Node, a: Any, b: Any, **scale: float) -> fx.Node | None:
    if a is b or scale or _shape(a) != _shape(b) or not _float32(a, b):
        return None
    for layer, other in ((a, b), (b, a)):
        if stage(layer) != stage(node):
            continue
        if _absorbs(layer, layers.convolution) and layer.args[-1] is None:
            return _add(node, layers.convolution, *layer.args[:-1], other)
        if product := _linear_behind(layer):
            return _reshaped(node, product, other)
    return None


def _row_index(indices: list[Any]) -> fx.Node | None:
    """The index, if `indices` picks whole rows with a vector."""
    slot = indices[0].meta["slot"] if len(indices) == 1 else None
    return indices[0] if slot and len(slot.shape) == 1 and slot.dtype == torch.int64 else None


def _gather(node: fx.Node, x: fx.Node, indices: list[Any]) -> fx.Node | None:
    index = _row_index(indices)
    return index and _add(node, aten.index_select.default, x, 0, index)


def _scatter(
    node: fx.Node, x: fx.Node, indices: list[Any], values: fx.Node, accumulate: bool = False
) -> fx.Node | None:
    index = _row_index(indices)
    if not (
        accumulate and index and _shape(values) == (math.prod(index.meta["slot"].shape), *x.meta["slot"].shape[1:])
    ):
        return None
    return _add(node, aten.index_add.default, x, 0, index, values)


def _broadcast_rows(index: Any, axis: int, table: fx.Node) -> fx.Node | None:
    """The vector of rows, if `index` repeats one across the table's other axes, as torch_scatter does."""
    shape = index.meta["slot"].shape
    if axis % len(shape) or table.meta["slot"].shape[1:] != shape[1:]:
        return None
    views = aten.expand.default, aten.unsqueeze.default, aten.reshape.default
    while _shape(index) != shape[:1] and index.target in views and index.meta["slot"].shape[:1] == shape[:1]:
        index = index.args[0]
    return index if _shape(index) == shape[:1] else None


def _scatter_rows(
    node: fx.Node, x: fx.Node, axis: int, index: Any, values: fx.Node, reduce: str = "sum", include_self: bool = True
) -> fx.Node | None:
    rows = (
        reduce == "sum"
        and include_self
        and _shape(index)
        and _shape(index) == _shape(values)
        and _broadcast_rows(index, axis, x)
    )
    return _add(node, aten.index_add.default, x, 0, rows, values) if rows else None


def _gather_rows(node: fx.Node, x: fx.Node, axis: int, index: Any, **_: Any) -> fx.Node | None:
    rows = _broadcast_rows(index, axis, x) if _shape(index) else None
    return rows and _add(node, aten.index_select.default, x, 0, rows)


_Rules = dict[Any, Callable[..., fx.Node | None]]
_FILLS = {
    "zeros": 0,
    "zeros_like": 0,
    "new_zeros": 0,
    "ones": 1,
    "ones_like": 1,
    "new_ones": 1,
    "full_like": None,
    "new_full": None,
}
_TIDY: _Rules = {
    **{getattr(aten, name).default: functools.partial(_filled, value) for name, value in _FILLS.items()},
    aten.detach.default: _same,
    aten.alias.default: _same,
    aten.clone.default: _copy,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
}
_KERNELS: _Rules = {
    aten.mm.default: _matrix_product,
    aten.addmm.default: _addmm,
    aten.convolution.default: _convolution,
    operator.getitem: _group_norm,
    aten.index.Tensor: _gather,
    aten.index_put.default: _scatter,
    aten.scatter_add.default: _scatter_rows,
    aten.scatter_reduce.two: _scatter_rows,
    aten.gather.default: _gather_rows,
}
_FUSIONS: _Rules = {
    aten.silu.default: functools.partial(_activation, "silu"),
    aten.relu.default: functools.partial(_activation, "relu"),
    aten.add.Tensor: _residual,
}
