"""Gives the ops that may depend on strides those of the trace. Normal forms and kernels change them."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from ..families import family_of
from ..nodes import added, dense_meta, is_tensor, meta_of, name_of, shape_of
from ..views import memory_order

# Ops of a known family take any strides, except these. Of other ops, only views do.
_NEED_STRIDES = (
    "native_group_norm",
    "_scaled_dot_product",
    "cudnn_batch_norm",
    "_cdist_forward",
    "native_layer_norm_back",
)
_VIEWS = "reshape", "permute", "expand", "slice", "select", "diagonal", "view_as_real", "repeat", "_local_scalar_dense"


def restore_layouts(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        name = name_of(node)
        if not hasattr(node.target, "namespace") or name in _VIEWS:
            continue
        if name.startswith(_NEED_STRIDES) or not family_of(node.target):
            with graph.inserting_before(node):
                _restore(node)


def _restore(node: fx.Node) -> None:
    recorded = iter(node.meta.get("inputs", ()))

    def restored(source: fx.Node) -> fx.Node:
        meta = next(recorded, dense_meta(shape_of(source), meta_of(source))) if is_tensor(source) else None
        if meta is None or not any(meta.strides):  # a scalar, or a sparse tensor
            return source
        traced = [*meta.strides, meta.offset]
        known = [traced] if all(isinstance(number, int) for number in traced) else []
        return added(source, in_order, source, memory_order(meta), *known, shape=meta.shape)

    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), restored)


def in_order(x: Tensor, order: Sequence[int], traced: Sequence[int] = ()) -> Tensor:
    """`x`, dense and with its axes in this order in memory; unless it has the `traced` strides and offset."""
    if (*x.stride(), x.storage_offset()) == tuple(traced):
        return x
    dense = x.permute(*order) if order else x
    if dense.is_contiguous() and not dense.storage_offset() % 2:  # a complex view needs an even offset
        return x
    return dense.clone(memory_format=torch.contiguous_format).permute(sorted(range(x.dim()), key=order.__getitem__))
