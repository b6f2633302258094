"""One pass over the batches: screen the model, take up or make a plan, and run it."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import numpy as np
import torch

from .internals import uncompiled
from .job import Blocked, Job, Outputs, R, Runner, Unfit, discrepancy
from .lanes import single_threaded
from .plan import Plan, describe
from .runners import Submit, eager
from .screen import Screening, Unsettled, screen
from .trials import Choice, Trials, now, started
from .windows import Window, concatenated, windows

SHORTEST = 0.02  # seconds; a shorter plain pass can't repay the checks


class Faulty(Blocked):
    """The model failed under observation. If the fault is its own, the plain call raises it again."""


@dataclass
class Memory:
    """What an engine remembers of a kind of job."""

    choice: Choice | None = None
    seconds: float | None = None  # of a brief plain run of one batch
    deviation: float | None = None


@dataclass
class Pass(Generic[R]):
    job: Job[R]
    memory: Memory
    plain: Plan
    count: float  # of batches; infinite if unknown
    consume: Callable[[R, Outputs], None]
    advance: Callable[[float], Any]  # the progress bar, by a number of batches
    compile: bool
    graphs: str | None  # the reason not to try them
    preparing: float = 0.0  # seconds spent on screening, planning and checks
    dropped: str | None = None  # why a plan failed its check
    used: Choice = field(init=False)

    def run_plain(self, batches: Iterable[R], reason: str) -> None:
        self.used, run = Choice(self.plain, reason, deviation=self.memory.deviation), eager(self.job, self.plain)
        for batch in batches:
            self.consume(batch, run(batch, False))
            self.advance(1)

    def run(self, first: R, rest: Iterator[R], tune: bool) -> None:
        while first.costs.max() < self.job.least_cost:
            self.run_plain([first], "the batches are too small to tell anything from")
            if (following := next(rest, None)) is None:
                return None
            first = following
        memory, everything = self.memory, itertools.chain([first], rest)
        if memory.choice and memory.choice.plan == self.plain:
            self.run_plain(everything, "")
            self.used = memory.choice
            return
        if memory.seconds is not None and not memory.choice and (reason := self._why_not_plan(tune)):
            return self.run_plain(everything, reason)

        with contextlib.ExitStack() as stack:
            if memory.choice and memory.choice.plan.lanes > 1:
                stack.enter_context(single_threaded(memory.choice.plan.lanes))
            fallback = self._run_tuned(first, rest, tune, stack)
        if fallback:
            self.run_plain(*fallback)
            self.used = memory.choice if memory.choice and memory.choice.plan == self.plain else self.used

    def _run_tuned(self, first: R, rest: Iterator[R], tune: bool, stack: contextlib.ExitStack) -> tuple[Iterable[R], str] | None:
        """Returns the batches that are left for the plain call, if any, and the reason."""
        memory, everything, began = self.memory, itertools.chain([first], rest), time.perf_counter()
        try:
            seen = self._screen(first)
        except Unsettled:
            # The model sets itself up on its first real batch. If it then stays the same, that run is
            # repeated under the plan, so that this pass gives the same bits as the next.
            outputs = eager(self.job, self.plain)(first, False)
            try:
                seen = self._screen(first)
            except Blocked as blocked:
                self.consume(first, outputs)
                return rest, self._give_up(str(blocked))
        except Faulty as fault:
            return everything, str(fault)
        except Blocked as blocked:
            return everything, self._give_up(str(blocked))

        expected = None if memory.choice else self._measure(first, seen)
        if expected is not None and (reason := self._why_not_plan(tune)):
            return everything, reason
        stream = windows(everything)
        loading = time.perf_counter()
        window = next(stream)
        began += time.perf_counter() - loading
        ready = self._take_up(seen, window, stack)
        if ready is None:
            stack.close()
            try:
                self._plan(first, window, expected)
                ready = self._take_up(self._screen(first), window, stack)
            except Blocked as blocked:
                self._give_up(str(blocked))
        self.preparing, stream = time.perf_counter() - began, itertools.chain([window], stream)
        if ready is None:
            return (batch for window in stream for batch in window.batches), "the plan failed its check"
        self._execute(stream, *ready)
        return None

    def _give_up(self, reason: str) -> str:
        """For good: a model that was seen to keep state may only seem to have stopped."""
        self.memory.choice = Choice(self.plain, reason, deviation=self.memory.deviation)
        return reason

    def _why_not_plan(self, tune: bool) -> str | None:
        if not tune:
            return "tune=False"
        short = (self.memory.seconds or 0.0) * self.job.repeats * self.count < SHORTEST
        asked = self.compile or not self.graphs or torch.are_deterministic_algorithms_enabled()
        return "the pass is too short to repay any lever" if short and not asked else None

    def _screen(self, first: R) -> Screening[R]:
        choice, plain = self.memory.choice, eager(self.job, Plan())
        with uncompiled():
            if first.layout is not None and not (choice and choice.plan.rows is None):
                try:
                    return screen(self.job, plain, first, whole=False)
                except Blocked:
                    raise
                except Exception:
                    pass  # the model may insist on its batch size
            try:
                return screen(self.job, plain, first, whole=True)
            except Blocked:
                raise
            except Exception as error:
                raise Faulty(describe(error)) from None

    def _measure(self, first: R, seen: Screening[R]) -> Outputs:
        """Time the plain call on the first batch, and return its outputs in full precision."""
        job, memory, run = self.job, self.memory, eager(self.job, self.plain)
        times: list[float] = []
        try:
            while len(times) < 3 and sum(times) < 0.1:
                begin = now(job.device)
                outputs = run(first, True)
                times.append(now(job.device) - begin)
            memory.seconds = min(times)
            expected = eager(job, Plan())(first, True) if self.plain.bf16 else outputs
            memory.deviation = discrepancy(outputs, expected, job.floor) if self.plain.bf16 else None
            return expected
        finally:
            seen.state.restore()

    def _plan(self, first: R, window: Window[R], expected: Outputs | None) -> None:
        memory = self.memory
        memory.choice = None
        seen = self._screen(first)
        expected = expected or self._measure(first, seen)
        choice = Choice(self.plain, "", deviation=memory.deviation)
        trials = Trials(self.job, seen, window, choice, expected, memory.seconds or 0.0)
        with uncompiled():
            memory.choice = trials.run(self.count, self.compile, self.graphs)

    def _take_up(
        self, seen: Screening[R], window: Window[R], stack: contextlib.ExitStack
    ) -> tuple[Submit, Runner[R], int | None] | None:
        """Start the remembered plan, or forget it if it no longer holds."""
        choice = self.memory.choice
        if choice is None or choice.plan == self.plain:
            return None
        try:
            ready = stack.enter_context(started(self.job, choice, seen, window))
        except Exception as error:
            self.memory.choice, self.dropped = None, describe(error)
            return None
        self.used = choice
        return ready

    def _execute(self, stream: Iterator[Window[R]], submit: Submit, runner: Runner[R], rows: int | None) -> None:
        """Lanes work on one window while the next is loaded and the last is scored."""
        lanes = self.used.plan.lanes
        pending: deque[tuple[Window[R], list[R], list[Callable[[], Outputs]]]] = deque()
        for window in stream:
            chunks = window.chunks(rows)
            pending.append((window, chunks, [submit(runner, chunk, False) for chunk in chunks]))
            while pending and sum(len(later) for _, later, _ in list(pending)[1:]) >= lanes * (lanes > 1):
                self._finish(*pending.popleft(), rows)
        while pending:
            self._finish(*pending.popleft(), rows)

    def _finish(self, window: Window[R], chunks: list[R], results: list[Callable[[], Outputs]], rows: int | None) -> None:
        parts = []
        for chunk, result in zip(chunks, results, strict=True):
            parts.append(self._result(window, chunk, result, split=rows is not None and chunk.layout is not None))
            self.advance(len(window.batches) / len(chunks))
        if rows is not None and chunks[0].layout is not None:
            self.consume(window.merged, concatenated(parts))
        else:
            for chunk, outputs in zip(chunks, parts, strict=True):
                self.consume(chunk, outputs)

    def _result(self, window: Window[R], chunk: R, result: Callable[[], Outputs], split: bool) -> Outputs:
        """A chunk's outputs; from the plain call if anything is amiss. An error of the model's own comes from there."""
        plan, failure = self.used.plan, None
        try:
            if self.memory.choice and self.memory.choice.plan == self.plain:
                raise Unfit  # the plan was given up in this pass
            outputs = result()
            # A Winograd tile spreads a NaN further than the convolution would.
            if not (plan.traced and plan.kernels) or all(np.isfinite(v.float().numpy()).all() for v in outputs.values()):
                return outputs
        except Unfit:
            pass
        except Exception as error:
            failure = "memory" if _out_of_memory(error) else describe(error)
        size = int(window.batches[0].costs.sum()) if split else None
        run = eager(self.job, self.plain)
        outputs = concatenated([run(piece, False) for piece in Window([chunk], "data").chunks(size)])
        if failure == "memory" and plan.rows:
            self.memory.choice = replace(self.used, plan=replace(plan, rows=max(1, plan.rows // 2)))
        elif failure:
            self._give_up(f"the plan was given up: {failure}")
        return outputs


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
