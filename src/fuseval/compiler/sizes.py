"""Integers that follow the number of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .errors import Unsupported


class Inexact(Unsupported):
    """The result of arithmetic on sizes is no `Size`."""


@dataclass(frozen=True, slots=True)
class Size:
    """`factor * n[i] * n[j] * ... + offset`, where `n` holds a call's sizes, such as its atoms and its edges.

    It is no `int` on purpose: code that would fix it at one value fails instead.
    """

    factor: int
    symbols: tuple[int, ...]
    offset: int = 0

    def __mul__(self, other: "Dim") -> "Dim":
        if isinstance(other, int):
            return Size(self.factor * other, self.symbols, self.offset * other) if other else 0
        if self.offset or other.offset:
            raise Inexact(f"the product of the sizes {self} and {other} can't be followed")
        return Size(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))

    def __add__(self, other: "Dim") -> "Dim":
        if isinstance(other, int):
            return Size(self.factor, self.symbols, self.offset + other)
        if other.symbols != self.symbols:
            raise Inexact(f"the sum of the sizes {self} and {other} can't be followed")
        factor = self.factor + other.factor
        return Size(factor, self.symbols, self.offset + other.offset) if factor else self.offset + other.offset

    def __sub__(self, other: "Dim") -> "Dim":
        return self + other * -1

    __rmul__ = __mul__
    __radd__ = __add__

    def __repr__(self) -> str:
        """As Python code."""
        terms = [str(self.factor)] * (self.factor != 1) + [f"n[{symbol}]" for symbol in self.symbols]
        return "*".join(terms) + (f"{self.offset:+}" if self.offset else "")


Dim = int | Size
Shape = tuple[Any, ...]  # of `Dim`. Most code has made sure which axes are fixed, in ways that types can't follow


def evaluate(size: Dim, sizes: Sequence[int]) -> int:
    if isinstance(size, int):
        return size
    return size.factor * math.prod([sizes[symbol] for symbol in size.symbols]) + size.offset


def symbols_of(size: Dim | None) -> tuple[int, ...]:
    return size.symbols if isinstance(size, Size) else ()


def magnitude(size: Dim) -> int:
    """A key that sorts sizes as they would be with very many rows."""
    return size if isinstance(size, int) else (size.factor << 32 * len(size.symbols)) + size.offset


def product(sizes: Sequence[Dim]) -> Dim:
    return math.prod(sizes)


def quotient(size: Dim, divisor: Dim) -> Dim:
    """Raises `Inexact` unless it is whole for any number of rows."""
    if size == divisor:
        return 1
    if size == 0:
        return 0
    whole = size if isinstance(size, Size) else Size(size, ())
    part = divisor if isinstance(divisor, Size) else Size(divisor, ())
    symbols = list(whole.symbols)
    for symbol in part.symbols:
        if symbol not in symbols or whole.offset or part.offset:
            raise Inexact(f"the size {size} is no multiple of {divisor}")
        symbols.remove(symbol)
    if not part.factor or whole.factor % part.factor or whole.offset % part.factor:
        raise Inexact(f"the size {size} is no multiple of {divisor}")
    factor = whole.factor // part.factor
    return Size(factor, tuple(symbols), whole.offset // part.factor) if symbols else factor


def row_axis(shape: Shape) -> int | None:
    """The axis whose length is a multiple of one size, if all the others are fixed."""
    axes = [axis for axis, size in enumerate(shape) if type(size) is Size]
    if len(axes) != 1:
        return None
    size = shape[axes[0]]
    assert isinstance(size, Size)
    return axes[0] if len(size.symbols) == 1 and not size.offset and size.factor > 0 else None


def is_static(shape: Sequence[Dim]) -> bool:
    return Size not in map(type, shape)


def contiguous(shape: Sequence[Dim]) -> list[Any]:
    """The strides of such a tensor."""
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def reshaped_strides(shape: Shape, strides: Sequence[Dim], new_shape: Shape) -> list[Dim]:
    """The strides of a view in `new_shape`. Raises `Inexact` where `reshape` would copy."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    new_strides = []
    left: Dim = 1  # of the run of memory that is being shared out, from its innermost end
    step: Dim = 1
    for size in reversed(new_shape):
        if left == 1 and size != 1:
            left, step = axes.pop()
            while axes and axes[-1][1] == left * step:
                left *= axes.pop()[0]
        new_strides.append(step)
        left = quotient(left, size)
        step *= size
    return new_strides[::-1]
