"""What `submit()` takes and returns."""

import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from ...report import Report
from ..explanation import Explanation


class Submission(Future[Report]):
    """The future of a `Report`.

    Attributes:
        weights: the state dict as it was at submission, on the CPU.
        explanation: once there is a result, what `explain()` would say of the pass.
        attachment: once there is a result, what an integration had the worker make from it, such as an image.
    """

    def __init__(self, weights: dict[str, Any]) -> None:
        super().__init__()
        self.weights = weights
        self.explanation: Explanation | None = None
        self.attachment: Any = None


@dataclass(frozen=True)
class Resources:
    """Where a worker runs. Without a `device`, each tensor stays on its own."""

    device: torch.device | None
    threads: int
    pinned: tuple[int, ...]  # the cores that it is confined to, if any


class SubmitOptions:
    """The checked arguments of `Evaluator.submit`."""

    def __init__(
        self,
        device: torch.device | str | None = None,
        cores: int | Sequence[int] | None = None,
        max_pending: int = 4,
        when_full: str = "wait",
    ) -> None:
        if when_full not in ("wait", "drop"):
            raise ValueError(f"when_full is {when_full!r}; expected 'wait' or 'drop'.")
        least = 2 if when_full == "drop" else 1  # the one that is running can't be dropped
        if not isinstance(max_pending, Integral) or int(max_pending) < least:
            raise ValueError(
                f"max_pending is {max_pending!r}; with when_full={when_full!r}, "
                f"expected a whole number of at least {least}."
            )
        self.max_pending: int = max_pending
        self.drops: bool = when_full == "drop"
        threads, pinned = _threads_and_cores(cores)
        self.resources: Resources = Resources(None if device is None else torch.device(device), threads, pinned)


def _threads_and_cores(cores: Any) -> tuple[int, tuple[int, ...]]:
    present = os.cpu_count() or 1
    can_pin = hasattr(os, "sched_setaffinity")
    usable = len(os.sched_getaffinity(0)) if can_pin else present
    if cores is None:
        return max(1, usable // 2), ()
    if isinstance(cores, Integral) and int(cores) >= 1:
        return min(int(cores), usable), ()
    if can_pin and isinstance(cores, Sequence) and cores and all(core in range(present) for core in cores):
        return len(set(cores)), tuple(sorted(set(cores)))
    raise ValueError(
        f"cores is {cores!r}; expected a number of at least 1 or, on Linux, a list of cores from 0 to {present - 1}."
    )
