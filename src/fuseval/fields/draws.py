"""A batch as the runtime sees it: the model's inputs for each member, and what its results are compared with."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.internals import tree_flatten, tree_unflatten
from ..runtime.loading import delivered
from ..runtime.workload import Outputs
from .meshes import graph_on, is_graph
from .truth import Pair

COMPLEX = "complex"  # the name of an output whose last axis holds the real and the imaginary part


class Expected(NamedTuple):
    """What one of the loader's batches needs of the model's results."""

    rows: int  # for each member
    compare: Callable[[Tensor], Iterator[Pair]]  # takes (E, rows, ...) predictions
    telling: bool = True  # whether its metrics show if rounding matters
    decode: Callable[[Tensor], Tensor] | None = None  # from the model's results to predictions

    def decoded(self, results: Tensor) -> Tensor:
        return results if self.decode is None else self.decode(results)

    def pairs(self, results: Tensor) -> Iterator[Pair]:
        return self.compare(self.decoded(results))


@dataclass(frozen=True)
class Draws:
    """`x` holds the noise of `members` members, one after another. For a deterministic model its rows are empty."""

    x: Tensor
    leaves: list[Any]  # of the condition
    nest: Any
    members: int = 1
    shared: bool = True  # whether the members share the condition, or it has a row for each of theirs
    expected: Sequence[Expected] = ()  # by the loader's batches that it is made of

    @property
    def condition(self) -> Any:
        return self.leaves[0] if self.nest is None else tree_unflatten(self.leaves, self.nest)

    @property
    def costs(self) -> np.ndarray:
        return np.ones(len(self.x), np.int64)

    @functools.cached_property
    def layout(self) -> Hashable | None:
        kinds: list[Any] = [self.x.shape[1:], self.nest and str(self.nest)]
        rows = len(self.x) // self.members if self.shared else len(self.x)
        for leaf in self.leaves:
            if isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,):
                kinds.append((leaf.shape[1:], leaf.dtype))
            elif leaf is None:
                kinds.append(None)
            else:
                return None
        return tuple(kinds)

    @property
    def why_whole(self) -> str | None:
        return None if self.layout else "the condition holds more than tensors with a row per sample"

    def tensors(self) -> list[Tensor]:
        return [self.x, *(leaf for leaf in self.leaves if isinstance(leaf, Tensor))]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Draws":
        rest = iter(tensors[1:])
        return Draws(tensors[0], [next(rest) if isinstance(v, Tensor) else v for v in self.leaves], self.nest)

    def owned(self) -> "Draws":
        return self

    def calls(self) -> Sequence["Draws"]:
        if self.members == 1:
            return [self]
        if self.shared:
            return [Draws(x, self.leaves, self.nest) for x in self.x.chunk(self.members)]
        chunks = (value.chunk(self.members) for value in self.tensors())
        return [self.with_tensors(tensors) for tensors in zip(*chunks, strict=True)]

    def take(self, start: int, stop: int) -> "Draws":
        if self.members == 1 or not self.shared:
            return self.with_tensors([value[start:stop] for value in self.tensors()])
        samples = torch.arange(start, stop, device=self.x.device) % (len(self.x) // self.members)
        return self.with_tensors([self.x[start:stop], *(value[samples] for value in self.tensors()[1:])])

    def merge(self, others: Sequence["Draws"]) -> "Draws":
        parts = [self, *others]
        columns = zip(*(call.tensors() for part in parts for call in part.calls()), strict=True)
        merged = self.with_tensors(list(map(torch.cat, columns)))
        return replace(merged, expected=[expected for part in parts for expected in part.expected])

    def split(self, outputs: Outputs) -> Iterator[tuple[Expected, Tensor]]:
        """Cut the results, which have a row for each of the draws', into each batch's `(E, B, ...)`."""
        results = torch.view_as_complex(outputs[COMPLEX]) if COMPLEX in outputs else outputs["x"]
        if results.shape[:1] != self.x.shape[:1]:
            raise ValueError(
                f"the model returned shape {tuple(results.shape)} for a target of {len(self.x)} rows. Pass a function "
                "that returns the target's shape as call=."
            )
        members = len(results) // sum(expected.rows for expected in self.expected)
        parts = results.split([members * expected.rows for expected in self.expected])
        for expected, part in zip(self.expected, parts, strict=True):
            yield expected, part.unflatten(0, (members, expected.rows))


def drawn(noise: Tensor, condition: Any, expected: Expected, dtype: torch.dtype | None, shared: bool = True) -> Draws:
    """From `(E, B, ...)` noise. The condition is copied to its device, with floating-point tensors in `dtype`."""

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return delivered(leaf, noise.device, dtype if leaf.is_floating_point() else None)
        return graph_on(leaf, noise.device, dtype) if is_graph(leaf) else leaf

    leaves, nest = ([condition], None) if isinstance(condition, Tensor) else tree_flatten(condition)
    return Draws(noise.flatten(0, 1), list(map(moved, leaves)), nest, len(noise), shared, [expected])
