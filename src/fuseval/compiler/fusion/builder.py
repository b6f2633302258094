"""Walks a graph in order, and moves each node that treats rows one by one into a row program."""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from ...ops.nn import layers
from ...ops.nn.primitives import Primitive, Reduction
from ...ops.nn.row_program import Instruction, Opcode, compressed, saved_registers
from ..emitter import FULL
from ..formulas import formula_of
from ..ir import Expr
from ..nodes import Role, arguments_of, is_tensor, meta_of, name_of, shape_of, stage
from ..normal_forms import INDEX_ADD, INDEX_SELECT
from ..sizes import Shape, Size, is_static, row_axis
from .ordering import scatters_together
from .regions import Region, RowProgram
from .registers import RegisterMap, Space, Unfusable, map_of, outer, registers_of, shrunk, symbol_of
from .schedule import Schedule

_WIDEST_PANEL = 1024  # columns of a product that are computed together. More would leave the cache before their use


class Computed(NamedTuple):
    space: Space
    region: Region
    layout: RegisterMap | None  # None for the result of a scatter, which is whole only when its region ends
    output: int | None = None


def fuse_rows(graph: fx.Graph) -> fx.Graph:
    """An equivalent graph, in which the step's work along each size is fused."""
    dtypes = {meta_of(node).dtype for node in graph.nodes if is_tensor(node) and stage(node) == Role.STATE}
    # A program has one dtype. NequIP and Allegro take their geometry in float64, and go on in float32.
    for dtype in (torch.float32, torch.float64):
        graph = _fused(graph, dtype) if dtype in dtypes else graph
    return graph


def _fused(graph: fx.Graph, dtype: torch.dtype) -> fx.Graph:
    builder = _Builder(dtype)
    for node in scatters_together(graph):
        if node.op == "output":
            results = fx.map_arg(node.args[0], builder.tensor)
        elif node.op == "placeholder" or not (_is_lazy(node) or builder.absorb(node)):
            builder.tensor(node)
        elif name_of(node) in _REARRANGEMENTS and not builder.in_registers.isdisjoint(node.all_input_nodes):
            builder.in_registers.add(node)
    return builder.finish(results)


def _is_lazy(node: fx.Node) -> bool:
    """Rearrangements, gathers and constants are not computed, but looked through by whatever uses them."""
    return name_of(node) in _REARRANGEMENTS or node.target in (INDEX_SELECT, FULL)


class _Builder:
    def __init__(self, dtype: torch.dtype) -> None:
        self.graph = fx.Graph()
        self.dtype = dtype
        self.spaces: dict[int, Space] = {}
        self.tensors: dict[fx.Node, fx.Node] = {}  # the old graph's values that exist as tensors in the new
        self.computed: dict[fx.Node, Computed] = {}
        self.in_registers: set[fx.Node] = set()  # programs' results, and rearrangements of them
        self.arranged: dict[fx.Node, RegisterMap | None] = {}  # rearrangements; None for one that has to be read
        self.factors: dict[fx.Node, list[RegisterMap]] = {}  # of products, so that a sum of one is a dot
        self.matrices: dict[tuple[fx.Node, bool], list[fx.Node]] = {}  # weights or their transposes, compressed

    def space(self, shape: Shape) -> Space:
        if (symbol := symbol_of(shape)) is None:
            raise Unfusable
        return self.spaces.setdefault(symbol, Space(symbol))

    def shape(self, node: Any) -> Shape:
        """The shape of a value that is boolean or has the programs' dtype."""
        if not is_tensor(node) or meta_of(node).dtype not in (self.dtype, torch.bool):
            raise Unfusable
        return shape_of(node)

    def _add(self, target: Any, *args: Any, role: Role = Role.STATE) -> fx.Node:
        node = self.graph.call_function(target, args)
        node.meta["role"] = role.value
        return node

    def tensor(self, node: fx.Node) -> fx.Node:
        """The node of the new graph that holds this value whole. It ends the region that computes the value."""
        if node in self.tensors:
            return self.tensors[node]
        if node not in self.computed and self._is_copy(node):
            with contextlib.suppress(Unfusable):
                space = self.space(self.shape(node))
                layout = self._rearranged(node, space)
                registers_of(layout, shape_of(node))  # raises if the copy mixes rows
                self.computed[node] = Computed(space, space.region, layout)
        if node in self.computed:
            self.tensors[node] = self._written(node)
        else:
            sources = {source: self.tensor(source) for source in node.all_input_nodes}
            self.tensors[node] = self.graph.node_copy(node, sources.__getitem__)
        return self.tensors[node]

    def _is_copy(self, node: Any) -> bool:
        """Whether torch would copy a program's results to arrange them like this. The program writes that faster."""
        source = node.all_input_nodes[0] if node.all_input_nodes else None
        transposes = name_of(node) == "permute" and source not in self.tensors
        return (transposes or name_of(node) in _COPIES) and node in self.in_registers

    def _written(self, node: fx.Node) -> fx.Node:
        space, region, layout, output = self.computed[node]
        if layout is not None:
            if name_of(node) in _REARRANGEMENTS and region.node is not None:
                region = space.region
            registers = registers_of(layout, shape_of(node)).reshape(outer(shape_of(node)), -1)
            output = region.output(shape_of(node))
            region.instructions.append(Instruction(Opcode.write, registers[:, :0], registers, tensor=output))
        region.node = region.node or self._add(list)  # filled in by `finish`
        value = self._add(operator.getitem, region.node, output)
        value = self._add(Tensor.bool, value) if meta_of(node).dtype == torch.bool else value
        value.meta["tensor"] = meta_of(node)
        return value

    def layout(self, node: fx.Node, space: Space) -> RegisterMap:
        """The value as an arrangement of registers."""
        computed = self.computed.get(node)
        if computed and computed.space is space and computed.layout is not None:
            return computed.layout
        shape = self.shape(node)
        static = is_static(shape)
        if not static and symbol_of(shape) != space.symbol:
            raise Unfusable
        if node.target is FULL and isinstance(node.args[1], int | float):
            return np.broadcast_to(space.number(node.args[1]), shrunk(shape))
        if static:
            return space.splat(self.tensor(node), shrunk(shape))
        if name_of(node) in _REARRANGEMENTS and node not in self.arranged:
            self.arranged[node] = None
            with contextlib.suppress(Unfusable):
                self.arranged[node] = self._rearranged(node, space)
        if (arranged := self.arranged.get(node)) is not None:
            return arranged
        if node not in space.region.reads:
            layout = self._read(node, space, shape)
            space.region.reads[node] = layout
        return space.region.reads[node]

    def _rearranged(self, node: Any, space: Space) -> RegisterMap:
        name = name_of(node)
        shape = shape_of(node)
        sources = node.all_input_nodes
        if name in ("reshape", "expand"):
            options: list[Any] = [shrunk(shape)]
        else:
            options = list(arguments_of(node).values())[2 if name.endswith("scatter") else 1 :]
            # An axis that loses rows, or gains some, is no longer one of these rows.
            axis = options[0] % len(shape_of(sources[0]) or [0]) if name not in ("permute", "stack") else None
            if axis is not None and axis == row_axis(shape_of(sources[0])):
                raise Unfusable
        if name != "expand" and any(symbol_of(shape_of(source)) != space.symbol for source in sources):
            raise Unfusable
        tensors = fx.map_arg(node.args[: len(node.args) if name.endswith("scatter") else 1][:2], self._layouts(space))
        return _REARRANGEMENTS[name](*tensors, *options)

    def _layouts(self, space: Space) -> Callable[[fx.Node], Any]:
        return lambda source: self.layout(source, space)

    def _read(self, node: Any, space: Space, shape: Shape) -> RegisterMap:
        gathers = node.target is INDEX_SELECT and node.args[1] == 0 and _picks_rows(node.args[2])
        whole = self.tensor(node.args[0] if gathers else node)
        picks = self.tensor(node.args[2]) if gathers else None
        details = {"tensor": space.region.input(whole), "index": space.region.input(picks) if picks else -1}
        width = math.prod(shrunk(shape)) // 2 // outer(shape)
        return space.emit(Opcode.read, shape, np.empty((outer(shape), 0), np.int32), width, **details)

    def absorb(self, node: Any) -> bool:
        """Compute the node in a row program, if it can be."""
        if stage(node) != Role.STATE:
            return False
        with contextlib.suppress(Unfusable):
            shape = self.shape(node)
            if node.target is INDEX_ADD:
                self.computed[node] = self._scatter(shape, *node.args, **node.kwargs)
                return True
            space = self.space(shape)
            if node.target is layers.linear:
                layout = self._linear(space, shape, *node.args[1:])
            elif name_of(node) in ("mm", "bmm"):
                layout = self._product(space, shape, *node.args)
            elif expr := formula_of(node, self.dtype):
                layout = self._formula(node, expr, space)
            else:
                return False
            self.computed[node] = Computed(space, space.region, layout)
            self.in_registers.add(node)
            return True
        return False

    def _formula(self, node: fx.Node, root: Expr, space: Space) -> RegisterMap:
        known: dict[Expr, RegisterMap] = {}

        def lower(expr: Any) -> RegisterMap:
            if not isinstance(expr, Expr):
                return space.number(expr)
            if expr not in known:
                known[expr] = self.layout(expr.source, space) if expr.source else compute(expr)
            return known[expr]

        def compute(expr: Any) -> RegisterMap:
            if isinstance(expr.op, Reduction):
                return self._reduce(space, expr, factors(expr.operands[0]) if expr.op is Reduction.sum else None, lower)
            # What is the same in all rows is computed in each.
            shape = root.shape if is_static(expr.shape) else expr.shape
            return space.apply(expr.op, shape, list(map(lower, expr.operands)))

        def factors(expr: Expr) -> list[RegisterMap]:
            if expr.op is Primitive.mul:
                return list(map(lower, expr.operands))
            return self.factors.get(expr.source) or [lower(expr), space.number(1)]  # type: ignore[arg-type]

        if any(not is_static(shape_of(s)) and symbol_of(shape_of(s)) != space.symbol for s in node.all_input_nodes):
            raise Unfusable
        layout = np.broadcast_to(lower(root), shrunk(root.shape)).reshape(shrunk(shape_of(node)))
        if root.op is Primitive.mul:
            self.factors[node] = factors(root)
        return layout

    def _reduce(self, space: Space, expr: Any, factors: list[RegisterMap] | None, lower: Any) -> RegisterMap:
        (operand,) = expr.operands
        last = range(-len(expr.axes), 0)

        def terms(layout: RegisterMap) -> RegisterMap:
            whole = np.broadcast_to(layout, shrunk(operand.shape))
            return np.moveaxis(whole, expr.axes, last).reshape(*shrunk(expr.shape), -1)

        if factors:
            return space.dot(expr.shape, *map(terms, factors))
        left = terms(lower(operand))
        while (count := left.shape[-1]) > 1:  # the halves overlap if the count is odd
            half = -(-count // 2)
            left = space.apply(Primitive.maximum, (*expr.shape, half), [left[..., :half], left[..., -half:]])
        return left[..., 0]

    def _product(self, space: Space, shape: Shape, a: Any, b: Any) -> RegisterMap:
        if not is_static(self.shape(a)[-1:]):
            raise Unfusable
        if stage(b) == Role.WEIGHTS and is_static(shape[:-2]):
            return map_of(self._times_weights(space, self._rows(space, a), b), shape)
        if stage(a) == Role.WEIGHTS and is_static(shape[:-1]):
            columns = self._rows(space, b).swapaxes(1, 2)
            return map_of(self._times_weights(space, columns, a, transposed=True).swapaxes(1, 2), shape)
        return space.dot(
            shape, self.layout(a, space)[..., None, :], self.layout(b, space).swapaxes(-1, -2)[..., None, :, :]
        )

    def _linear(self, space: Space, shape: Shape, x: fx.Node, packed: fx.Node, bias: Any, width: int) -> RegisterMap:
        if packed.target is not layers.pack:
            raise Unfusable
        layout = map_of(self._times_weights(space, self._rows(space, x), packed.args[0]), shape)
        return layout if bias is None else space.apply(Primitive.add, shape, [layout, self.layout(bias, space)])

    def _rows(self, space: Space, factor: fx.Node) -> np.ndarray:
        """The registers of a product's factor, as `(matrices, rows, columns)`."""
        shape = self.shape(factor)
        last_two = [size.factor if isinstance(size, Size) else size for size in shape[-2:]]
        return registers_of(self.layout(factor, space), shape).reshape(-1, *last_two)

    def _times_weights(self, space: Space, operands: np.ndarray, weights: Any, transposed: bool = False) -> np.ndarray:
        width = self.shape(weights)[-2 if transposed else -1]
        panel = width if width <= _WIDEST_PANEL else _WIDEST_PANEL
        if (weights, transposed) not in self.matrices:
            matrices = self.tensor(weights)
            if transposed:
                matrices = self._add(Tensor.transpose, matrices, -1, -2, role=Role.WEIGHTS)
            pair = self._add(compressed, matrices, panel, role=Role.WEIGHTS)
            self.matrices[weights, transposed] = [
                self._add(operator.getitem, pair, n, role=Role.WEIGHTS) for n in (0, 1)
            ]
        index, values = self.matrices[weights, transposed]
        return space.product(operands, index, values, width, panel)

    def _scatter(self, shape: Shape, base: Any, axis: int, index: Any, values: Any, alpha: float = 1) -> Computed:
        each = self.shape(values)
        space = self.space(each)
        if axis != 0 or not _picks_rows(index) or meta_of(values).dtype != self.dtype or isinstance(alpha, fx.Node):
            raise Unfusable
        layout = self.layout(values, space)
        layout = layout if alpha == 1 else space.apply(Primitive.mul, each, [layout, space.number(alpha)])
        registers = registers_of(layout, each).reshape(1, -1)
        filled = base.target is FULL and isinstance(base.args[1], int | float)
        start = float(base.args[1]) if filled else self.tensor(base)
        picks = self.tensor(index)
        region = space.region
        output = region.output(shape, start)
        region.instructions.append(
            Instruction(Opcode.accumulate, registers[:, :0], registers, tensor=output, index=region.input(picks))
        )
        return Computed(space, region, None, output)

    def finish(self, results: Any) -> fx.Graph:
        for space in self.spaces.values():
            placed = [region for region in space.regions if region.node is not None]
            schedule = Schedule(placed, space.registers)
            rows: Any = Size(1, (space.symbol,))
            saved = None
            for region, program in zip(placed, schedule.programs, strict=True):
                assert region.node is not None
                with self.graph.inserting_before(region.node):
                    saved = saved or self._add(saved_registers, rows, schedule.slots, self.dtype)
                kernel = RowProgram(region, *program, schedule.slots, self.dtype)
                region.node.target = kernel
                region.node.args = (saved, rows, *kernel.sources)
        self.graph.output(results).meta["role"] = Role.STATE.value
        return self.graph


def _picks_rows(index: Any) -> bool:
    (size,) = shape_of(index) or (0,)
    return isinstance(size, Size) and size == Size(1, size.symbols[:1]) and meta_of(index).dtype == torch.int64


def _along(axis: int, key: Any, layout: RegisterMap) -> tuple[Any, ...]:
    if any(isinstance(part, Size) for part in ((key.start, key.stop) if isinstance(key, slice) else (key,))):
        raise Unfusable
    return (*[slice(None)] * (axis % layout.ndim), key)


def _replaced(whole: RegisterMap, part: RegisterMap, axis: int, key: Any) -> RegisterMap:
    layout = whole.copy()
    layout[_along(axis, key, whole)] = part
    return layout


# The ops that only move values about, on register maps.
_REARRANGEMENTS: dict[str, Callable[..., RegisterMap]] = {
    "reshape": np.reshape,
    "expand": np.broadcast_to,
    "permute": np.transpose,
    "slice": lambda layout, axis, *span: layout[_along(axis, slice(*span), layout)],
    "select": lambda layout, axis, index: layout[_along(axis, index, layout)],
    "cat": np.concatenate,
    "stack": np.stack,
    "slice_scatter": lambda whole, part, axis, *span: _replaced(whole, part, axis, slice(*span)),
    "select_scatter": _replaced,
}
_COPIES = "cat", "stack", "slice_scatter", "select_scatter"
