"""What the runtime needs to know about a kind of model and its batches."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from ..compiler import Bound, Input
from ..compiler.agreement import ErrorScale
from ..compiler.program import Sizes
from ..compiler.tracing.tracer import Function

Outputs = dict[str, Tensor]  # each holds the rows' results, one after another along its first axis
Watch = Callable[[Sequence[Tensor], Sequence[Tensor]], None]  # takes the arguments and results of one call of a model


class Batch(Protocol):
    """Samples or structures, with their labels riding on them."""

    @property
    def costs(self) -> np.ndarray:
        """A measure of the work in each row, on the host."""

    @property
    def layout(self) -> Hashable | None:
        """Equal for batches that one function serves, and that can be merged. None if there is no such function."""

    @property
    def why_whole(self) -> str | None:
        """The reason, if `layout` is None."""

    def owned(self) -> Self:
        """The same batch, in memory that the loader can't reuse for its next."""

    def tensors(self) -> list[Tensor]:
        """All that the model reads."""

    def with_tensors(self, tensors: Sequence[Tensor]) -> Self: ...

    def calls(self) -> Sequence[Self]:
        """Its rows as a plain loop hands them to the model."""

    def take(self, start: int, stop: int) -> Self: ...

    def merge(self, others: Sequence[Self]) -> Self: ...


class Workload[B: Batch](Protocol):
    """A model, and what is done with it for each batch."""

    model: Any
    network: Any  # the part of it that one call of the function runs
    owner: Any  # the module that plans belong to
    device: torch.device
    dtype: torch.dtype  # of the weights
    key: Any  # what the function depends on, beside the model and the batch's layout
    obstacle: str | None  # why no batch has a function, so that only the model's modules can be compiled
    unit: str  # of `Batch.costs`
    grad: bool  # whether the model runs under autograd
    copies_batch: bool  # whether `plain` hands the model a copy, which it may write to
    row_fusion: bool  # whether its tensors have many narrow rows
    winograd: bool  # whether `tolerates` can judge coarser convolutions
    calls_per_batch: int  # of the model, for each of `Batch.calls()`
    schedule: Any  # what else a run of a program depends on
    recurring: bool  # whether the same shapes come back, within a pass or in the next
    most_batches: int | None  # a cap on the calls that are merged into one

    def roots(self, like: B) -> Sequence[Any]:
        """The user's objects and functions that a call runs."""

    def is_sealed(self, batch: B) -> bool:
        """Whether only our own code runs around the call of `model`."""

    def plain(self, batch: B, watch: Watch | None = None) -> Outputs:
        """The results of one of `Batch.calls()`, from the user's own code. `watch` sees the first of several calls."""

    def function(self, batch: B) -> tuple[Function, Sequence[Input]]:
        """One call of the model for batches of this layout, as a function of their `arguments`."""

    def arguments(self, batch: B, like: B, turn: int = 0) -> Sequence[Tensor]:
        """Those of the function for `like`. `turn` varies whatever the batch does not settle."""

    def pieces(self, batch: B, level: int, turn: int) -> Sequence[B] | None:
        """Batches of different sizes to trace, the first of them small. They grow with `level`, up to None."""

    def shrunk(self, batch: B) -> Sequence[B] | None:
        """Two small batches of different sizes with as many rows as this one; None if rows have a fixed size."""

    def trial(self, batch: B) -> B:
        """Enough of its rows to tell which of two ways is faster."""

    def compiled(
        self, bound: Bound, batch: B, like: B, halt: threading.Event | None
    ) -> tuple[Outputs, Sequence[Sizes]]:
        """The results from a program, on any thread, and the sizes that its calls had."""

    def bucketed(self, bound: Bound, batch: B) -> tuple[B, Callable[[Outputs], Outputs]]:
        """The batch in a shape that is likely to come back, and what cuts any padding off the results for that."""

    def error_scale(self) -> ErrorScale | None: ...

    def tolerates(self, batch: B, outputs: Outputs, deviation: float) -> bool:
        """Whether no metric would move noticeably if the model's output were off by this much, relatively."""


def concatenated(parts: Sequence[Outputs]) -> Outputs:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
