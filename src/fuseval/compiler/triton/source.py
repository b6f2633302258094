"""Writes the Triton kernel of a region."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from ...ops.nn.primitives import Primitive, Reduction
from ..emitter import FULL
from ..ir import Expr, Operand
from ..nodes import meta_of, shape_of
from ..sizes import Dim, Shape, Size, product
from .formulas import Concatenated, Gathered, Scattered, Summed, Viewed
from .regions import Region

_CODE = {
    Primitive.copy: "{0}",
    Primitive.add: "{0} + {1}",
    Primitive.sub: "{0} - {1}",
    Primitive.mul: "{0} * {1}",
    Primitive.div: "{0} / {1}",
    Primitive.fma: "{0} * {1} + {2}",
    Primitive.greater: "({0} > {1}).to(tl.float32)",
    Primitive.at_least: "({0} >= {1}).to(tl.float32)",
    Primitive.equal: "({0} == {1}).to(tl.float32)",
    Primitive.choose: "tl.where({0} != 0, {1}, {2})",
    Primitive.maximum: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    Primitive.minimum: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    Primitive.sqrt: "tl.sqrt_rn({0})",
    Primitive.exp: "tl.exp({0})",
    Primitive.log: "tl.log({0})",
    Primitive.log1p: "log1p({0})",
    Primitive.sin: "tl.sin({0})",
    Primitive.cos: "tl.cos({0})",
    Primitive.tanh: "tanh({0})",
    Primitive.sigmoid: "1 / (1 + tl.exp(-{0}))",
    Primitive.silu: "{0} / (1 + tl.exp(-{0}))",
    Primitive.normal_cdf: "normal_cdf({0})",
    Primitive.gelu: "{0} * normal_cdf({0})",
    Reduction.sum: "row_sum({0}, inside)",
    Reduction.max: "row_max({0}, inside)",
}

Position = tuple[str, str]  # the variables with the elements' positions in a dense tensor, and with which of them exist


class Source:
    """The kernel's `text`. It takes the outputs, the `tensors`, their strides, the `sizes`, and the number of rows.

    An index outside its axis reads and writes nothing out of bounds, and gives NaN.
    """

    def __init__(self, region: Region, outputs: Sequence[fx.Node]) -> None:
        self.region = region
        self.outputs = outputs
        self.tensors: list[fx.Node] = []
        self.sizes: list[Size] = []
        self._lines: list[str] = []
        self._variables: dict[str, str] = {}  # by their code
        self._values: dict[tuple[Expr, Position], str] = {}
        for number, node in enumerate(outputs):
            self._store(f"out{number}", node)
        parameters = [
            *(f"out{number}" for number in range(len(outputs))),
            *(f"in{number}" for number in range(len(self.tensors))),
            *(f"stride{n}_{axis}" for n, node in enumerate(self.tensors) for axis in range(len(shape_of(node)))),
            *(f"size{number}" for number in range(len(self.sizes))),
            "rows",
            *(f"{name}: tl.constexpr" for name in ("ROWS", "COLUMNS", "INDEX")),
        ]
        width = region.width or 1
        start = [
            "row = tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]",
            "column = tl.arange(0, COLUMNS)[None, :]",
            "row_inside = row < rows",
            f"at = row * {width} + column",
            f"inside = row_inside & (column < {width})",
        ]
        self.text = "\n    ".join([f"def kernel({', '.join(parameters)}):", *start, *self._lines]) + "\n"

    def _let(self, code: str) -> str:
        if code not in self._variables:
            self._variables[code] = f"v{len(self._variables)}"
            self._lines.append(f"{self._variables[code]} = {code}")
        return self._variables[code]

    def _size(self, size: Dim) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in self.sizes:
            self.sizes.append(size)
        return f"size{self.sizes.index(size)}"

    def _sweep(self, shape: Shape) -> Position:
        return ("at", "inside") if product(shape) == self.region.size else ("row", "row_inside")

    def _coordinates(self, at: str, shape: Shape) -> list[str | None]:
        """None for an axis of length one."""
        coordinates: list[str | None] = []
        for axis, length in enumerate(shape):
            inner = product(shape[axis + 1 :])
            code = at if inner == 1 else f"{at} // {self._size(inner)}"
            if product(shape[:axis]) != 1:
                code += f" % {self._size(length)}"
            coordinates.append(None if length == 1 else self._let(code))
        return coordinates

    def _offset(self, coordinates: Sequence[str | None], strides: Sequence[str], inside: str) -> str:
        terms = [f"{at} * {stride}" for at, stride in zip(coordinates, strides, strict=True) if at]
        return self._let(" + ".join(terms) or f"tl.zeros({inside}.shape, INDEX)")

    def _dense_offset(self, coordinates: Sequence[str | None], shape: Shape, inside: str) -> str:
        return self._offset(coordinates, [self._size(product(shape[a + 1 :])) for a in range(len(shape))], inside)

    def _constant(self, value: Any) -> str:
        with np.errstate(over="ignore"):
            return self._let(f"tl.full([1, 1], float('{float(np.float32(value))}'), tl.float32)")

    def _load(self, node: Any, coordinates: Sequence[str | None], inside: str) -> str:
        if node not in self.tensors:
            self.tensors.append(node)
        number = self.tensors.index(node)
        offset = self._offset(coordinates, [f"stride{number}_{axis}" for axis in range(len(coordinates))], inside)
        return self._let(f"tl.load(in{number} + {offset}, {inside}, 0)")

    def _indexed(self, formula: Any, position: Position, length: Dim) -> tuple[list[str | None], str]:
        """The coordinates with the index applied, and whether it lies on its axis."""
        at, inside = position
        (axis,) = formula.axes
        coordinates = self._coordinates(at, formula.shape)
        index = self._load(formula.operands[1].source, [coordinates[axis]], inside)
        valid = self._let(f"({index} >= 0) & ({index} < {self._size(length)})")
        coordinates[axis] = self._let(f"tl.where({valid}, {index}, 0).to(INDEX)")
        return coordinates, valid

    def _value(self, formula: Operand, position: Position) -> str:
        if not isinstance(formula, Expr):
            return self._constant(formula)
        if (formula, position) not in self._values:
            self._values[formula, position] = self._computed(formula, position)
        return self._values[formula, position]

    def _computed(self, formula: Any, position: Position) -> str:
        at, inside = position
        node = formula.source
        if own := self.region.formulas.get(node) or self.region.inlined.get(node):
            return self._value(own, position)
        if node and node.target is FULL and isinstance(node.args[1], int | float):
            return self._constant(bool(node.args[1]) if meta_of(node).dtype is torch.bool else node.args[1])
        if node:
            return self._let(f"{self._load(node, self._coordinates(at, shape_of(node)), inside)}.to(tl.float32)")
        if isinstance(formula, Viewed):
            return self._value(formula.operands[0], position)
        if isinstance(formula, Gathered):
            table: Any = formula.operands[0]
            coordinates, valid = self._indexed(formula, position, table.shape[formula.axes[0]])
            return self._let(f"tl.where({valid}, {self._load(table.source, coordinates, inside)}, float('nan'))")
        if isinstance(formula, Concatenated):
            return self._concatenated(formula, position)
        if isinstance(formula, Summed):
            return self._summed(formula, position)
        if isinstance(formula.op, Reduction):
            return self._let(_CODE[formula.op].format(self._value(formula.operands[0], ("at", "inside"))))
        operands = [self._value(x, self._broadcast(x, formula.shape, position)) for x in formula.operands]
        return self._let(_CODE[formula.op].format(*operands))

    def _concatenated(self, formula: Any, position: Position) -> str:
        at, inside = position
        (axis,) = formula.axes
        coordinates = self._coordinates(at, formula.shape)
        along = coordinates[axis] or "0"
        start = 0
        value = self._constant(0)
        for piece in formula.operands:
            stop = start + piece.shape[axis]
            here = self._let(f"{inside} & ({along} >= {start}) & ({along} < {stop})")
            coordinates[axis] = None if stop - start == 1 else self._let(f"{along} - {start}")
            own = self._value(piece, (self._dense_offset(coordinates, piece.shape, here), here))
            value = self._let(f"tl.where({here}, {own}, {value})")
            start = stop
        return value

    def _summed(self, formula: Any, position: Position) -> str:
        at, inside = position
        (axis,) = formula.axes
        (operand,) = formula.operands
        first = self._dense_offset(self._coordinates(at, formula.shape), operand.shape, inside)
        stride = self._size(product(operand.shape[axis + 1 :]))
        offsets = [self._let(f"{first} + {term} * {stride}") for term in range(operand.shape[axis])]
        return self._let(" + ".join(self._value(operand, (offset, inside)) for offset in offsets))

    def _broadcast(self, operand: Operand, shape: Shape, position: Position) -> Position:
        """The positions in an operand of the elements at `position` in the result."""
        if not isinstance(operand, Expr) or product(operand.shape) == product(shape):
            return position
        at, inside = position
        if at == "at" and self.region.is_per_row(operand.shape, shape):
            return "row", "row_inside"
        coordinates = self._coordinates(at, shape)[len(shape) - len(operand.shape) :]
        kept = [None if length == 1 else c for c, length in zip(coordinates, operand.shape, strict=True)]
        return self._dense_offset(kept, operand.shape, inside), inside

    def _store(self, pointer: str, node: fx.Node) -> None:
        formula = self.region.formulas[node]
        at, inside = position = self._sweep(formula.shape)
        if not isinstance(formula, Scattered):
            self._lines.append(f"tl.store({pointer} + {at}, {self._value(formula, position)}, {inside})")
            return
        coordinates, valid = self._indexed(formula, position, shape_of(node)[formula.axes[0]])
        offset = self._dense_offset(coordinates, shape_of(node), inside)
        value = self._let(f"tl.where({valid}, {self._value(formula.operands[0], position)}, float('nan'))")
        self._lines.append(f"tl.atomic_add({pointer} + {offset}, {value}, {inside}, sem='relaxed')")
