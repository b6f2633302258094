"""Lowers chains of pointwise ops and reductions to epilogues: of the layer before them, or by themselves."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...ops.nn import copies, layers
from ...ops.nn.epilogue import MOST_REGISTERS, NEVER, Instruction, Operand, encoded
from ...ops.nn.primitives import Primitive, Reduction
from ..emitter import FULL
from ..formulas import formula_of
from ..ir import Expr
from ..nodes import added, instead, is_tensor, meta_of, name_of, shape_of, stage, typed
from ..sizes import Dim, Inexact, Shape, magnitude, product, quotient, reshaped_strides
from ..views import EXPAND, PERMUTE, RESHAPE, dense_strides, memory_order

_FEWEST_CHANNELS = 8  # in the rows of a chain with no layer; torch is as fast on narrower ones
# Any other op gains nothing by itself.
_SLOW_IN_TORCH = "_safe_softmax", "var", "std", "gelu", "silu", "mish", "softplus"


class _Unfit(Exception):
    """The node can't join the chain."""


class _Member(NamedTuple):
    """A value of the chain, and how a tensor of its full width would view the chain's memory."""

    value: Any  # an `_Op`, or None for the layer's own result
    shape: Shape
    strides: list[Dim]
    wide: bool


class _Op(NamedTuple):
    opcode: int
    wide: bool
    inputs: tuple[Any, ...]  # each another op's position, None for the layer's result, a float, or a `_Read`


class _Read(NamedTuple):
    source: fx.Node
    shape: Shape  # as it is broadcast
    order: tuple[int, ...]
    operand: Operand

    @property
    def is_spread(self) -> bool:
        return product(self.shape) != product(shape_of(self.source))


_Value = tuple[Any, bool]  # an input of an `_Op`, and whether it is wide


def fuse_epilogues(graph: fx.Graph) -> None:
    position = {node: number for number, node in enumerate(graph.nodes)}
    taken: set[fx.Node] = set()
    for node in [node for node in graph.nodes if node.target in layers.LAYERS and typed(node)]:
        chain = _Chain(node.meta["channels"], taken)
        chain.members[node] = _Member(None, shape_of(node), list(meta_of(node).strides), True)
        if node.users and len(nodes := chain.longest(node, position)) > 1:
            chain.replace(nodes, position)
    for node in list(graph.nodes):
        if node in position and node not in taken and node.users and formula_of(node, torch.float32):
            _start_without_a_layer(node, position, taken)


def _start_without_a_layer(node: fx.Node, position: dict[fx.Node, int], taken: set[fx.Node]) -> None:
    """Its memory is laid out as that of its largest input, and the widest rows that work are taken."""
    largest = max(
        node.all_input_nodes, key=lambda source: (magnitude(product(shape_of(source))), "channels" in source.meta)
    )
    shape = max(shape_of(largest), shape_of(node), key=lambda shape: magnitude(product(shape)))
    order = memory_order(meta_of(largest)) if shape == shape_of(largest) else range(len(shape))
    strides = dense_strides(shape, order)
    widths = sorted({width for width in [product(shape), *strides] if isinstance(width, int)}, reverse=True)
    chains = []
    for channels in (width for width in widths if width >= _FEWEST_CHANNELS):
        chain = _Chain(channels, taken)
        with contextlib.suppress(_Unfit, Inexact):
            chain.members[node] = chain.lowered(node, _Member(None, shape, strides, True))
            chains.append((chain.longest(node, position), chain))
    if chains:
        nodes, chain = max(chains, key=lambda pair: (len(pair[0]), -pair[1].copied))
        fewest = 1 if name_of(node) in _SLOW_IN_TORCH else 2
        if sum(member.target not in (RESHAPE, PERMUTE) for member in nodes) >= fewest:
            chain.replace(nodes, position)


class _Chain:
    def __init__(self, channels: int, taken: set[fx.Node]) -> None:
        self.channels = channels
        self.taken = taken
        self.members: dict[fx.Node, _Member] = {}
        self.ops: list[_Op] = []
        self.copied = 0  # values of operands that have to be spread

    def longest(self, first: fx.Node, position: dict[fx.Node, int]) -> list[fx.Node]:
        """The most nodes from `first` on, of which only the last is used elsewhere."""
        best: list[fx.Node] = []
        waiting: set[fx.Node] = set()
        node = first
        while True:
            waiting.update(node.users)
            last = self.members[node]
            if last.wide and waiting == set(node.users) and self._is_closed(node) and typed(node):
                best = list(self.members)
            if not waiting or not waiting <= position.keys() or len(self.ops) > MOST_REGISTERS // 3:
                return best
            node = min(waiting, key=position.__getitem__)
            waiting.remove(node)
            try:
                if node in self.taken or stage(node) != stage(first):  # work is not dragged into a later stage
                    raise _Unfit
                self.members[node] = self._joined(node)
            except (_Unfit, Inexact):
                return best

    def _is_closed(self, last: fx.Node) -> bool:
        return all(user in self.members for node in self.members if node is not last for user in node.users)

    def _joined(self, node: Any) -> _Member:
        known = [self.members[source] for source in node.all_input_nodes if source in self.members]
        first = known[0]
        if node.target is PERMUTE:
            order = node.args[1]
            shape = tuple(first.shape[axis] for axis in order)
            return first._replace(shape=shape, strides=[first.strides[axis] for axis in order])
        if node.target is RESHAPE and first.wide:
            strides = reshaped_strides(first.shape, first.strides, shape_of(node))
            return first._replace(shape=shape_of(node), strides=strides)
        if node.target is RESHAPE and shape_of(node) == self._narrowed(first):  # as after a mean without keepdim
            return first
        if any(_layout(member) != _layout(first) for member in known):
            raise _Unfit
        return self.lowered(node, first)

    def _narrowed(self, like: _Member) -> Shape:
        inside = self._channel_axes(like)
        return tuple(1 if axis in inside else size for axis, size in enumerate(like.shape))

    def _channel_axes(self, like: _Member) -> list[int]:
        axes = [a for a, size in enumerate(like.shape) if size != 1 and magnitude(like.strides[a]) < self.channels]
        if product([like.shape[axis] for axis in axes]) != self.channels:
            raise _Unfit
        return axes

    def lowered(self, node: fx.Node, like: _Member) -> _Member:
        root = formula_of(node, torch.float32)
        if root is None:
            raise _Unfit
        inlined = [source for source in node.all_input_nodes if self._may_inline(source, node, like)]
        value, wide = self._lower(root, like, {}, inlined)
        if root.shape != (like.shape if wide else self._narrowed(like)) or (wide and shape_of(node) != like.shape):
            raise _Unfit
        return like._replace(value=value, wide=wide)

    def _may_inline(self, source: fx.Node, user: fx.Node, like: _Member) -> bool:
        """Whether an operand that only `user` needs is better computed here than written and read again."""
        alone = len(source.users) == 1 and source not in self.members and source not in self.taken
        room = len(self.ops) < MOST_REGISTERS // 6
        return alone and room and stage(source) == stage(user) and shape_of(source) == like.shape

    def _lower(self, expr: Any, like: _Member, known: dict[Expr, _Value], inlined: Sequence[fx.Node]) -> _Value:
        if not isinstance(expr, Expr):
            return expr, False
        if expr in known:
            return known[expr]
        if expr.op is None:
            known[expr] = (expr.source in inlined and self._inlined(expr.source, like)) or self._leaf(expr.source, like)
            return known[expr]
        inputs, widths = zip(*(self._lower(operand, like, known, inlined) for operand in expr.operands), strict=True)
        reduces = isinstance(expr.op, Reduction)
        whole: Any = expr.operands[0]
        if reduces and not (widths[0] and whole.shape == like.shape and expr.shape == self._narrowed(like)):
            raise _Unfit
        self.ops.append(_Op(expr.op, any(widths) and not reduces, inputs))
        known[expr] = len(self.ops) - 1, self.ops[-1].wide
        return known[expr]

    def _inlined(self, source: Any, like: _Member) -> _Value | None:
        formula = formula_of(source, torch.float32)
        if formula is None or formula.shape != like.shape or any(s in self.members for s in source.all_input_nodes):
            return None
        with contextlib.suppress(_Unfit):
            return self._lower(formula, like, {}, ())
        return None

    def _leaf(self, source: Any, like: _Member) -> _Value:
        if source in self.members:
            member = self.members[source]
            if not member.wide and shape_of(source) != self._narrowed(member):
                raise _Unfit
            return member.value, member.wide
        if source.target is FULL and isinstance(source.args[1], int | float):
            return float(source.args[1]), False
        read = self._read(_unexpanded(source), like) or self._read(source, like)
        if read is None:
            raise _Unfit
        self.copied += magnitude(product(read.shape)) if read.is_spread else 0
        return read, read.operand.wide

    def _read(self, source: fx.Node, like: _Member) -> _Read | None:
        """Pair the chain's rows with those of `source`, if it is broadcast in a way that an operand can express."""
        _, shape, strides, _ = like
        own = (1,) * (len(shape) - len(shape_of(source))) + shape_of(source)
        if not typed(source) or len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own, shape, strict=True)):
            return None
        order = tuple(sorted(range(len(shape)), key=lambda axis: -magnitude(strides[axis])))
        if own == shape:
            return _Read(source, own, order, Operand(1, NEVER, True))
        # It has to vary along one unbroken run of the rows' axes. If it varies along some channels, it is spread.
        inside = self._channel_axes(like)
        rows = [axis for axis in order if own[axis] != 1 and axis not in inside]
        wide = any(own[axis] != 1 for axis in inside)
        spread = tuple(shape[axis] if wide and axis in inside else size for axis, size in enumerate(own))
        unbroken = all(strides[outer] == strides[inner] * shape[inner] for outer, inner in itertools.pairwise(rows))
        if not unbroken or spread == shape:
            return None
        repeat = quotient(strides[rows[-1]], self.channels) if rows else NEVER
        period = product([shape[axis] for axis in rows])
        if rows and strides[rows[0]] * shape[rows[0]] == product(shape):
            period = NEVER
        if not (isinstance(repeat, int) and isinstance(period, int)):
            return None
        return _Read(source, spread, order, Operand(repeat, period, wide))

    def replace(self, nodes: list[Any], position: dict[fx.Node, int]) -> None:
        """Put one kernel in the place of the last node."""
        first = nodes[0]
        last = nodes[-1]
        member = self.members[last]
        reads, code = _assemble(self.ops, member.value, has_layer=first.target in layers.LAYERS)
        with last.graph.inserting_before(last):
            result = (list(member.shape), list(member.strides), code, [_operand(last, read) for read in reads])
            if first.target in layers.LAYERS:
                fused = instead(last, first.target, result, *first.args[1:])
            elif reads:
                fused = instead(last, layers.pointwise, result, self.channels)
            else:
                return
        fused.meta["tensor"] = meta_of(last)._replace(strides=tuple(member.strides))
        fused.meta["channels"] = self.channels
        position[fused] = position[last]
        last.replace_all_uses_with(fused)
        self.taken.update([*nodes, fused])
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in nodes)
        for node in [*reversed(nodes), *sources]:
            if node.op == "call_function" and not node.users and not node.meta.get("effect"):
                node.graph.erase_node(node)


def _layout(member: _Member) -> list[tuple[int, Dim, Dim]]:
    return [(axis, size, member.strides[axis]) for axis, size in enumerate(member.shape) if size != 1]


def _unexpanded(node: Any) -> fx.Node:
    """The smallest tensor that broadcasts to `node`. A row of the time's table is such a one, behind views."""
    if node.target is EXPAND:
        return node.args[0]
    if node.target is RESHAPE and (source := _unexpanded(node.args[0])) is not node.args[0]:
        rows, *rest = shape_of(node)
        if is_tensor(source) and shape_of(node.args[0]) == (rows, *shape_of(source)[1:]):
            with node.graph.inserting_before(node):
                return added(node, RESHAPE, source, [1, *rest], shape=[1, *rest])
    return node


def _operand(node: fx.Node, read: _Read) -> fx.Node:
    varying = [axis for axis in read.order if read.shape[axis] != 1]
    if varying == sorted(varying) and not read.is_spread:
        return read.source
    return added(node, _permuted, read.source, list(read.shape), list(read.order))


def _permuted(operand: Tensor, shape: list[int], order: list[int]) -> Tensor:
    return copies.contiguous(operand.expand(shape).permute(order))


def _assemble(ops: Sequence[_Op], result: Any, has_layer: bool) -> tuple[list[_Read], Tensor | None]:
    """Give the ops that lead to `result` their registers."""
    if result is None:
        return [], None
    if type(result) is not int:
        ops = [_Op(Primitive.copy, True, (result,))]
        result = 0
    needed = {result}
    last_use: dict[Any, int] = {}
    for number in range(result, -1, -1):
        for value in ops[number].inputs if number in needed else ():
            if type(value) is int or value is None:
                needed.add(value)
                last_use.setdefault(value, number)
    numbers = sorted(needed - {None})
    inputs = [value for number in numbers for value in ops[number].inputs]
    reads = list(dict.fromkeys(value for value in inputs if isinstance(value, _Read)))
    constants = list(dict.fromkeys(value for value in inputs if type(value) is float))

    fresh = itertools.count(1 + len(reads) + len(constants))
    free: dict[bool, list[int]] = {True: [] if None in needed and has_layer else [0], False: []}
    registers: dict[Any, int] = {None: 0}
    instructions = []

    def register(value: Any) -> int:
        if isinstance(value, _Read):
            return 1 + reads.index(value)
        return 1 + len(reads) + constants.index(value) if type(value) is float else registers[value]

    for number in numbers:
        opcode, wide, values = ops[number]
        sources = list(map(register, values))
        for value in {value for value in values if type(value) is int or value is None}:
            if last_use[value] == number:
                free[value is None or ops[value].wide].append(registers[value])
        free[wide].sort(reverse=True)
        registers[number] = 0 if number == result else free[wide].pop() if free[wide] else next(fresh)
        instructions.append(Instruction(opcode, wide, registers[number], sources))
    if next(fresh) > MOST_REGISTERS:
        raise OverflowError("an epilogue needs too many registers")
    return reads, encoded([read.operand for read in reads], constants, instructions)
