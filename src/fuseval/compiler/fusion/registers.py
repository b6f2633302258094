"""Tensors as arrangements of registers.

A tensor with a row for each edge is stood for by a *register map*: an integer array of the same shape, but with two
rows. Each entry names a register: `2 * register + row`, or `-register` for one that is the same in all rows. A view
or a concatenation is applied to the map, and costs nothing at run time. Register 0 is zero.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops.nn.primitives import Primitive
from ...ops.nn.row_program import Instruction, Opcode
from ..sizes import Shape, Size, row_axis
from .regions import Region

MOST_REGISTERS = 1 << 18  # in one tensor. MACE's symmetric contraction has up to 164,000 for each atom
_MOST_CONSTANTS = 1 << 15  # in one tensor. Each is set anew for each tile
_MOST_TERMS = 1 << 20  # of the sums in one instruction

RegisterMap = np.ndarray
ZERO: RegisterMap = np.zeros((), np.int32)


class Unfusable(Exception):
    """The node is left to torch."""


def symbol_of(shape: Shape) -> int | None:
    """The size along which a tensor can be fused."""
    axis = row_axis(shape)
    if axis is None or not 0 < math.prod(shrunk(shape)) <= 2 * MOST_REGISTERS:
        return None
    return shape[axis].symbols[0]


def shrunk(shape: Shape) -> list[int]:
    """The shape of a tensor's register map."""
    return [2 * size.factor if isinstance(size, Size) else size for size in shape]


def outer(shape: Shape) -> int:
    """`a`, for a tensor that is laid out as `(a, rows, b)`."""
    if (axis := row_axis(shape)) is None:
        raise Unfusable
    return math.prod(shape[:axis])


def registers_of(layout: RegisterMap, shape: Shape, depth: int | None = None) -> np.ndarray:
    """`(registers, depth)`: what one row of a result of `shape` takes from a map, which may have a last axis more."""
    extent = (*shrunk(shape), *([depth] if depth else []))
    if math.prod(extent) > _MOST_TERMS:
        raise Unfusable
    rows = (layout if layout.shape == extent else np.broadcast_to(layout, extent)).reshape(outer(shape), 2, -1)
    first = rows[:, 0]
    own = first > 0
    if (rows[:, 1] != first + own).any() or (first & own).any():
        raise Unfusable  # it would take values from other rows
    return np.where(own, first >> 1, -first).reshape(-1, depth or 1)


def map_of(registers: np.ndarray, shape: Shape) -> RegisterMap:
    return (2 * registers.reshape(outer(shape), 1, -1) + _ROWS).reshape(shrunk(shape))


_ROWS = np.array([[0], [1]], np.int32)


class Space:
    """The registers and the programs over the rows of one size."""

    def __init__(self, symbol: int) -> None:
        self.symbol = symbol
        self.registers = 1
        self.regions: list[Region] = []

    @property
    def region(self) -> Region:
        """The one that takes new instructions."""
        if not self.regions or self.regions[-1].node is not None:
            self.regions.append(Region())
        return self.regions[-1]

    def new(self, count: int) -> np.ndarray:
        self.registers += count
        return np.arange(self.registers - count, self.registers, dtype=np.int32)

    def emit(self, opcode: int, shape: Shape, operands: np.ndarray, width: int = 1, **details: Any) -> RegisterMap:
        """Add an instruction with `width` results for each row of `operands`, and return their map."""
        results = self.new(len(operands) * width).reshape(-1, width)
        self.region.instructions.append(Instruction(opcode, results, operands, **details))
        return map_of(results, shape)

    def apply(self, primitive: Primitive, shape: Shape, maps: Sequence[RegisterMap]) -> RegisterMap:
        operands = np.concatenate([registers_of(layout, shape) for layout in maps], 1)
        if primitive is Primitive.add and not operands.all(1).any():  # gradients of slices are padded with zeros
            return np.broadcast_to(maps[0] + maps[1], shrunk(shape))
        return self.emit(primitive, shape, operands)

    def dot(self, shape: Shape, a: RegisterMap, b: RegisterMap) -> RegisterMap:
        """Σ a b over the last axis; the others are those of the result."""
        depth = a.shape[-1]
        operands = np.concatenate([registers_of(layout, shape, depth) for layout in (a, b)], 1)
        return self.emit(Opcode.dot, shape, operands, depth=depth)

    def product(self, operands: np.ndarray, index: Any, values: Any, width: int, panel: int) -> np.ndarray:
        """The `(matrices, rows, width)` registers of `(matrices, rows, depth)` ones times `compressed` matrices."""
        matrices, rows, depth = operands.shape
        panels = -(-width // panel)
        results = self.new(matrices * rows * panels * panel)
        numbers = np.arange(matrices * panels).reshape(matrices, 1, panels).repeat(rows, 1).ravel()
        tensors = {"index": self.region.input(index), "tensor": self.region.input(values)}
        repeated = operands.reshape(-1, depth).repeat(panels, 0)
        instruction = Instruction(
            Opcode.product, results.reshape(-1, panel), repeated, depth, places=numbers, **tensors
        )
        self.region.instructions.append(instruction)
        return results.reshape(matrices, rows, -1)[..., :width]

    def number(self, value: float) -> RegisterMap:
        return self.splat(float(value), ()) if value else ZERO

    def splat(self, source: Any, shape: Sequence[int]) -> RegisterMap:
        """The map of a tensor, or of a number, that is the same for all rows."""
        region = self.region
        count = math.prod(shape)
        if not 0 < count <= _MOST_CONSTANTS:
            raise Unfusable
        if source not in region.splats:
            registers = self.new(count)[:, None]
            tensor = region.input(source)
            region.instructions.append(
                Instruction(Opcode.splat, registers, registers[:, :0], tensor=tensor, places=np.arange(count))
            )
            region.splats[source] = -registers.reshape(shape)
        return region.splats[source]
