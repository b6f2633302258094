"""A batch of a flow: noise and condition for each member of an ensemble, and what the samples are compared with."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.internals import tree_unflatten
from ..fields.accumulator import Truth


@dataclass(frozen=True)
class Draws:
    """`x` holds the noise of `members` members, one after another. They share the condition."""

    x: Tensor
    leaves: list[Any]  # of the condition
    nest: Any
    members: int = 1
    truths: Sequence[Truth] = ()  # of the loader's batches that it is made of

    @property
    def condition(self) -> Any:
        return self.leaves[0] if self.nest is None else tree_unflatten(self.leaves, self.nest)

    @property
    def costs(self) -> np.ndarray:
        return np.ones(len(self.x), np.int64)

    @functools.cached_property
    def layout(self) -> Hashable | None:
        kinds: list[Any] = [self.x.shape[1:], self.nest and str(self.nest)]
        for leaf in self.leaves:
            if isinstance(leaf, Tensor) and leaf.shape[:1] == (len(self.x) // self.members,):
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
        return [self] if self.members == 1 else [Draws(x, self.leaves, self.nest) for x in self.x.chunk(self.members)]

    def take(self, start: int, stop: int) -> "Draws":
        if self.members == 1:
            return self.with_tensors([value[start:stop] for value in self.tensors()])
        samples = torch.arange(start, stop, device=self.x.device) % (len(self.x) // self.members)
        return self.with_tensors([self.x[start:stop], *(value[samples] for value in self.tensors()[1:])])

    def merge(self, others: Sequence["Draws"]) -> "Draws":
        parts = [self, *others]
        columns = zip(*(call.tensors() for part in parts for call in part.calls()), strict=True)
        merged = self.with_tensors(list(map(torch.cat, columns)))
        return replace(merged, truths=[truth for part in parts for truth in part.truths])
