"""Puts a kernel in the place of means and variances over a grid whose channels lie last in memory.

They are what a norm that is written by hand starts with. Those over the innermost axes alone are left to epilogues.
"""

import functools
import math
import operator
import re
from typing import Any

from torch import fx

from ...ops.nn import layers
from ..analyses.rounding import is_delicate
from ..internals import aten
from ..nodes import Rules, added, arguments_of, instead, meta_of, name_of, shape_of, typed
from ..sizes import is_static
from ..views import PERMUTE, RESHAPE, memory_order
from .rules import rewrite

# The axes in memory, each kept or reduced: samples, points, groups, and the members of a group.
_LAYOUT = re.compile("(k*)(r+)(k+)(r*)")
_FEWEST = 8  # points, and channels. torch is as fast on fewer


def use_moments(graph: fx.Graph) -> None:
    moments = functools.cache(_moments)  # a mean and a variance share one call

    def reduction(node: fx.Node, x: fx.Node, *_: Any, **__: Any) -> fx.Node | None:
        return _statistic(node, node, name_of(node), moments)

    def item(node: fx.Node, source: Any, position: int) -> fx.Node | None:
        both = source.target is aten.var_mean.correction
        return _statistic(node, source, ("var", "mean")[position], moments) if both else None

    rules: Rules = dict.fromkeys([aten.mean.dim, aten.var.correction], reduction)
    rewrite(graph, rules | {operator.getitem: item})


def _statistic(node: fx.Node, op: Any, name: str, moments: Any) -> fx.Node | None:
    x = op.args[0]
    given = arguments_of(op)
    shape = shape_of(x)
    if not (typed(node, x) and shape and given.get("dim")) or is_delicate(node):
        return None
    axes = frozenset(axis % len(shape) for axis in given["dim"])
    if not (both := moments(x, axes)):
        return None
    count = math.prod(shape[axis] for axis in axes)
    correction = 1 if given.get("correction") is None else given["correction"]
    if name == "var" and not (isinstance(correction, int | float) and correction < count):
        return None
    value = added(node, operator.getitem, both, int(name == "var"))
    factor = count / (count - correction) if name == "var" else 1
    value = value if factor == 1 else added(node, aten.mul.Tensor, value, factor)
    kept = [axis for axis in memory_order(meta_of(x)) if axis not in axes]
    value = added(node, RESHAPE, value, [shape[axis] for axis in kept])
    value = added(node, PERMUTE, value, sorted(range(len(kept)), key=kept.__getitem__))
    return instead(node, RESHAPE, value, list(shape_of(node)))


def _moments(x: fx.Node, axes: frozenset[int]) -> fx.Node | None:
    shape = shape_of(x)
    order = memory_order(meta_of(x))
    lengths = [shape[axis] for axis in order if shape[axis] != 1]
    layout = _LAYOUT.fullmatch("".join("kr"[axis in axes] for axis in order if shape[axis] != 1))
    if not layout or not is_static(lengths[layout.end(1) :]):
        return None
    points, groups, members = (math.prod(lengths[slice(*layout.span(part))]) for part in (2, 3, 4))
    if min(points, groups * members) < _FEWEST:
        return None
    return added(x, layers.moments, added(x, PERMUTE, x, order), points, groups, members)
