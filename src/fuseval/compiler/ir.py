"""The pointwise and reduction IR. Epilogues and row programs are both lowered from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ..ops.nn.primitives import Primitive, Reduction
from .sizes import Shape, product


@dataclass(frozen=True, eq=False)
class Expr:
    """A tensor as a formula. Operands are broadcast, and a reduction keeps its axes with a length of one."""

    op: Primitive | Reduction | None  # None: the value of the node `source`
    operands: tuple["Expr | float", ...]
    shape: Shape
    axes: tuple[int, ...] = ()  # of a reduction
    source: fx.Node | None = None

    def __add__(self, other: "Operand") -> "Expr":
        if self.op is Primitive.mul:
            return apply(Primitive.fma, *self.operands, other)
        return apply(Primitive.add, self, other)

    def __sub__(self, other: "Operand") -> "Expr":
        return apply(Primitive.sub, self, other)

    def __rsub__(self, other: float) -> "Expr":
        return apply(Primitive.sub, other, self)

    def __mul__(self, other: "Operand") -> "Expr":
        return self if other == 1 else apply(Primitive.mul, self, other)

    def __truediv__(self, other: "Operand") -> "Expr":
        return apply(Primitive.div, self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return apply(Primitive.div, other, self)

    def __neg__(self) -> "Expr":
        return self * -1

    def __gt__(self, other: "Operand") -> "Expr":
        return apply(Primitive.greater, self, other)

    def __lt__(self, other: "Operand") -> "Expr":
        return apply(Primitive.greater, other, self)

    def __ge__(self, other: "Operand") -> "Expr":
        return apply(Primitive.at_least, self, other)

    def __le__(self, other: "Operand") -> "Expr":
        return apply(Primitive.at_least, other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def sum(self, axes: Sequence[int] | None) -> "Expr":
        return self._reduced(Reduction.sum, axes)

    def max(self, axes: Sequence[int] | None) -> "Expr":
        return self._reduced(Reduction.max, axes)

    def count(self, axes: Sequence[int] | None) -> int:
        """How many values a reduction over these axes takes in."""
        count = product([self.shape[axis] for axis in self._axes(axes)])
        if not isinstance(count, int) or not count:
            raise NotImplementedError
        return count

    def _reduced(self, op: Reduction, axes: Sequence[int] | None) -> "Expr":
        if self.count(axes) == 1:
            return self
        shape = tuple(1 if axis in self._axes(axes) else size for axis, size in enumerate(self.shape))
        return Expr(op, (self,), shape, self._axes(axes))

    def _axes(self, axes: Sequence[int] | None) -> tuple[int, ...]:
        rank = len(self.shape)
        return tuple(sorted(axis % rank for axis in (axes if axes and rank else range(rank))))


Operand = Expr | float


def apply(op: Primitive, *operands: Any) -> Expr:
    shapes = [operand.shape for operand in operands if isinstance(operand, Expr)]
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    shape = tuple(next((size for size in column if size != 1), 1) for column in columns)
    return Expr(op, tuple(operand if isinstance(operand, Expr) else float(operand) for operand in operands), shape)


def sources_of(expr: Operand) -> list[fx.Node]:
    """The nodes that it reads."""
    if not isinstance(expr, Expr):
        return []
    return [expr.source] if expr.source else [source for operand in expr.operands for source in sources_of(operand)]
