"""Prepares for the products and convolutions, which stay with torch's libraries, so that less runs between them."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from ..internals import ADDMM_ACTIVATION, aten
from ..nodes import Role, Rules, absorbs, added, instead, meta_of, shape_of, stage
from ..views import RESHAPE, SLICE

_ADDMM = aten.addmm.default


def _on_a_gpu(node: fx.Node) -> bool:
    return meta_of(node).dtype is torch.float32 and meta_of(node).device.type != "cpu"


def _bias_apart(node: fx.Node, x: Any, weight: Any, bias: Any, *options: Any) -> fx.Node | None:
    """After cuDNN's convolution, torch adds the bias in a kernel of its own. Apart, it fuses with what follows.

    Depthwise convolutions have other kernels, which add it themselves.
    """
    groups = options[-1]
    if bias is None or groups != 1 or not _on_a_gpu(node):
        return None
    shape = [*shape_of(bias), *[1] * (len(shape_of(node)) - 2)]
    column = added(node, RESHAPE, bias, shape, shape=shape)
    return instead(node, aten.add.Tensor, instead(node, aten.convolution.default, x, weight, None, *options), column)


def _gelu_in_the_product(node: fx.Node, x: Any, approximate: str = "none") -> fx.Node | None:
    """cuBLAS applies GELU as it writes a product. On a GPU, and only there, that is the tanh approximation."""
    product = x.args[0] if absorbs(x, RESHAPE) else x
    if approximate != "tanh" or not absorbs(product, _ADDMM) or product.kwargs or not _on_a_gpu(node):
        return None
    if isinstance(ADDMM_ACTIVATION, str):
        return None
    fused = instead(product, ADDMM_ACTIVATION, *product.args)
    fused.kwargs = {"use_gelu": True}
    return fused if product is x else instead(node, RESHAPE, fused, list(shape_of(node)))


def _condition_apart(node: fx.Node, bias: Any, x: Any, weight: Any, **scales: Any) -> fx.Node | None:
    """`cat([state, condition]) @ weight` as two products, of which the condition's is the same in every step."""
    if scales or not absorbs(x, aten.cat.default) or x.args[1:] not in ((1,), (-1,)) or not _on_a_gpu(node):
        return None
    pieces = x.args[0]
    stages = list(map(stage, pieces))
    if sorted(stages) != [Role.CONTEXT, Role.STATE] or not all(map(_on_a_gpu, pieces)):
        return None
    cut = shape_of(pieces[0])[1]
    inputs, outputs = shape_of(weight)
    if not (isinstance(cut, int) and isinstance(inputs, int) and shape_of(pieces[1])[1:] == (inputs - cut,)):
        return None
    factors = [
        (piece, added(node, SLICE, weight, 0, start, stop, shape=(stop - start, outputs)))
        for piece, (start, stop) in zip(pieces, [(0, cut), (cut, inputs)], strict=True)
    ]
    fixed = added(node, _ADDMM, bias, *factors[stages.index(Role.CONTEXT)], shape=shape_of(node))
    varying = added(node, aten.mm.default, *factors[stages.index(Role.STATE)], shape=shape_of(node))
    return instead(node, aten.add.Tensor, varying, fixed)


def _pool_by_halves(node: fx.Node, pool: Any, position: Any) -> fx.Node | None:
    """torch's 2 × 2 max pooling also writes an int64 index for each value. The maximum of four slices does not."""
    if not absorbs(pool, aten.max_pool2d_with_indices.default) or position or not _on_a_gpu(node):
        return None
    x, *window = pool.args
    *rest, height, width = shape_of(node)
    if window != [[2, 2], [2, 2]] or pool.kwargs or not (isinstance(height, int) and isinstance(width, int)):
        return None
    corners = []
    for top in (0, 1):
        rows = added(node, SLICE, x, -2, top, 2 * height, 2, shape=(*rest, height, shape_of(x)[-1]))
        corners += [added(node, SLICE, rows, -1, left, 2 * width, 2, shape=shape_of(node)) for left in (0, 1)]
    return functools.reduce(functools.partial(instead, node, aten.maximum.default), corners)


AROUND_PRODUCTS: Rules = {
    operator.getitem: _pool_by_halves,
    aten.convolution.default: _bias_apart,
    aten.gelu.default: _gelu_in_the_product,
    _ADDMM: _condition_apart,
}
