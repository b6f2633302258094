"""One pass over the batches: screen the model, take up or make a plan, and run it."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import torch

from .choice import Choice
from .execution import Execution, Stale
from .internals import uncompiled
from .job import Blocked, Job, Outputs, R, discrepancy
from .lanes import single_threaded
from .plan import Plan
from .runners import eager
from .screen import Faulty, Screening, Unsettled, screen
from .trials import Trials, now
from .windows import Rewindable, windows

SHORTEST = 0.02  # seconds; a shorter plain pass can't repay the checks


@dataclass
class Memory:
    """What an engine remembers of a kind of job."""

    choice: Choice | None = None
    seconds: float | None = None  # of a brief plain run of one batch
    deviation: float | None = None  # of bfloat16 from full precision


@dataclass
class Pass(Generic[R]):
    job: Job[R]
    memory: Memory
    plain: Plan
    count: float  # of batches; infinite if unknown
    consume: Callable[[R, Outputs], None]
    advance: Callable[[float], Any]  # the progress bar, by a number of batches
    tune: bool
    compile: bool
    no_graphs: str | None  # the reason not to try CUDA graphs
    preparing: float = 0.0  # seconds spent on screening, planning and checks
    dropped: str | None = None  # why a plan failed its check, or was given up
    used: Choice = field(init=False)

    def run_plain(self, batches: Iterable[R], reason: str) -> None:
        self.used, run = Choice(self.plain, reason, deviation=self.memory.deviation), eager(self.job, self.plain)
        for batch in batches:
            self.consume(batch, run(batch, False))
            self.advance(1)

    def run(self, batches: Iterator[R]) -> None:
        for first in batches:
            rest: Iterable[R] = itertools.chain([first], batches)
            reason = None if self.memory.choice else self._why_not_plan(first)
            if not (reason or self._settled_on_plain()):
                if first.costs.max() < self.job.least_cost:
                    self.run_plain([first], "the batches are too small to tell anything from")
                    continue
                with contextlib.ExitStack() as stack:
                    rest, reason = self._run_tuned(first, batches, stack)
            if rest != ():
                self.run_plain(rest, reason or "")
                self.used = self._settled_on_plain() or self.used
            return

    def _settled_on_plain(self) -> Choice | None:
        choice = self.memory.choice
        return choice if choice and choice.plan == self.plain else None

    def _give_up(self, reason: str) -> None:
        """For good: a model that was seen to keep state may only seem to have stopped."""
        self.memory.choice = Choice(self.plain, reason, deviation=self.memory.deviation)

    def _why_not_plan(self, first: R) -> str | None:
        seconds, runs = self.memory.seconds, self.job.repeats * self.count
        if not self.tune:
            return None if seconds is None else "tune=False"  # bfloat16's deviation is measured first
        # The checks alone make a brief run of one row.
        short = runs * len(first.costs) <= 2 or (seconds is not None and seconds * runs < SHORTEST)
        asked = self.compile or not self.no_graphs or torch.are_deterministic_algorithms_enabled()
        return "the pass is too short to repay any lever" if short and not asked else None

    def _run_tuned(self, first: R, later: Iterator[R], stack: contextlib.ExitStack) -> tuple[Iterable[R], str | None]:
        """Returns the batches that are left for the plain call, and the reason unless it is remembered."""
        memory, rest, began = self.memory, itertools.chain([first], later), time.perf_counter()
        if memory.choice and memory.choice.plan.lanes > 1:
            stack.enter_context(single_threaded(memory.choice.plan.lanes))
        outputs = None
        try:
            try:
                seen = self._screen(first)
            except Unsettled:
                # The model sets itself up on its first real batch. If it then stays the same, that run is
                # repeated under the plan, so that this pass gives the same bits as the next.
                outputs = eager(self.job, self.plain)(first, False)
                seen = self._screen(first)
        except Blocked as blocked:
            if not isinstance(blocked, Faulty):
                self._give_up(str(blocked))
            if outputs is not None:
                self.consume(first, outputs)
            return rest if outputs is None else later, str(blocked)
        expected = None if memory.choice else self._measure(first, seen)
        if expected is not None and (reason := self._why_not_plan(first)):
            return rest, reason

        self.preparing, batches = time.perf_counter() - began, Rewindable(rest)
        if not self._execute(seen, batches):
            stack.close()
            began = time.perf_counter()
            seen_again = self._plan(first, batches, expected)
            self.preparing += time.perf_counter() - began
            if not (seen_again and self._execute(seen_again, batches)):
                if memory.choice is None:
                    self._give_up("no plan passes its check")
                return batches.for_the_last_time(), None
        return (), None

    def _screen(self, first: R) -> Screening[R]:
        choice, plain = self.memory.choice, eager(self.job, Plan())
        with uncompiled():
            if first.layout is not None and not (choice and choice.plan.rows is None):
                with contextlib.suppress(Faulty):  # the model may insist on its batch size
                    return screen(self.job, plain, first, whole=False)
            return screen(self.job, plain, first, whole=True)

    def _measure(self, first: R, seen: Screening[R]) -> Outputs:
        """Time the plain call on the first batch, and return its outputs in full precision."""
        job, memory, run = self.job, self.memory, eager(self.job, self.plain)
        times: list[float] = []
        try:
            while len(times) < 3 and sum(times) < (0.1 if len(times) > 1 else 0.5):  # the first run may be cold
                begin = now(job.device)
                outputs = run(first, True)
                times.append(now(job.device) - begin)
            memory.seconds = min(times)
            expected = eager(job, Plan())(first, True) if self.plain.bf16 else outputs
            memory.deviation = discrepancy(outputs, expected, job.error_scale) if self.plain.bf16 else None
            return expected
        finally:
            seen.state.restore()

    def _plan(self, first: R, batches: Rewindable[R], expected: Outputs | None) -> Screening[R] | None:
        """Choose a plan. Unless it is the plain one, screen the model again, as a later pass would."""
        memory, choice = self.memory, Choice(self.plain, "")
        try:
            seen = self._screen(first)
            expected, choice.deviation = expected or self._measure(first, seen), memory.deviation
            trials = Trials(self.job, seen, next(windows(iter(batches))), choice, expected, memory.seconds or 0.0)
            with uncompiled():
                memory.choice = trials.run(self.count, self.compile, self.no_graphs)
            return None if self._settled_on_plain() else self._screen(first)
        except Blocked as blocked:
            memory.choice, self.dropped = None, str(blocked)
            return None

    def _execute(self, seen: Screening[R], batches: Rewindable[R]) -> bool:
        """Run the pass under the remembered plan; or forget the plan, if it no longer holds."""
        if (choice := self.memory.choice) is None:
            return False
        execution = Execution(self.job, choice, seen, eager(self.job, self.plain), self.consume, self.advance)
        try:
            execution.run(iter(batches), batches.forget)
        except Stale as stale:
            self.memory.choice, self.dropped = None, str(stale)
            return False
        finally:
            self.preparing += execution.checking
        self.used = choice
        if execution.failure:
            self.dropped = execution.failure
            self._give_up(execution.failure)
        elif execution.out_of_memory and execution.rows:
            fewer = max(1, execution.rows // 2)
            self.memory.choice = replace(choice, plan=replace(choice.plan, rows=fewer))
        return True
