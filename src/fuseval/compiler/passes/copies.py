"""Puts our copy in the place of torch's, where a reshape or a concatenation moves many values."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import fx

from ...ops.nn import copies
from ..internals import aten
from ..nodes import instead, meta_of, shape_of, typed
from ..sizes import Inexact, Size, product, reshaped_strides
from ..views import RESHAPE
from .rules import rewrite

_FEWEST = 4096  # values, or values for each sample. For fewer, torch's shorter way from Python counts for more


def use_copy_kernel(graph: fx.Graph) -> None:
    rewrite(graph, {RESHAPE: _reshape, aten.cat.default: _concatenation})


def _is_large(node: fx.Node, sources: Sequence[fx.Node]) -> bool:
    if not typed(node, *sources) or any(None in meta_of(x).strides for x in (node, *sources)):
        return False
    size = product(shape_of(node))
    return (size.factor if isinstance(size, Size) else size) >= _FEWEST


def _reshape(node: fx.Node, x: fx.Node, shape: Any) -> fx.Node | None:
    if not _is_large(node, [x]):
        return None
    with contextlib.suppress(Inexact, IndexError):
        reshaped_strides(shape_of(x), meta_of(x).strides, shape_of(node))
        return None
    return instead(node, copies.repacked, x, shape)


def _concatenation(node: fx.Node, parts: Sequence[fx.Node], axis: int = 0) -> fx.Node | None:
    if not _is_large(node, parts):
        return None
    new = instead(node, copies.concatenated, parts, axis, list(shape_of(node)), list(meta_of(node).strides))
    new.meta["owns_its_memory"] = True
    return new
