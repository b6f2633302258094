"""Reads a bounded window of batches ahead, and cuts it into the rows of one call each."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch

from .job import Outputs, R

WINDOW_BYTES = 8 << 20
_MOST_STRETCHES = 4  # each is planned for, which takes a second


@dataclass
class Window(Generic[R]):
    """Consecutive batches of one layout."""

    batches: list[R]
    end: str  # "data", "layout" or "memory": what there was no more of
    _cut: tuple[int, list[R]] | None = None

    @functools.cached_property
    def merged(self) -> R:
        return self.batches[0].merge(self.batches[1:]) if len(self.batches) > 1 else self.batches[0]

    @functools.cached_property
    def cost(self) -> int:
        return sum(int(batch.costs.sum()) for batch in self.batches)

    def balanced(self, rows: int | None, lanes: int) -> int | None:
        """The cost per call, up to `rows`, that gives each lane the same number of calls."""
        if rows is None:
            return None
        calls = lanes * -(-self.cost // (lanes * rows))
        # Rows are whole, so a call falls short of its cost by half a row on average.
        costs = self.merged.costs
        return -(-self.cost // calls) + (0 if costs.min() == costs.max() else int(costs.mean()))

    def regroups(self, rows: int | None) -> bool:
        return rows is not None and self.batches[0].layout is not None

    def chunks(self, rows: int | None) -> list[R]:
        """Runs of rows that cost at most `rows` (but hold at least one); or the batches as they came."""
        if rows is None or not self.regroups(rows):
            return self.batches
        if self._cut is None or self._cut[0] != rows:
            self._cut = rows, self._cut_at(rows)
        return self._cut[1]

    def _cut_at(self, rows: int) -> list[R]:
        ends, cuts = np.cumsum(self.merged.costs), [0]
        while cuts[-1] < len(ends):
            done = ends[cuts[-1] - 1] if cuts[-1] else 0
            cuts.append(max(cuts[-1] + 1, int(ends.searchsorted(done + rows, "right"))))
        return [self.merged.take(start, stop) for start, stop in itertools.pairwise(cuts)]


def stretches(batches: Iterator[R], split: bool) -> Iterator[Iterator[R]]:
    """If `split`, start a new one where the layout changes. None is empty, and the last takes all that are left."""
    layouts: list[Hashable] = []

    def number(batch: R) -> int:
        if split and len(layouts) < _MOST_STRETCHES and layouts[-1:] != [batch.layout]:
            layouts.append(batch.layout)
        return len(layouts)

    return (stretch for _, stretch in itertools.groupby(batches, number))


def windows(batches: Iterator[R]) -> Iterator[Window[R]]:
    held: list[R] = []
    size = 0
    for batch in batches:
        if held and (size >= WINDOW_BYTES or batch.layout is None or batch.layout != held[0].layout):
            yield Window(held, "memory" if batch.layout == held[0].layout else "layout")
            held, size = [], 0
        held.append(batch)
        size += sum(value.nbytes + 512 for value in batch.tensors())
    if held:
        yield Window(held, "data")


class Rewindable(Generic[R]):
    """Batches that can be read ahead, and from the start again until `forget` is called."""

    def __init__(self, batches: Iterator[R]) -> None:
        self._batches, self._held = batches, list[R]()
        self._holding = True

    def __iter__(self) -> Iterator[R]:
        yield from self._held
        for batch in self._batches:
            batch = batch.owned()
            if self._holding:
                self._held.append(batch)
            yield batch

    def forget(self) -> None:
        """A reading that is under way goes on."""
        self._held, self._holding = [], False

    def for_the_last_time(self) -> Iterator[R]:
        return itertools.chain(self._held, self._batches)


def concatenated(parts: list[Outputs]) -> Outputs:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
