"""Puts our kernels in the place of the batched matrix products that no row program has taken."""

from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn import layers
from ..internals import aten
from ..nodes import added, instead, remove_dead_nodes, shape_of, typed
from ..sizes import is_static, magnitude
from ..views import RESHAPE
from .attention import reshaped, written_out
from .layer_nodes import as_layer, full_precision
from .rules import rewrite

_FEWEST = 8  # fewer rows don't repay the packing, and fewer columns don't fill a vector


def use_product_kernels(graph: fx.Graph) -> None:
    rewrite(graph, {aten.bmm.default: written_out, RESHAPE: _one_reshape})
    remove_dead_nodes(graph)
    rewrite(graph, {aten.bmm.default: _bmm})


def _one_reshape(node: fx.Node, x: Any, shape: Any) -> fx.Node | None:
    return reshaped(x, shape_of(node)) if x.target is RESHAPE else None


def _bmm(node: fx.Node, a: fx.Node, b: fx.Node) -> fx.Node | None:
    if typed(a, b, dtype=torch.complex64):  # torch would copy each of a factor's matrices by itself
        return instead(node, torch.bmm, *(added(node, Tensor.contiguous, factor) for factor in (a, b)))
    _, rows, columns = shape_of(node)
    if not is_static(shape_of(b)[1:]) or min(magnitude(rows), columns) < _FEWEST:
        return None
    if not full_precision(a, b):
        return None
    # `matmul` copies its factors to join their batch axes. The kernel takes two.
    if batch := _batch_axes(a) or _batch_axes(b):
        a, b = (reshaped(factor, (*batch, *shape_of(factor)[1:])) for factor in (a, b))
    return as_layer(node, layers.bmm, columns, None, a, b, None)


def _batch_axes(factor: Any) -> tuple[Any, ...]:
    source = shape_of(factor.args[0]) if factor.target is RESHAPE else ()
    return source[:2] if len(source) == 4 and source[2:] == shape_of(factor)[1:] else ()
