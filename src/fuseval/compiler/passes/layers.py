"""Puts the layer kernels in the place of torch's."""

import functools
import operator
from typing import Any

from torch import Tensor, fx

from ...ops.nn import layers
from ..internals import CPU_ATTENTION, aten
from ..nodes import Role, Rules, added, instead, is_tensor, shape_of, stage, typed
from ..sizes import is_static, product
from .attention import attention
from .convolutions import convolution
from .layer_nodes import as_layer, channels_last, fixed_grids, full_precision
from .resampling import RESAMPLINGS, resampling
from .rules import rewrite

_BFLOAT16_DEPTH = 32  # with fewer inputs, rounding them takes as long as it saves


def use_layer_kernels(graph: fx.Graph, winograd: bool) -> None:
    rewrite(graph, _RULES | {aten.convolution.default: functools.partial(convolution, winograd)})


def multiply_in_bfloat16(graph: fx.Graph) -> None:
    """The step's linear layers round their factors. Their sums, and all other values, stay in float32."""
    for node in graph.find_nodes(op="call_function", target=layers.linear):
        _, x, packed, *_ = node.args
        if stage(node) == Role.STATE and typed(node) and shape_of(x)[1] >= _BFLOAT16_DEPTH:
            with graph.inserting_before(node):
                node.update_arg(2, added(node, layers.paired, packed, shape_of(x)[1]))


def _matrix_product(node: fx.Node, x: fx.Node, matrix: fx.Node, bias: fx.Node | None = None) -> fx.Node | None:
    columns = shape_of(node)[1]
    if stage(matrix) != Role.WEIGHTS or not full_precision(x, matrix, bias) or (bias and shape_of(bias) != (columns,)):
        return None
    return as_layer(node, layers.linear, columns, None, x, added(node, layers.pack, matrix), bias, columns)


def _addmm(node: fx.Node, bias: fx.Node, x: fx.Node, matrix: fx.Node, **scales: float) -> fx.Node | None:
    return None if scales else _matrix_product(node, x, matrix, bias)


def _group_norm(node: fx.Node, x: fx.Node, weight: Any, bias: Any, *sizes: Any) -> fx.Node | None:
    shape, (groups, epsilon) = shape_of(x), sizes[-2:]
    if not typed(x, weight, bias) or len(shape) < 3 or not fixed_grids(x):
        return None
    return as_layer(node, layers.group_norm, shape[1], channels_last(shape), x, weight, bias, groups, epsilon)


def _instance_norm(node: fx.Node, x: fx.Node, weight: Any, bias: Any, mean: Any, *rest: Any) -> fx.Node | None:
    return None if mean else _group_norm(node, x, weight, bias, shape_of(x)[1], rest[3])


def _layer_norm(node: fx.Node, x: fx.Node, shape: Any, weight: Any, bias: Any, epsilon: float) -> fx.Node | None:
    channels = product(shape)
    if not typed(x, weight, bias) or not is_static(shape):
        return None
    return as_layer(node, layers.layer_norm, channels, None, x, weight, bias, channels, epsilon)


def _norm(node: fx.Node, x: fx.Node, order: float = 2, axes: Any = None, keep: bool = False, **options: Any) -> Any:
    """torch's is fast only along the last axis."""
    shape = shape_of(x)
    if order != 2 or not (axes and shape and typed(x)) or options or len(shape) - 1 in [a % len(shape) for a in axes]:
        return None
    squares = added(node, aten.mul.Tensor, x, x, shape=shape)
    total = added(node, aten.sum.dim_IntList, squares, axes, keep, shape=shape_of(node))
    return instead(node, aten.sqrt.default, total)


def _batch_norm(node: fx.Node, x: fx.Node, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """With running statistics, it is a product and a sum."""
    training, _, epsilon = rest
    if training or not typed(x, weight, bias, mean, variance):
        return None
    shape = [shape_of(x)[1]] + [1] * (len(shape_of(x)) - 2)
    affine = added(node, _affine, weight, bias, mean, variance, epsilon, shape)
    gain, shift = (added(node, operator.getitem, affine, part, shape=shape) for part in range(2))
    return instead(node, aten.addcmul.default, shift, x, gain)


def _affine(weight: Any, bias: Any, mean: Tensor, variance: Tensor, epsilon: float, shape: Any) -> tuple[Tensor, ...]:
    gain = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    return gain.view(shape), ((0 if bias is None else bias) - mean * gain).view(shape)


# These ops return further values, which only a backward pass uses.
_OF_FIRST_RESULTS: Rules = {
    aten.native_batch_norm.default: _batch_norm,
    aten.native_group_norm.default: _group_norm,
    aten.native_layer_norm.default: _layer_norm,
    CPU_ATTENTION: attention,
}


def _first_result(node: fx.Node, source: Any, position: int) -> fx.Node | None:
    if position != 0 or source.target not in _OF_FIRST_RESULTS or len(source.users) > 1:
        return None
    if not all(map(is_tensor, source.all_input_nodes)):
        return None
    return _OF_FIRST_RESULTS[source.target](node, *source.args, **source.kwargs)


_RULES: Rules = {
    aten.mm.default: _matrix_product,
    aten.addmm.default: _addmm,
    aten.instance_norm.default: _instance_norm,
    aten.linalg_vector_norm.default: _norm,
    operator.getitem: _first_result,
    **dict.fromkeys(RESAMPLINGS, resampling),
}
