"""Walks a graph in order, and moves each node that treats rows one by one into a row program."""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from ...ops.nn import layers
from ...ops.nn.row_program import Instruction, Opcode, saved_cells
from .cells import Cells, Rows, Unfusable
from .formulas import COMPARISONS, FORMULAS, REARRANGEMENTS
from .regions import Kernel, Region
from .schedule import Schedule


class Computed(NamedTuple):
    rows: Rows
    region: Region
    model: Tensor | None  # None for the result of a scatter, which is whole only when its region ends
    output: int | None = None


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0] if node.op == "call_function" else ""


def _is_view(node: fx.Node) -> bool:
    """Views and gathers are not computed, but looked through by whatever uses them."""
    lazy = _name(node) in REARRANGEMENTS or _name(node) in ("index_select", "embedding")
    return lazy and not any(n.meta.get("volatile") for n in (node, *node.all_input_nodes))


def fused(graph: fx.Graph, row_counts: Sequence[int]) -> fx.Graph:
    """An equivalent graph, in which the work along each of these prime numbers of rows is fused."""
    dtypes = [node.meta["slot"].dtype for node in graph.nodes if "slot" in node.meta]
    builder = Builder(row_counts, max(torch.float32, torch.float64, key=dtypes.count))
    for node in graph.nodes:
        if node.op == "output":
            results = fx.map_arg(node.args[0], builder.tensor)
        elif not _is_view(node) and not (node.op == "call_function" and builder.absorb(node)):
            builder.tensor(node)
    return builder.finish(results)


class Builder:
    def __init__(self, row_counts: Sequence[int], dtype: torch.dtype) -> None:
        self.graph, self.spaces, self.dtype = fx.Graph(), [Rows(count) for count in row_counts], dtype
        self.tensors: dict[fx.Node, fx.Node] = {}  # the old graph's values that exist as tensors in the new
        self.computed: dict[fx.Node, Computed] = {}
        self.factors: dict[fx.Node, tuple[Tensor, Tensor]] = {}  # of products, so that a sum of one is a dot

    def shape(self, node: Any) -> tuple[int, ...]:
        """The shape of a value that nothing overwrites, and that is boolean or has the programs' dtype."""
        slot = node.meta.get("slot")
        if slot is None or node.meta["volatile"] or slot.dtype not in (self.dtype, torch.bool):
            raise Unfusable
        return slot.shape

    def tensor(self, node: fx.Node) -> fx.Node:
        """The node of the new graph that holds this value whole. It ends the region that computes the value."""
        if node in self.tensors:
            return self.tensors[node]
        if _name(node) == "clone" and _is_view(node):
            self._absorb_copy(node)
        if node not in self.computed:
            sources = {source: self.tensor(source) for source in node.all_input_nodes}
            value = self.graph.node_copy(node, sources.__getitem__)
        else:
            (rows, region, model, output), shape = self.computed[node], self.shape(node)
            if model is not None:
                cells, output = rows.cells_of(model, shape).reshape(rows.outer(shape), -1), region.output(shape)
                region.instructions.append(Instruction(Opcode.write, cells[:, :0], cells, tensor=output))
            region.node = region.node or self.graph.call_function(list)  # filled in by `finish`
            value = self.graph.call_function(operator.getitem, (region.node, output))
            value = self.graph.call_method("bool", (value,)) if node.meta["slot"].dtype == torch.bool else value
        self.tensors[node] = value
        return value

    def _absorb_copy(self, node: fx.Node) -> None:
        """A program writes a transposed copy faster than torch makes one."""
        for rows in self.spaces:
            with contextlib.suppress(Unfusable):
                model = self._rearranged(node, rows)
                rows.cells_of(model, self.shape(node))  # raises if the copy mixes rows
                self.computed[node] = Computed(rows, rows.region, model)
                return

    def model(self, node: fx.Node, rows: Rows) -> Any:
        """The value as an arrangement of cells."""
        if node in self.computed and self.computed[node].rows is rows and self.computed[node].model is not None:
            return self.computed[node].model
        if "slot" not in node.meta and _is_view(node):  # the pieces of a split
            return self._rearranged(node, rows)
        shape = self.shape(node)
        if "fill" in node.meta:
            return rows.number(node.meta["fill"]).expand(rows.shrunk(shape))
        if _name(node) in REARRANGEMENTS and _is_view(node):
            with contextlib.suppress(Unfusable):
                if list((model := self._rearranged(node, rows)).shape) == rows.shrunk(shape):
                    return model
        if rows.axis(shape) is None:
            if any(size % rows.count == 0 for size in shape):
                raise Unfusable
            return rows.splat(self.tensor(node), shape)
        if node not in rows.region.reads:
            model = self._read(node, rows, shape)
            rows.region.reads[node] = model
        return rows.region.reads[node]

    def _rearranged(self, node: fx.Node, rows: Rows) -> Any:
        args, name = list[Any](node.args), _name(node)
        if name != "getitem":
            # An axis that loses rows, or gains some, is no longer one of these rows.
            results = [user for user in node.users if "slot" not in node.meta] or [node]
            before = [self.shape(source) for source in node.all_input_nodes]
            after = [self.shape(result) for result in results]
            if any(rows.axis(shape) is None for shape in after) or (
                name != "expand" and None in map(rows.axis, before)
            ):
                raise Unfusable
            if name in ("reshape", "view", "expand", "slice_backward", "select_backward"):
                args[1] = rows.shrunk(after[0])
            if name == "slice" and before[0][args[1] if len(args) > 1 else 0] % rows.count == 0 and before != after:
                raise Unfusable
        try:
            return node.target(*fx.map_arg(args, lambda source: self.model(source, rows)))  # type: ignore[operator]
        except (RuntimeError, IndexError) as error:
            raise Unfusable from error

    def _read(self, node: fx.Node, rows: Rows, shape: tuple[int, ...]) -> Tensor:
        source, index, outer = node, None, rows.outer(shape)
        if _is_view(node) and (_name(node) == "embedding" or (_name(node) == "index_select" and node.args[1] == 0)):
            table, picks = node.all_input_nodes
            if _picks_rows(picks, rows):
                source, index = table, picks
        whole, picked = self.tensor(source), None if index is None else self.tensor(index)
        details = {"tensor": rows.region.input(whole), "index": rows.region.input(picked) if picked else -1}
        width = math.prod(shape) // rows.count // outer
        return rows.emit(Opcode.read, shape, np.empty((outer, 0), int), width, depth=self.shape(source)[0], **details)

    def absorb(self, node: fx.Node) -> bool:
        """Compute the node in a row program, if it can be."""
        name = _name(node)
        rule: Any = _RULES.get(name, Builder._elementwise if name in FORMULAS else None)
        for rows in self.spaces if rule else ():
            with contextlib.suppress(Unfusable):
                shape = self.shape(node)
                if node.meta["slot"].dtype == torch.bool and name not in COMPARISONS:
                    return False
                if name == "index_add":
                    self.computed[node] = rule(self, rows, shape, *node.args, **node.kwargs)
                elif rows.axis(shape) is not None:
                    model = rule(self, node, rows, shape, *node.args, **node.kwargs)
                    self.computed[node] = Computed(rows, rows.region, model)
                else:
                    continue
                return True
        return False

    def _elementwise(self, node: fx.Node, rows: Rows, shape: tuple[int, ...], /, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.keys() - {"alpha", "min", "max"} or not isinstance(args[0], fx.Node):
            raise Unfusable

        def operand(value: Any) -> Any:
            return Cells(rows, shape, self.model(value, rows)) if isinstance(value, fx.Node) else value

        operands, options = list(map(operand, args)), {name: operand(value) for name, value in kwargs.items()}
        if _name(node) == "mul" and isinstance(operands[1], Cells):
            self.factors[node] = operands[0].model, operands[1].model
        return FORMULAS[_name(node)](*operands, **options).model.expand(rows.shrunk(shape))

    def _dot(self, rows: Rows, shape: tuple[int, ...], a: Tensor, b: Tensor) -> Tensor:
        """Σ a b over the last axis; the others are those of the result."""
        depth = a.shape[-1]
        return rows.emit(Opcode.dot, shape, np.hstack([rows.cells_of(v, shape, depth) for v in (a, b)]), depth=depth)

    def _reduce(self, rows: Rows, shape: tuple[int, ...], x: fx.Node, axes: Any, factors: Sequence[Tensor]) -> Tensor:
        whole = self.shape(x)
        axes = sorted(axis % len(whole) for axis in axes or ())
        if not axes or rows.axis(whole) in (None, *axes):
            raise Unfusable
        last = tuple(range(-len(axes), 0))
        return self._dot(
            rows,
            shape,
            *(v.expand(rows.shrunk(whole)).movedim(axes, last).reshape(*rows.shrunk(shape), -1) for v in factors),
        )

    def _sum(
        self, _: fx.Node, rows: Rows, shape: tuple[int, ...], x: fx.Node, axes: Any = None, *__: Any, **___: Any
    ) -> Tensor:
        factors = self.factors.get(x) if x in self.computed and self.computed[x].rows is rows else None
        return self._reduce(rows, shape, x, axes, factors or (self.model(x, rows), rows.splat(1.0, ())))

    def _norm(
        self,
        _: fx.Node,
        rows: Rows,
        shape: tuple[int, ...],
        x: fx.Node,
        order: float = 2,
        axes: Any = None,
        *__: Any,
        **___: Any,
    ) -> Tensor:
        if order != 2:
            raise Unfusable
        return Cells(rows, shape, self._reduce(rows, shape, x, axes, [self.model(x, rows)] * 2)).of(Opcode.root).model

    def _bmm(self, _: fx.Node, rows: Rows, shape: tuple[int, ...], a: fx.Node, b: fx.Node, *__: Any) -> Tensor:
        if self.shape(a)[-1] % rows.count == 0:
            raise Unfusable
        return self._dot(rows, shape, self.model(a, rows).unsqueeze(-2), self.model(b, rows).mT.unsqueeze(-3))

    def _linear(
        self,
        _: fx.Node,
        rows: Rows,
        shape: tuple[int, ...],
        x: fx.Node,
        packed: fx.Node,
        bias: Any,
        width: int,
        *__: Any,
    ) -> Tensor:
        if rows.axis(shape) != 0 or rows.axis(self.shape(x)) != 0:
            raise Unfusable
        operands = rows.cells_of(self.model(x, rows), self.shape(x)).reshape(-1, depth := self.shape(x)[1])
        matrix = self.tensor(packed)
        out = Cells(
            rows,
            shape,
            rows.emit(Opcode.product, shape, operands, width, depth=depth, tensor=rows.region.input(matrix)),
        )
        return (out if bias is None else out + Cells(rows, shape, self.model(bias, rows))).model

    def _scatter(
        self, rows: Rows, shape: tuple[int, ...], base: Any, axis: int, index: Any, values: Any, alpha: float = 1
    ) -> Computed:
        if (
            axis != 0
            or not _picks_rows(index, rows)
            or rows.axis(each := self.shape(values)) != 0
            or self.shape(base) != shape
        ):
            raise Unfusable
        cells = rows.cells_of((Cells(rows, each, self.model(values, rows)) * alpha).model, each).reshape(1, -1)
        start, picks = base.meta["fill"] if "fill" in base.meta else self.tensor(base), self.tensor(index)
        region = rows.region
        output = region.output(shape, start)
        region.instructions.append(
            Instruction(Opcode.accumulate, cells[:, :0], cells, shape[0], output, region.input(picks))
        )
        return Computed(rows, region, None, output)

    def finish(self, results: Any) -> fx.Graph:
        for rows in self.spaces:
            placed = [region for region in rows.regions if region.node is not None]
            schedule = Schedule(placed, rows.cells)
            for position, (region, program) in enumerate(zip(placed, schedule.programs, strict=True)):
                kernel = Kernel(region, *program, schedule.slots, self.dtype)
                assert region.node is not None
                if position == 0:
                    with self.graph.inserting_before(region.node):
                        saved = self.graph.call_function(saved_cells, (rows.count, schedule.slots, self.dtype))
                region.node.target, region.node.args = kernel, (saved, *kernel.sources)
        self.graph.output(results)
        return self.graph


def _picks_rows(index: Any, rows: Rows) -> bool:
    slot = index.meta["slot"]
    return slot.shape == (rows.count,) and slot.dtype == torch.int64 and not index.meta["volatile"]


_RULES: dict[str, Any] = {
    "sum": Builder._sum,
    "linalg_vector_norm": Builder._norm,
    "bmm": Builder._bmm,
    "mm": Builder._bmm,
    layers.linear.__name__: Builder._linear,
    "index_add": Builder._scatter,
}
