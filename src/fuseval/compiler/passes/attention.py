"""The rules for attention: torch's op, and two products with a softmax between them."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn import layers
from .. import guards
from ..internals import aten
from ..nodes import Role, absorbs, added, arguments_of, instead, is_tensor, name_of, shape_of, typed
from ..sizes import Shape, is_static, product
from ..views import PERMUTE, RESHAPE
from .layer_nodes import as_layer

_FOR_NO_KEYS = {"_softmax": math.nan, "_safe_softmax": 0.0}


def attention(
    node: fx.Node,
    queries: fx.Node,
    keys: fx.Node,
    values: fx.Node,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: fx.Node | None = None,
    scale: float | None = None,
) -> fx.Node | None:
    same_heads = shape_of(queries)[:2] == shape_of(keys)[:2] == shape_of(values)[:2]
    if dropout_p or not same_heads or not typed(queries, keys, values, attn_mask):
        return None
    if is_causal:
        tokens = shape_of(queries)[2], shape_of(keys)[2]
        if attn_mask or not is_static(tokens):
            return None
        attn_mask = added(node, _causal_mask, *tokens)
    return _as_attention(node, queries, keys, values, attn_mask, scale, 0.0)


def _causal_mask(queries: int, keys: int) -> Tensor:
    return torch.full((queries, keys), -math.inf, dtype=torch.float32, device="cpu").triu(1)


def _as_attention(
    node: fx.Node, queries: fx.Node, keys: Any, values: Any, bias: Any, scale: float | None, nothing: float
) -> fx.Node | None:
    _, heads, tokens, width = shape_of(node)
    depth = shape_of(queries)[3]
    if not is_static([heads, width, depth]) or not (scale is None or scale > 0):
        return None
    strides = [tokens * heads * width, width, heads * width, 1]
    return as_layer(node, layers.attention, width, strides, queries, keys, values, bias, scale or depth**-0.5, nothing)


def written_out(node: fx.Node, weights: fx.Node, values: fx.Node) -> fx.Node | None:
    """For the second product. The scores may be scaled by a number, and may then get biases."""
    softmax = _behind_reshapes(weights)
    shape = shape_of(softmax)
    if name_of(softmax) not in _FOR_NO_KEYS or len(softmax.users) > 1 or shape[-2:] != shape_of(weights)[1:]:
        return None
    if softmax.args[1] % len(shape) != len(shape) - 1:
        return None
    scores, biases = _without_biases(softmax.args[0])
    scores, scale = _without_scale(scores)
    if not _is_product(scores, shape) or not typed(node, scores, *(bias for bias, _ in biases)):
        return None

    batch = product(shape[:-3]), product(shape[-3:-2])
    if not is_static(batch[1:]):
        batch = product(batch), 1

    def in_heads(x: Any) -> fx.Node:
        return reshaped(x, (*batch, *shape_of(x)[-2:]))

    def spread(bias: fx.Node, whole: Shape) -> fx.Node:
        if whole == (*batch, *shape[-2:]) and len(biases) == 1:  # the kernel broadcasts it
            return bias
        expanded = added(bias, Tensor.expand, bias, list(whole), shape=whole)
        learns_sizes = node.graph.find_nodes(op="call_function", target=guards.bind)
        expanded.meta["role"] |= (Role.STATE if learns_sizes else Role.CONTEXT).value
        return reshaped(expanded, (*batch, *shape[-2:]))

    bias = None
    for term in itertools.starmap(spread, biases):
        bias = added(term, aten.add.Tensor, bias, term, shape=shape_of(term)) if bias else term
    queries, keys = map(in_heads, scores.args)
    result = added(node, RESHAPE, node, [], shape=(*batch, *shape_of(node)[1:]))  # it only lends its shape
    turned = added(node, PERMUTE, keys, [0, 1, 3, 2])
    layer = _as_attention(result, queries, turned, in_heads(values), bias, scale, _FOR_NO_KEYS[name_of(softmax)])
    node.graph.erase_node(result)
    return layer and instead(node, RESHAPE, layer, list(shape_of(node)))


def reshaped(x: Any, shape: Shape) -> fx.Node:
    """It undoes a reshape rather than add another, which would copy."""
    source = x.args[0] if x.target is RESHAPE else x
    return source if shape_of(source) == shape else added(x, RESHAPE, source, list(shape), shape=shape)


def _behind_reshapes(node: Any) -> Any:
    return node.args[0] if absorbs(node, RESHAPE) else node


def _is_product(node: fx.Node, shape: Shape) -> bool:
    """Whether it gives scores of that shape, and nothing else uses them."""
    whole = (product(shape[:-2]), *shape[-2:])
    return name_of(node) == "bmm" and len(node.users) == 1 and shape_of(node) == whole


def _without_biases(scores: Any) -> tuple[fx.Node, list[tuple[fx.Node, Shape]]]:
    """Each with the shape that it is broadcast to. Shifted windows have two, with a reshape between them."""
    total = _behind_reshapes(scores)
    if name_of(total) != "add" or len(total.users) > 1 or arguments_of(total).get("alpha", 1) != 1:
        return scores, []
    source, bias = total.args[:2]
    if not is_tensor(bias) or len(shape_of(bias)) < 2 or shape_of(source) != shape_of(total):
        return scores, []
    source, biases = _without_biases(source)
    return source, [*biases, (bias, shape_of(total))]


def _without_scale(scores: Any) -> tuple[fx.Node, float]:
    scores = _behind_reshapes(scores)
    name = name_of(scores)
    if name not in ("mul", "div") or len(scores.users) > 1 or scores.kwargs:
        return scores, 1.0
    source, number = scores.args
    if not isinstance(number, int | float) or not number:
        return scores, 1.0
    return _behind_reshapes(source), number if name == "mul" else 1 / number
