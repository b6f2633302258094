"""A compiled call that a GPU replays as a graph, once its shapes have come back."""

import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..compiler import Bound, CompiledCall
from ..compiler.internals import without_autocast
from ..compiler.program import Program, Sizes, Tensors
from .graphs import MOST_GRAPHS, SMALL_TENSOR_BYTES, Graphs, afresh, mean_tensor_bytes, why_no_graphs

_CALLS_BEFORE_A_CAPTURE = 3  # of one shape. A capture costs about as many


class ReplayedCall(CompiledCall):
    """Each call reads the weights as they are then, so nobody has to wait for the device to compare them."""

    def __init__(self, *args: Any, graphs: Graphs | None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.graphs = graphs
        self.replays = 0
        self._calls: Counter[Hashable] = Counter()  # by shapes
        self._may_replay = functools.lru_cache(MOST_GRAPHS)(functools.partial(_may_replay, graphs))

    def suits_graphs(self, bound: Bound, sizes: Sizes) -> bool:
        return bound is self.bound[0] and self._may_replay(bound, tuple(sizes))

    def execute(self, bound: Bound, tensors: Tensors, sizes: Sizes) -> Tensors:
        def run(program: Program, inputs: Tensors) -> dict[int, Tensor]:
            return dict(enumerate(self.run(program, inputs, sizes)))

        with torch.no_grad(), without_autocast():
            if self.graphs and self.suits_graphs(bound, sizes):
                self._calls[tuple(sizes)] += 1
                recurs = self._calls[tuple(sizes)] > _CALLS_BEFORE_A_CAPTURE or self.graphs.has(bound, tensors)
                if recurs and (outputs := self.graphs.run(run, bound, tensors)):
                    self.replays += 1
                    return list(outputs.values())
            return self.run(afresh(bound), tensors, sizes)


def _may_replay(graphs: Graphs | None, bound: Bound, sizes: tuple[Any, ...]) -> bool:
    if graphs is None or why_no_graphs(bound, graphs.device):
        return False
    return mean_tensor_bytes(bound, list(sizes)) < SMALL_TENSOR_BYTES
