"""Drops products with one and divisions by one, which a scale that is left at its default puts into a network.

A sum with zero stays: it turns -0.0 into 0.0, which `atan2` and a division tell apart.
"""

from typing import Any

from torch import fx

from ..internals import aten
from ..nodes import is_tensor, meta_of
from .rules import rewrite

_SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar


def drop_identities(graph: fx.Graph) -> None:
    rewrite(graph, dict.fromkeys(_SCALINGS, _unscaled))


def _unscaled(node: fx.Node, x: Any, factor: Any) -> fx.Node | None:
    """`x`, if the factor is one. Integers may change their dtype by it, and complex infinities their value."""
    if not (is_tensor(x) and isinstance(factor, int | float) and factor == 1):
        return None
    dtype = meta_of(x).dtype
    return x if dtype.is_floating_point and dtype == meta_of(node).dtype else None
