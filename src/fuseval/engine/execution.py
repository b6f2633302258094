"""Runs a pass under a plan that has passed its checks."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
import torch

from .guard import generator_states, same_states, set_generator_states
from .job import Job, Outputs, R, Runner, Unfit
from .plan import Plan, describe
from .runners import Submit
from .screen import RANDOM, STATEFUL, Screening
from .windows import Window, concatenated


@dataclass
class Execution(Generic[R]):
    """Rows that the plan fails on go to the plain call. If the fault is the model's own, it is raised from there."""

    plan: Plan
    rows: int | None  # the cost per call
    submit: Submit
    runner: Runner[R]
    plain: Runner[R]
    seen: Screening[R]
    job: Job[R]
    failure: str | None = None  # why the plan was given up
    out_of_memory: bool = False
    _unfit: float = 0.0  # rises with each chunk that the program does not fit, and falls with each that it does

    def run(
        self,
        windows: Iterator[Window[R]],
        consume: Callable[[R, Outputs], None],
        advance: Callable[[float], Any],
        generators: tuple[Any, ...],
    ) -> None:
        """Lanes work on one window while the next is loaded and the last is scored.

        `generators` are the states from before the first window was loaded.
        """
        device = self.job.device
        watch_generators = same_states(generators, generator_states(device))  # unless the loader itself draws

        def finish(window: Window[R], results: list[Callable[[], Outputs]]) -> None:
            chunks, regrouped, parts = window.chunks(self.rows), window.regroups(self.rows), []
            size, failed_before = int(window.batches[0].costs.sum()) if regrouped else None, self.failure
            for chunk, result in zip(chunks, results, strict=True):
                parts.append(self._planned(result) or self._plainly(chunk, size))
                advance(len(window.batches) / len(chunks))
            if watch_generators and not (self.failure or same_states(generators, generator_states(device))):
                self.failure = RANDOM
            if self.failure and not failed_before:
                self._rewind([*results, *(result for _, later in pending for result in later)])
                if watch_generators:
                    set_generator_states(generators, device)
            if self.failure:
                done: Iterable[tuple[R, Outputs]] = ((batch, self.plain(batch, False)) for batch in window.batches)
            else:
                done = [(window.merged, concatenated(parts))] if regrouped else zip(chunks, parts, strict=True)
            for rows, outputs in done:
                consume(rows, outputs)

        ahead = self.plan.lanes if self.plan.lanes > 1 else 0  # calls that wait behind the oldest window's
        pending: deque[tuple[Window[R], list[Callable[[], Outputs]]]] = deque()
        for window in windows:
            calls = [
                dict if self.failure else self.submit(self.runner, chunk, False) for chunk in window.chunks(self.rows)
            ]
            pending.append((window, calls))
            while pending and sum(len(later) for _, later in list(pending)[1:]) >= ahead:
                finish(*pending.popleft())
        while pending:
            finish(*pending.popleft())

    def _planned(self, result: Callable[[], Outputs]) -> Outputs | None:
        if self.failure:
            return None
        try:
            outputs = result()
        except Unfit as unfit:
            self._unfit += 1
            self.failure = str(unfit) if self._unfit > 3 else None
        except Exception as error:
            memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
            self.out_of_memory |= memory
            self.failure = None if memory and self.rows else describe(error)
        else:
            self._unfit -= 0.5
            # The kernels may spread a NaN further than torch's would.
            if not self.plan.kernels or all(np.isfinite(value.float().numpy()).all() for value in outputs.values()):
                return outputs
        return None

    def _plainly(self, chunk: R, size: int | None) -> Outputs:
        """In pieces no larger than the loader's batches. Nothing, if the whole window has to be run again."""
        if self.failure:
            return {}
        try:
            outputs = concatenated([self.plain(piece, False) for piece in Window([chunk], "data").chunks(size)])
        except Exception as error:
            self.failure, outputs = describe(error), {}
        self.failure = self.failure or (STATEFUL if self.seen.state_changed() else None)
        return outputs

    def _rewind(self, results: list[Callable[[], Outputs]]) -> None:
        """Wait for the lanes to fall idle, and undo what the calls under the plan did to the model."""
        self.job.halt.set()
        for result in results if self.plan.lanes > 1 else ():
            with contextlib.suppress(Exception):
                result()
        self.job.halt.clear()
        self.seen.state.restore()
