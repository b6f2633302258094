"""Finds the runs of ops that one Triton kernel can compute.

A kernel sweeps over the elements of a dense tensor in their order, so a reshape costs nothing. If it reduces, it
takes `width` consecutive elements as a row, and each of its values has either all elements or one for each row.
"""

import operator
from dataclasses import dataclass, field

from torch import fx

from ...ops.nn.primitives import Primitive, Reduction
from ..ir import Expr, Operand
from ..nodes import shape_of, stage
from ..sizes import Dim, Inexact, Shape, product
from ..views import RESHAPE
from .formulas import NORMS, Concatenated, Gathered, Scattered, Summed, formula_for, parts_of

MOST_WIDTH = 8192  # a row stays in the registers of one block
MOST_NODES = 48  # more live values would spill
MOST_INLINED = 16  # of those into one op, counting each term of a sum
_LEFT_TO_TORCH = Primitive.pow, Primitive.acos


@dataclass(eq=False)
class Region:
    size: Dim  # of its largest values
    width: int | None
    formulas: dict[fx.Node, Expr] = field(default_factory=dict)  # in the graph's order
    inlined: dict[fx.Node, Expr] = field(default_factory=dict)  # computed where they are read, and never stored
    closed: bool = False  # something outside needs one of its values, so it takes no later op

    def holds(self, size: Dim) -> bool:
        """Whether a value of this size has all elements, or one for each row."""
        return size == self.size or (self.width is not None and size * self.width == self.size)

    def is_per_row(self, shape: Shape, whole: Shape) -> bool:
        """Whether a broadcast to `whole`, which has all elements, repeats one value along each row."""
        padded = [1] * (len(whole) - len(shape)) + list(shape)
        while padded and padded[-1] == 1:
            padded.pop()
        return tuple(padded) == whole[: len(padded)] and product(whole[len(padded) :]) == self.width


def _alone(node: fx.Node) -> Region | None:
    """The region of this one op, if a kernel can compute it."""
    formula = formula_for(node)
    if formula is None:
        return None
    region = Region(product(formula.shape), None, {node: formula})
    for part in parts_of(formula):
        if part.op in _LEFT_TO_TORCH:
            return None
        if isinstance(part.op, Reduction):
            shape = part.operands[0].shape  # type: ignore[union-attr]
            width = product([shape[axis] for axis in part.axes])
            if product(shape[part.axes[0] :]) != width or not isinstance(width, int) or width > MOST_WIDTH:
                return None
            region.size = product(shape)
            region.width = width
    return region


def _fits(region: Region, node: fx.Node) -> bool:
    """Whether each value that the node takes from the region lies in the registers where it is needed."""

    def inside(formula: Operand) -> bool:
        return any(part.source in region.formulas for part in parts_of(formula))

    for part in parts_of(region.formulas[node]):
        if part.source:
            if isinstance(region.formulas.get(part.source), Scattered):
                return False
            if part.source in region.formulas and part.shape != shape_of(part.source):
                return False
        elif isinstance(part, Gathered | Scattered | Concatenated | Summed):
            if any(map(inside, part.operands[isinstance(part, Scattered) :])):
                return False
        elif isinstance(part.op, Primitive):
            for operand in filter(inside, part.operands):
                assert isinstance(operand, Expr)
                size = product(part.shape)
                per_row = size == region.size and region.is_per_row(operand.shape, part.shape)
                if not (per_row or (product(operand.shape) == size and region.holds(size))):
                    return False
    return True


def _joined(first: Region, second: Region, node: fx.Node) -> Region | None:
    """One region for both, if there is one. `second` ends with `node`, which reads from `first`."""
    widths = {first.width, second.width} - {None}
    if first.closed or len(widths) > 1 or stage(node) != stage(next(iter(first.formulas))):
        return None
    width = next(iter(widths), None)
    size = first.size if first.width else second.size
    region = Region(size, width, first.formulas | second.formulas, first.inlined | second.inlined)
    sweeps = all(own.size == size if own.width else region.holds(own.size) for own in (first, second))
    small = len(region.formulas) + len(region.inlined) <= MOST_NODES
    return region if sweeps and small and _fits(region, node) else None


def _single_ops(graph: fx.Graph) -> dict[fx.Node, Region]:
    """The region of each op that has one, and is not inlined into a later op."""
    regions = {node: region for node in graph.nodes if (region := _region_or_none(node))}
    for node in reversed(graph.nodes):
        if node in regions and isinstance(regions[node].formulas[node], Concatenated | Summed):
            _inline(node, regions)
    return regions


def _inline(root: fx.Node, regions: dict[fx.Node, Region]) -> None:
    """An op that reads at other positions than it writes takes over the ops that only it needs."""
    region = regions[root]
    pending = [(root, region.formulas[root], 1)]
    room = MOST_INLINED
    for node, formula, repeats in pending:
        if isinstance(formula, Gathered):  # it loads its table and its index from memory
            continue
        if isinstance(formula, Summed):
            repeats *= int(shape_of(node.args[0])[formula.axes[0]])
        for source in node.all_input_nodes:
            if source not in regions or len(source.users) > 1 or stage(source) != stage(root) or repeats > room:
                continue
            own = regions[source].formulas[source]
            if (
                regions[source].width is None
                and not isinstance(own, Scattered)
                and source.target is not operator.getitem
            ):
                room -= repeats
                region.inlined[source] = own
                pending.append((source, own, repeats))
                del regions[source]


def regions_of(graph: fx.Graph) -> list[Region]:
    """Each can run in the place of its last op: nothing outside it needs one of its values before that."""
    owners: dict[fx.Node, Region] = {}
    singles = _single_ops(graph)
    for node in graph.nodes:
        if node.target in NORMS and all(user in singles for user in node.users):
            continue  # the item that is taken from it stands for it
        region = singles.get(node)
        sources = node.all_input_nodes
        if region is not None:
            sources = [part.source for part in parts_of(region.formulas[node]) if part.source]
            for other in dict.fromkeys(owners[source] for source in sources if source in owners):
                region = _joined(other, region, node) or region
            if node.target is not RESHAPE or len(region.formulas) > 1:
                owners |= dict.fromkeys(region.formulas, region)
        for source in sources:
            if source in owners and owners[source] is not region:
                owners[source].closed = True
    return list(dict.fromkeys(owners.values()))


def _region_or_none(node: fx.Node) -> Region | None:
    try:
        return _alone(node)
    except (Inexact, NotImplementedError):
        return None
