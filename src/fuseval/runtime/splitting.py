"""A compiled call that shares one call's rows out among torch's threads."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import Bound, CompiledCall, Role
from ..compiler.program import Sizes, Tensors
from ..ops.dispatch import cpu_kernels
from .plan import LEAST_SPLIT_BYTES, chunk_cost


class SplitCall(CompiledCall):
    """Threads with rows of their own wait for each other once a call; those inside kernels, once a layer."""

    @functools.cached_property
    def _known(self) -> dict[tuple[Bound, int], list[int]]:
        return {}

    def execute(self, bound: Bound, tensors: Tensors, sizes: Sizes) -> Any:
        return joined(self.in_parts(bound, tensors, sizes, functools.partial(self.run, bound.program)))

    def in_parts[T](self, bound: Bound, tensors: Tensors, sizes: Sizes, run: Callable[[Tensors, Sizes], T]) -> list[T]:
        """What `run` gives for each share of the rows."""
        cuts = self._cuts(bound, tensors, sizes)
        if len(cuts) <= 2:
            return [run(tensors, sizes)]
        inputs = list(zip(map(Tensor.detach, tensors), self.inputs, strict=True))

        def share(start: int, stop: int) -> T:
            return run([tensor[start:stop] if given.rows else tensor for tensor, given in inputs], [stop - start])

        return side_by_side([functools.partial(share, *span) for span in itertools.pairwise(cuts)])

    def _cuts(self, bound: Bound, tensors: Tensors, sizes: Sizes) -> list[int]:
        """Where the rows are cut; nowhere, unless they are shown to be independent and lie along the first axis."""
        variant = bound.variant
        graph = bound.program.graph
        all_rows = itertools.chain(variant.output_rows, filter(None, (given.rows for given in self.inputs)))
        if variant.mixing or len(sizes) != 1 or not graph.optimizations.kernels:
            return []
        (rows,) = sizes
        if (bound, rows) not in self._known:
            made = [*graph.tensor_bytes(Role.STATE, sizes), *map(math.prod, graph.saved_rows(sizes))]
            threads = torch.get_num_threads()
            count = threads * -(-rows // (threads * chunk_cost(graph, sizes, rows)))
            worthwhile = rows >= threads and sum(made) >= threads * LEAST_SPLIT_BYTES
            first_axis = all(own is not None and own.axis == 0 and own.outer <= 1 for own in all_rows)
            cuts = sorted({rows * part // count for part in range(count + 1)})
            self._known[bound, rows] = cuts if worthwhile and first_axis else []
        return self._known[bound, rows]


def side_by_side[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Their results, from torch's threads. A single task has them all to itself."""
    if len(tasks) == 1:
        return [tasks[0]()]
    results: list[Any] = [None] * len(tasks)

    def run(number: int) -> None:
        results[number] = tasks[number]()

    cpu_kernels().in_parallel(run, len(tasks))
    return results


def joined(parts: Sequence[Tensors]) -> Tensors:
    return parts[0] if len(parts) == 1 else [torch.cat(column) for column in zip(*parts, strict=True)]
