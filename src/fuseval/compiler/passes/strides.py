"""Notes the layout that each tensor will have, now that kernels write channels last.

Later passes choose their loops by it. A wrong note costs a copy, and changes no value.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import fx

from ..families import Family, family_of
from ..nodes import is_tensor, meta_of, name_of, shape_of
from ..sizes import Dim, Inexact, contiguous, magnitude, product, reshaped_strides
from ..views import PERMUTE, RESHAPE, SELECT, SLICE, dense_strides, memory_order

_KEEP_THE_ORDER = "cat", "pad", "constant_pad_nd", "upsample", "avg_pool", "slice_scatter", "_interpolated"


def follow_strides(graph: fx.Graph) -> None:
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if is_tensor(source)]
        if is_tensor(node) and sources and all(None not in meta_of(source).strides for source in sources):
            with contextlib.suppress(Inexact):
                node.meta["tensor"] = meta_of(node)._replace(strides=tuple(_strides(node, sources)))


def _strides(node: Any, sources: list[fx.Node]) -> Sequence[Dim]:
    first = meta_of(sources[0])
    if node.target is PERMUTE:
        return [first.strides[axis] for axis in node.args[1]]
    if node.target is SLICE:
        return first.strides
    if node.target is SELECT:
        return [stride for axis, stride in enumerate(first.strides) if axis != node.args[1]]
    if node.target is RESHAPE:
        with contextlib.suppress(Inexact, IndexError):
            return reshaped_strides(first.shape, first.strides, shape_of(node))
        return contiguous(shape_of(node))
    if family_of(node.target) is Family.POINTWISE:
        whole = [
            source for source in sources if shape_of(source) == shape_of(node) and 0 not in meta_of(source).strides
        ]
        return dense_strides(shape_of(node), memory_order(meta_of(whole[0]))) if whole else meta_of(node).strides
    if name_of(node) == "cat":  # our copy follows the largest part that is no broadcast
        parts = [meta_of(source) for source in sources]
        first = max(parts, key=lambda part: (0 not in part.strides, magnitude(product(part.shape))))
    if name_of(node).startswith(_KEEP_THE_ORDER) and len(first.shape) == len(shape_of(node)):
        return dense_strides(shape_of(node), memory_order(first))
    return meta_of(node).strides
