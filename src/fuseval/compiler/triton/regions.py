"""Finds the runs of ops that one Triton kernel can compute.

A kernel sweeps over the elements of a dense tensor in their order, so a reshape costs nothing. If it reduces, it
takes `width` consecutive elements as a row, and each of its values has either all elements or one for each row.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ...ops.nn.primitives import Primitive, Reduction
from ..formulas import FORMULAS, formula_of
from ..internals import aten
from ..ir import Expr, Operand
from ..nodes import is_tensor, meta_of, shape_of, stage
from ..normal_forms import INDEX_ADD, INDEX_SELECT
from ..sizes import Dim, Inexact, Shape, product
from ..views import RESHAPE

MOST_WIDTH = 8192  # a row stays in the registers of one block
MOST_NODES = 48  # more live values would spill
_LEFT_TO_TORCH = Primitive.pow, Primitive.acos


@dataclass(frozen=True, eq=False)
class Viewed(Expr):
    """Its one operand, reshaped."""


@dataclass(frozen=True, eq=False)
class Gathered(Expr):
    """`index_select` along `axes[0]`. The operands are the table and the index."""


@dataclass(frozen=True, eq=False)
class Scattered(Expr):
    """`index_add` along `axes[0]`. The operands are the values, whose shape it has, the index and the start."""


@dataclass(eq=False)
class Region:
    size: Dim  # of its largest values
    width: int | None
    formulas: dict[fx.Node, Expr] = field(default_factory=dict)  # in the graph's order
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


def _leaf(node: Any) -> Any:
    return None if node is None else Expr(None, (), shape_of(node), source=node)


def _viewed(x: Expr, shape: Shape) -> Expr:
    return Viewed(None, (x,), shape)


def _standardized(x: Expr, axes: list[int], epsilon: float) -> Expr:
    return (x - FORMULAS["mean"](x, axes)) * FORMULAS["rsqrt"](FORMULAS["var"](x, axes, correction=0) + epsilon)


def _affine(x: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, epsilon: float) -> Expr:
    return _affine(_standardized(_leaf(x), list(range(-len(shape), 0)), epsilon), _leaf(weight), _leaf(bias))


def _group_norm(x: Any, weight: Any, bias: Any, rows: Any, channels: Any, points: Any, groups: Any, eps: float) -> Expr:
    grouped = _standardized(_viewed(_leaf(x), (rows, groups, channels // groups * points)), [2], eps)
    columns = [value and replace(_leaf(value), shape=(channels, 1)) for value in (weight, bias)]
    return _affine(_viewed(grouped, (rows, channels, points)), *columns)


_NORMS: dict[Any, Any] = {aten.native_layer_norm.default: _layer_norm, aten.native_group_norm.default: _group_norm}


def _formula(node: Any) -> Expr | None:
    if not is_tensor(node) or 0 in shape_of(node):
        return None
    device = meta_of(node).device

    def are_float32(*values: Any) -> bool:
        return all(meta_of(v)[1:3] == (torch.float32, device) and 0 not in shape_of(v) for v in values)

    if node.target is RESHAPE:
        return _viewed(_leaf(node.args[0]), shape_of(node))
    if node.target is INDEX_SELECT and are_float32(node.args[0]):
        table, axis, index = node.args
        return Gathered(None, (_leaf(table), _leaf(index)), shape_of(node), (axis,))
    # Atomic additions come in any order, as those of torch's own kernel do.
    if node.target is INDEX_ADD and not node.kwargs and not torch.are_deterministic_algorithms_enabled():
        start, axis, index, values = node.args
        if are_float32(start, values) and len(shape_of(index)) == 1:
            operands = _leaf(values), _leaf(index), _leaf(start)
            return Scattered(None, operands, shape_of(values), (axis % len(shape_of(node)),))
    if node.target is operator.getitem and node.args[0].target in _NORMS:
        norm = node.args[0]
        whole = len(norm.users) == 1 and node.args[1] == 0 and all(map(is_tensor, norm.all_input_nodes))
        return _NORMS[norm.target](*norm.args) if whole and are_float32(*norm.all_input_nodes) else None
    return formula_of(node, torch.float32, device.type)


def parts_of(formula: Operand) -> Iterator[Expr]:
    """Itself and all below it, each once."""
    seen: set[Expr] = set()
    pending = [formula]
    while pending:
        part = pending.pop()
        if isinstance(part, Expr) and part not in seen:
            seen.add(part)
            pending += part.operands
            yield part


def _alone(node: fx.Node) -> Region | None:
    """The region of this one op, if a kernel can compute it."""
    formula = _formula(node)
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
        elif isinstance(part, Gathered | Scattered):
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
    region = Region(size, width, first.formulas | second.formulas)
    sweeps = all(own.size == size if own.width else region.holds(own.size) for own in (first, second))
    return region if sweeps and len(region.formulas) <= MOST_NODES and _fits(region, node) else None


def regions_of(graph: fx.Graph) -> list[Region]:
    """Each can run in the place of its last op: nothing outside it needs one of its values before that."""
    owners: dict[fx.Node, Region] = {}
    for node in graph.nodes:
        if node.target in _NORMS and all(map(_region_or_none, node.users)):
            continue  # the item that is taken from it stands for it
        region = _region_or_none(node)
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
