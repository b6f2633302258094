"""Runs a pass under a plan, and checks the plan before any result is used."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
import torch

from ..ops.fallback import wide
from .choice import Choice
from .guard import generator_states, same_states, set_generator_states
from .job import Blocked, Job, Outputs, R, Runner, Unfit
from .plan import describe
from .runners import Submit, build, setting
from .screen import RANDOM, STATEFUL, Screening
from .windows import Window, concatenated, windows

Result = Callable[[], Outputs]  # waits for a call's outputs


class Stale(Blocked):
    """The plan no longer holds. Nothing has been scored yet."""


@dataclass
class Execution(Generic[R]):
    """Rows that the plan fails on go to the plain call. If the fault is the model's own, it is raised from there."""

    job: Job[R]
    choice: Choice
    seen: Screening[R]
    plain: Runner[R]
    consume: Callable[[R, Outputs], None]
    advance: Callable[[float], Any]
    rows: int | None = None  # the cost per call
    checking: float = 0.0  # seconds
    failure: str | None = None  # why the plan was given up
    out_of_memory: bool = False
    _unfit: float = 0.0  # rises with each chunk that the program does not fit, and falls with each that it does

    def run(self, batches: Iterator[R], checked: Callable[[], None]) -> None:
        """Raise `Stale`, or call `checked` and score. Lanes work on one window while the next is loaded."""
        job, plan = self.job, self.choice.plan
        before, stream = generator_states(job.device), windows(batches)
        window = next(stream)
        # A draw shows in the generators, unless the loader draws too.
        self._generators = before if same_states(before, generator_states(job.device)) else None
        self.rows = window.balanced(plan.rows, self.choice.threads)
        self._pending: deque[tuple[Window[R], list[Result]]] = deque()

        with setting(job, plan) as submit:
            with self._check():
                if plan.lanes > 1 and self.seen.scratch and not plan.traced:
                    raise Blocked("the model keeps intermediate results between calls")
                runner = build(job, plan, window.chunks(self.rows), self.choice, self.seen.fingerprint)
                # The screened row is run again under the plan, unless the real results will hold it.
                row = self._screened_row if job.brief_is_whole else submit(runner, self.seen.rows, True)
                self.choice.probe(job, self.seen)
                if job.brief_is_whole:
                    self._submit(window, submit, runner)
                self.choice.agree(job, plan, row(), self.seen.outputs)
            checked()

            ahead = plan.lanes if plan.lanes > 1 else 0  # calls that wait behind the oldest window's
            for following in stream if self._pending else itertools.chain([window], stream):
                self._submit(following, submit, runner)
                while self._pending and sum(len(later) for _, later in list(self._pending)[1:]) >= ahead:
                    self._finish(*self._pending.popleft())
            while self._pending:
                self._finish(*self._pending.popleft())

    @contextlib.contextmanager
    def _check(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except Exception as error:
            raise Stale(describe(error)) from error
        finally:
            self.seen.state.restore()
            self.checking += time.perf_counter() - began

    def _submit(self, window: Window[R], submit: Submit, runner: Runner[R]) -> None:
        chunks = window.chunks(self.rows)
        self._pending.append((window, [dict if self.failure else submit(runner, chunk, False) for chunk in chunks]))

    def _screened_row(self) -> Outputs:
        """Its outputs among the real results, where a whole run is a brief one."""
        window, results = self._pending[0]
        chunks, number, position = window.chunks(self.rows), 0, self.seen.position
        while position is not None and position >= len(chunks[number].costs):
            number, position = number + 1, position - len(chunks[number].costs)
        outputs = results[number]()
        results[number] = outputs.copy  # without lanes, a result is computed each time it is asked for
        return outputs if position is None else self.job.outputs_of(outputs, chunks[number], position)

    def _finish(self, window: Window[R], results: list[Result]) -> None:
        chunks, regrouped, parts = window.chunks(self.rows), window.regroups(self.rows), []
        size, failed_before = int(window.batches[0].costs.sum()) if regrouped else None, self.failure
        for chunk, result in zip(chunks, results, strict=True):
            parts.append(self._planned(result) or self._plainly(chunk, size))
            self.advance(len(window.batches) / len(chunks))
        if self._generators and not (self.failure or same_states(self._generators, generator_states(self.job.device))):
            self.failure = RANDOM
        if self.failure and not failed_before:
            self._rewind([*results, *(result for _, later in self._pending for result in later)])
        if self.failure:
            done: Iterable[tuple[R, Outputs]] = ((batch, self.plain(batch, False)) for batch in window.batches)
        else:
            done = [(window.merged, concatenated(parts))] if regrouped else zip(chunks, parts, strict=True)
        for rows, outputs in done:
            self.consume(rows, outputs)

    def _planned(self, result: Result) -> Outputs | None:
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
            if not self.choice.plan.kernels or all(np.isfinite(wide(v).numpy()).all() for v in outputs.values()):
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

    def _rewind(self, results: list[Result]) -> None:
        """Wait for the lanes to fall idle, and undo what the calls under the plan did."""
        self.job.halt.set()
        for result in results if self.choice.plan.lanes > 1 else ():
            with contextlib.suppress(Exception):
                result()
        self.job.halt.clear()
        self.seen.state.restore()
        if self._generators:
            set_generator_states(self._generators, self.job.device)
