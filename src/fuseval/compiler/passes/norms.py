"""Spells out a layer norm whose backward pass is in the graph, so that both fuse with the work around them."""

import functools
import operator
from typing import Any

from torch import fx

from ..internals import aten
from ..nodes import added, is_tensor, shape_of
from .rules import rewrite

_FORWARD = aten.native_layer_norm.default
_BACKWARD = aten.native_layer_norm_backward.default


def spell_out_norms(graph: fx.Graph) -> None:
    forward = functools.cache(_forward)
    with_statistics = {node for node in graph.find_nodes(op="call_function", target=_FORWARD) if len(node.users) > 1}

    def item(node: fx.Node, source: Any, position: int) -> fx.Node | None:
        if source.target not in (_FORWARD, _BACKWARD) or not all(map(is_tensor, source.all_input_nodes)):
            return None
        if source.target is _BACKWARD:
            return _gradient(*source.args[:6]) if position == 0 else None
        return forward(*source.args[:5])[position] if source in with_statistics else None

    rewrite(graph, {operator.getitem: item})


def _binary(op: Any, a: fx.Node, b: Any) -> fx.Node:
    """`b` is broadcast to the shape of `a`."""
    return added(a, op.Tensor, a, b, shape=shape_of(a))


def _mean(x: fx.Node, normalized: list[int]) -> fx.Node:
    axes = len(normalized)
    return added(x, aten.mean.dim, x, list(range(-axes, 0)), True, shape=shape_of(x)[:-axes] + (1,) * axes)


def _forward(x: fx.Node, normalized: list[int], weight: Any, bias: Any, epsilon: float) -> tuple[fx.Node, ...]:
    """The result, the mean, and the inverse of the deviation."""
    mean = _mean(x, normalized)
    centred = _binary(aten.sub, x, mean)
    variance = _binary(aten.add, _mean(_binary(aten.mul, centred, centred), normalized), epsilon)
    inverse = added(x, aten.rsqrt.default, variance, shape=shape_of(mean))
    y = _binary(aten.mul, centred, inverse)
    y = _binary(aten.mul, y, weight) if weight else y
    return _binary(aten.add, y, bias) if bias else y, mean, inverse


def _gradient(outer: fx.Node, x: fx.Node, normalized: list[int], mean: Any, inverse: Any, weight: Any) -> fx.Node:
    """(g - mean(g) - y mean(g y)) / deviation, where y is `x` normalized and g is `outer` times the weight."""
    g = _binary(aten.mul, outer, weight) if weight else outer
    y = _binary(aten.mul, _binary(aten.sub, x, mean), inverse)
    along = _binary(aten.mul, y, _mean(_binary(aten.mul, g, y), normalized))
    return _binary(aten.mul, _binary(aten.sub, _binary(aten.sub, g, _mean(g, normalized)), along), inverse)
