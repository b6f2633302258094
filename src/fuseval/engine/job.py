"""What the engine needs to know about a kind of model."""

import abc
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from .program import Tracer

Outputs = dict[str, Tensor]  # each holds the rows' results, one after another along its first axis
R = TypeVar("R", bound="Rows")


class Blocked(Exception):
    """A lever can't be used; the message says why."""


class Unfit(Blocked):
    """These rows don't fit the traced program."""


class Rows(Protocol):
    """Samples or structures that go through the model together."""

    @property
    def costs(self) -> np.ndarray:
        """A measure of the work in each row, on the host."""

    @property
    def layout(self) -> Hashable | None:
        """Equal for rows that can be merged. None if these can be neither merged nor split."""

    @property
    def why_whole(self) -> str | None:
        """The reason, if `layout` is None."""

    def owned(self: R) -> R:
        """The same rows, in memory that the loader can't reuse for its next batch."""

    def take(self: R, start: int, stop: int) -> R: ...

    def merge(self: R, others: Sequence[R]) -> R: ...

    def tensors(self) -> list[Tensor]:
        """All that the model reads."""

    def for_replay(self: R, tensors: Sequence[Tensor]) -> R:
        """With other `tensors()`, and with nothing else readable that may differ between rows of this layout."""

    def poisoned(self: R, factor: float) -> R:
        """The same rows with their continuous inputs multiplied by `factor`."""


# Computes the rows' results; or, if the flag `brief` is set, the outputs of a few representative model calls.
Runner = Callable[[R, bool], Outputs]


class Job(abc.ABC, Generic[R]):
    model: Any
    device: torch.device
    dtype: torch.dtype  # of the weights
    key: Hashable  # what a plan depends on, beside the device, the rows' layout and the engine's options
    variant: Hashable  # what else a whole run depends on
    obstacle: str | None  # why only the plain call can be used
    unit: str  # of `Rows.costs`
    least_cost: int  # a row that costs less says nothing about the model
    repeats: float  # how many brief runs a whole run is worth
    brief_is_whole = False
    grad: bool  # whether the plain call runs under autograd
    poisons: tuple[float, float]  # extreme factors for `Rows.poisoned`
    regroups_branching: bool  # whether rows may be regrouped for a model that reads their values on the host
    fuses: bool  # whether `traced` pads to prime sizes, along which work can be fused
    recurring: bool  # whether the same shapes come back, within a pass or in the next
    most_batches: int | None  # a cap on the batches merged into one call
    halt: threading.Event  # set when a long run should give up

    def error_scale(self, name: str, magnitude: float) -> float:
        """What an error in this output is measured against, given its root mean square."""
        return magnitude

    def outputs_of(self, outputs: Outputs, rows: R, position: int) -> Outputs:
        """One row's share of the outputs. It is asked for only if `brief_is_whole`."""
        raise NotImplementedError

    @abc.abstractmethod
    def runner(self, model: Any) -> Runner[R]:
        """Run `model`, which is the job's own or a replica."""

    @abc.abstractmethod
    def traced(self, tracer: "Tracer", chunks: Sequence[R], pad: bool) -> Runner[R]:
        """Run a program traced for chunks like these, from any thread.

        Rows of another size are padded if `pad` allows it; otherwise the runner raises `Unfit`.
        """


def discrepancy(got: Outputs, expected: Outputs, scale_of: Callable[[str, float], float] | None = None) -> float:
    """The largest relative distance between two sets of outputs; infinite if they differ in kind."""
    if got.keys() != expected.keys() or any(got[name].shape != value.shape for name, value in expected.items()):
        return float("inf")
    worst = 0.0
    for name, value in expected.items():
        a, b = got[name].cpu().double(), value.cpu().double()
        finite = b.isfinite()
        gap = float((a - b).where(finite, a.isfinite()).norm())
        root = max(b.numel(), 1) ** 0.5
        magnitude = float(b.where(finite, 0).norm()) / root
        size = max(root * (scale_of(name, magnitude) if scale_of else magnitude), 1e-300)
        worst = max(worst, gap / size if gap == gap else float("inf"))
    return worst
