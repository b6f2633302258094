"""A recorded call, and how traces at several sizes give one for any size."""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch

from ..sizes import Dim, Shape, Size, evaluate

# Steps that are no ops: a tensor of the caller's, any other that the call reads and does not make, and its results.
INPUT = "input"
WEIGHT = "weight"
OUTPUT = "output"
PAUSE = "pause"  # hands tensors to the caller in the middle of the call, and takes as many in return


class Location(NamedTuple):
    """A line of the user's code."""

    code: CodeType
    line: int

    def __str__(self) -> str:
        name = getattr(self.code, "co_qualname", self.code.co_name)
        return f"in {name}, {Path(self.code.co_filename).name}:{self.line}"


def located(reason: str, location: Location | None) -> str:
    return f"{reason}, {location}" if location else reason


class TensorKind(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    axes: int


class TensorMeta(NamedTuple):
    """All but a tensor's values. A stride is None where it follows the sizes in an unknown way."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: tuple[Any, ...]
    offset: Any = 0


class Step(NamedTuple):
    """An op without its numbers, so that steps are equal at any size.

    In `args` and `kwargs` a tensor is its number, counted over all results so far, and the types `int` and `float`
    stand for the trace's next number of that type. In `results` a tensor is its `TensorKind`.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Any, ...]
    packed: bool  # whether the results come in a list
    first_result: int  # where its results' shapes start in `Trace.integers`
    end: int  # and where they end


class Symbol(NamedTuple):
    """The place where a size first shows."""

    position: int  # in `Trace.integers`
    step: int
    difference: tuple[int, int] | None = None  # the two symbols that an argument was computed from, as in padding


@dataclass
class Trace:
    """Two calls with equal traces compute the same function of their inputs and weights."""

    steps: list[Step] = field(default_factory=list)
    integers: list[Any] = field(default_factory=list)  # arguments, shapes, and integers read on the host
    floats: list[float] = field(default_factory=list)
    strides: list[Any] = field(default_factory=list)  # each tensor's, and then its offset
    locations: list[Location | None] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)  # empty unless the trace is for any size

    def at(self, sizes: Sequence[int]) -> "Trace":
        """The trace of a call with these values of the symbols."""
        values = {size: evaluate(size, sizes) for size in {*self.integers, *self.strides} if type(size) is Size}
        integers = list(map(values.get, self.integers, self.integers))
        return replace(self, integers=integers, strides=list(map(values.get, self.strides, self.strides)), symbols=[])

    def with_differences(self, sizes: Sequence[int]) -> list[int]:
        """With each difference as it follows from the other values."""
        values = list(sizes)
        for number, symbol in enumerate(self.symbols):
            if symbol.difference:
                whole, part = symbol.difference
                values[number] = values[whole] - values[part]
        return values

    def sizes_of(self, other: "Trace") -> list[int] | None:
        """The values of the symbols at which this trace is `other`, floats aside; None if there are none."""
        if self.steps != other.steps:
            return None
        sizes = self.with_differences([other.integers[symbol.position] for symbol in self.symbols])
        return sizes if self.at(sizes).integers == other.integers else None

    def calls(self, floats: Sequence[Any]) -> Iterator[tuple[Step, list[Any], dict[str, Any], list[Any]]]:
        """Each step with its numbers put back: arguments, keywords and results. A tensor argument is a `Value`."""
        integers = iter(self.integers)
        strides = iter(self.strides)
        numbers = {int: integers, float: iter(floats)}

        def argument(item: Any) -> Any:
            if type(item) is tuple:
                return list(map(argument, item))
            if type(item) is int:
                return Value(item)
            return next(numbers[item]) if item is int or item is float else item

        def result(item: Any) -> Any:
            if not isinstance(item, TensorKind):
                return next(integers) if item is int else item
            shape = tuple(itertools.islice(integers, item.axes))
            return TensorMeta(
                shape, item.dtype, item.device, tuple(itertools.islice(strides, item.axes)), next(strides)
            )

        for step in self.steps:
            args = argument(step.args)
            kwargs = {name: argument(item) for name, item in step.kwargs}
            yield step, args, kwargs, list(map(result, step.results))


@dataclass(frozen=True, slots=True)
class Value:
    """The result of an earlier step."""

    number: int


def generalized(traces: Sequence[Trace]) -> Trace | None:
    """A guess at the trace for any size, from traces with equal steps; None if some argument follows no size.

    A length or a value read on the host that no earlier size explains becomes a new symbol, and so does an argument
    that is the difference of two. Python can branch on a size unseen, so the guess holds only for the sizes at which
    it is then verified.
    """
    steps = traces[0].steps
    ends = [step.end for step in steps]
    symbols: list[Symbol] = []
    columns: list[tuple[int, ...]] = []  # each symbol's value in each trace
    known: dict[tuple[int, ...], Dim | None] = {}

    def explained(column: tuple[int, ...]) -> Dim | None:
        if known.get(column) is None:
            known[column] = _fit(column, columns)
        return known[column]

    integers = []
    for position, column in enumerate(zip(*(trace.integers for trace in traces), strict=True)):
        if explained(column) is None:
            step = bisect.bisect_right(ends, position)
            is_argument = position < steps[step].first_result
            difference = _difference(column, columns) if is_argument else None
            if is_argument and not difference:
                return None
            symbols.append(Symbol(position, step, difference))
            columns.append(column)
        integers.append(explained(column))
    strides = list(map(explained, zip(*(trace.strides for trace in traces), strict=True)))
    return replace(traces[0], integers=integers, strides=strides, symbols=symbols)


def _fit(values: tuple[int, ...], columns: Sequence[tuple[int, ...]]) -> Dim | None:
    """The simplest `Size` that takes these values."""
    if len(set(values)) == 1:
        return values[0]
    singles = [(symbol,) for symbol in range(len(columns))]
    pairs = list(itertools.combinations_with_replacement(range(len(columns)), 2))
    # Any two values lie on some line, so an offset must be small: a row more or fewer, as in `ptr`.
    for candidates, more_rows in ((singles, 0), (singles, 1), (singles, -1), (pairs, 0)):
        for symbols in candidates:
            rows = [evaluate(Size(1, symbols, more_rows), sizes) for sizes in zip(*columns, strict=True)]
            factor = max(values, key=abs) // (max(rows, key=abs) or 1)
            if factor and values == tuple(factor * count for count in rows):
                return Size(factor, symbols, factor * more_rows)
    return None


def _difference(values: tuple[int, ...], columns: Sequence[tuple[int, ...]]) -> tuple[int, int] | None:
    """The first two symbols that differ by these values."""
    pairs = itertools.permutations(range(len(columns)), 2)
    return next(((a, b) for a, b in pairs if values == tuple(map(operator.sub, columns[a], columns[b]))), None)
