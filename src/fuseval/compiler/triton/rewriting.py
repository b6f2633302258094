"""Puts a generated kernel in the place of each region."""

import operator
from typing import Any

from torch import fx

from ..emitter import FULL
from ..nodes import added, dense_meta, instead, meta_of, remove_dead_nodes, role_of, shape_of
from ..sizes import Inexact
from ..views import RESHAPE
from .formulas import Scattered
from .kernel import Kernel, precompile
from .regions import Region, regions_of
from .source import Source


def fuse_for_triton(graph: fx.Graph) -> None:
    """A single op is left to torch, whose kernel for it is as good."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    regions = [region for region in regions_of(graph) if _launches(region) > 1]
    # From the last to the first, so that the nodes which a region's formulas name are still in use.
    for region in sorted(regions, key=lambda region: -max(map(order.__getitem__, region.formulas))):
        _replace(region, max(region.formulas, key=order.__getitem__))
    remove_dead_nodes(graph)
    precompile([node.target for node in graph.nodes if isinstance(node.target, Kernel)])


def _launches(region: Region) -> int:
    return sum(node.target is not RESHAPE for node in region.formulas | region.inlined)


def _replace(region: Region, last: fx.Node) -> None:
    own = {*region.formulas, *(node.args[0] for node in region.formulas if node.target is operator.getitem)}
    needed = [node for node in region.formulas if not own.issuperset(node.users)]
    roots = {node: _root(node, region) for node in needed}
    outputs = list(dict.fromkeys(roots.values()))
    try:
        source = Source(region, outputs)
        kernel = Kernel(source)
    except Inexact:
        return
    starts = [_start(node, region) for node in outputs]
    graph = last.graph
    with graph.inserting_before(last.next):
        call = added(last, kernel, starts, source.tensors, source.sizes, region.size)
        call.meta["role"] |= role_of(list(region.formulas))
        items = {}
        for number, node in enumerate(outputs):
            items[node] = instead(node, operator.getitem, call, number)
            items[node].meta["tensor"] = dense_meta(shape_of(node), meta_of(node))
        for node, root in roots.items():
            new = items[root] if node is root else instead(node, RESHAPE, items[root], list(shape_of(node)))
            node.replace_all_uses_with(new, lambda user: user not in own)


def _root(node: Any, region: Region) -> fx.Node:
    """The value that `node` is a reshape of, which is stored once."""
    return _root(node.args[0], region) if node.target is RESHAPE and node.args[0] in region.formulas else node


def _start(node: fx.Node, region: Region) -> Any:
    """What `Kernel` makes an output from."""
    if not isinstance(region.formulas[node], Scattered):
        return list(shape_of(node)), None
    start: Any = node.args[0]
    return list(shape_of(node)), start.args[1] if start.target is FULL else start
