"""Chooses a plan on the user's real batches, and checks it again in every pass."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import torch

from ..ops import backend
from .guard import modules_of
from .job import Blocked, Job, Outputs, R, Runner, discrepancy
from .plan import Plan, Situation, Verdict, describe, search
from .runners import Kept, Submit, build, eager, setting
from .screen import Screening, probe_rows
from .windows import Window, concatenated

_CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d
_QUICK = 0.03  # seconds of plain work that make a trial
_EXTRA_MEMORY = {"cpu": 256 << 20, "cuda": 1 << 30}  # for activations, beyond those of the loader's batch


@dataclass
class Choice:
    """A plan, and what was learnt in making it."""

    plan: Plan
    reason: str
    verdicts: list[Verdict] = field(default_factory=list)
    deviation: float | None = None  # of bfloat16 from full precision
    ops: list[Any] | None = None  # of the call whose rows were last probed thoroughly
    kept: Kept = field(default_factory=Kept)
    threads: int = 1  # chunks are cut for this many lanes, used or not, so that both trials share one trace


def now(device: torch.device) -> float:
    """The time, once the device has caught up."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(*[device] * (device.type == "cuda"))
    return time.perf_counter()


def _tolerance(job: Job[R], plan: Plan, choice: Choice) -> float:
    # By default cuDNN convolves in TF32 or not, depending on the batch size.
    convolves = job.device.type == "cuda" and any(isinstance(m, _CONVOLUTIONS) for m in modules_of(job.model))
    return max(
        1e-9 if job.dtype == torch.float64 else 2e-3 if convolves else 5e-5, 3 * (choice.deviation or 0.0) * plan.bf16
    )


def _agree(job: Job[R], got: Outputs, expected: Outputs, tolerance: float) -> None:
    if (gap := discrepancy(got, expected, job.size)) > tolerance:
        raise Blocked(f"it differs from the plain call by {gap:.1e}")


@contextlib.contextmanager
def started(
    job: Job[R], choice: Choice, seen: Screening[R], window: Window[R]
) -> Iterator[tuple[Submit, Runner[R], int | None]]:
    """Check a plan against the model as it is now, and set it up. The last item is the cost per call."""
    plan, tolerance = choice.plan, _tolerance(job, choice.plan, choice)
    if plan.lanes > 1 and seen.scratch and not plan.traced:
        raise Blocked("the model keeps intermediate results between calls")
    with setting(job, plan) as submit:
        try:
            rows = window.balanced(plan.rows, choice.threads)
            chunks = window.chunks(rows)
            runner = build(job, plan, chunks, choice.kept, seen.fingerprint, tolerance)
            outputs = submit(runner, seen.rows, True)
            if plan.rows is not None:
                probe_rows(
                    job, eager(job, Plan()), seen, _tolerance(job, Plan(), choice), choice.ops != seen.fingerprint.ops
                )
                choice.ops = seen.fingerprint.ops
            _agree(job, outputs(), seen.outputs, tolerance)
        finally:
            seen.state.restore()
        yield submit, runner, rows


@dataclass
class Trials(Generic[R]):
    job: Job[R]
    seen: Screening[R]
    window: Window[R]  # the first of the pass
    choice: Choice  # the plain one, to be improved
    expected: Outputs  # of a brief plain run of the first batch, in full precision
    seconds: float  # that such a run takes at the plain plan's precision

    def run(self, batches: float, compile: bool, graphs: str | None) -> Choice:
        """Plan for a pass of that many batches. `graphs` is the reason not to try CUDA graphs."""
        job, choice, began = self.job, self.choice, time.perf_counter()
        at = self._situation(compile, graphs)
        choice.threads = at.threads if at.device == "cpu" else 1
        work = job.repeats * (at.total if self.window.end == "data" else max(at.total, batches * at.batch))
        plain, timed = self.seconds / at.batch, not torch.are_deterministic_algorithms_enabled()

        def has_time(plan: Plan, best: float) -> bool:
            """Planning may take a second or so, a tenth of a plain pass, and what it has saved so far."""
            trial = 2 * best * (plan.rows or at.batch) * plan.lanes
            return time.perf_counter() - began + trial < min(1.4 + work * (1.1 * plain - best), 60)

        try:
            plan, best, choice.verdicts = search(choice.plan, plain, at, self._trial, has_time if timed else None)
        finally:
            self.seen.state.restore()
        if plan == choice.plan or (timed and best * work + self._overhead(plan) > plain * work):
            choice.reason = "no lever repays its checks"
            choice.verdicts = [
                v._replace(kept=False, reason="the pass is too short for it") if v.kept else v for v in choice.verdicts
            ]
            choice.kept = Kept()
        else:
            choice.plan, choice.reason = (plan, f"in its trial the model call was {plain / best:.1f}x as fast")
        return choice

    def _situation(self, compile: bool, graphs: str | None) -> Situation:
        job, seen, first = self.job, self.seen, self.window.batches[0]
        batch, row, mixes = int(first.costs.sum()), math.ceil(first.costs.mean()), None
        try:
            if first.layout is None:
                raise Blocked("these batches can't be merged or split")
            probe_rows(job, eager(job, Plan()), seen, _tolerance(job, Plan(), self.choice), thorough=True)
            self.choice.ops = seen.fingerprint.ops
            self._agree_at_the_start(eager(job, Plan())(first.take(0, 1), True), Plan())
        except Exception as error:
            mixes = describe(error)
        room = batch + _EXTRA_MEMORY.get(job.device.type, 0) * int(seen.rows.costs.sum()) // max(seen.memory, 1)
        cpu, timed = job.device.type == "cpu", not torch.are_deterministic_algorithms_enabled()
        return Situation(
            device=job.device.type,
            threads=torch.get_num_threads(),
            kernels=backend(job.device) == "cpp" and job.dtype == torch.float32,
            fuses=job.fuses,
            grad=job.grad,
            regroups_untraced=job.regroups_branching,
            unit=job.unit,
            batch=batch,
            row=row,
            start=min(batch, max(2 * row, int(batch * _QUICK / self.seconds))) if cpu and timed else batch,
            most=room if job.most_batches is None else job.most_batches * batch,
            room=room,
            uniform=self.window.end != "layout",
            total=self.window.cost,
            mixes=mixes,
            scratch=seen.scratch,
            compile=compile,
            graphs=graphs,
        )

    def _trial(self, plan: Plan) -> float:
        """Seconds per unit of cost for a brief run, if the plan agrees with the plain call."""
        job, tolerance = self.job, _tolerance(self.job, plan, self.choice)
        chunks = self.window.chunks(self.window.balanced(plan.rows, self.choice.threads))
        quick = job.repeats == 1 and self.seconds * chunks[0].costs.sum() < _QUICK * self.window.batches[0].costs.sum()
        sample = chunks[: plan.lanes * (2 if quick else 1)]
        with setting(job, plan) as submit:
            runner = build(job, plan, chunks, self.choice.kept, self.seen.fingerprint, tolerance)

            def lap(repeats: int) -> tuple[float, list[Outputs]]:
                begin = now(job.device)
                results = [submit(runner, chunk, True) for _ in range(repeats) for chunk in sample]
                outputs = [result() for result in results][: len(sample)]
                return (now(job.device) - begin) / repeats, outputs

            took, outputs = lap(1)
            self._agree_at_the_start(concatenated(outputs), plan)
            for _ in range(3 if took < _QUICK / 2 else took < 10 * _QUICK):
                took = min(took, lap(math.ceil(0.003 / took))[0])
        return took / sum(int(chunk.costs.sum()) for chunk in sample)

    def _agree_at_the_start(self, got: Outputs, plan: Plan) -> None:
        """Compare the rows that `got` shares with the first batch."""
        shared = {name: min(len(got.get(name, value)), len(value)) for name, value in self.expected.items()}
        got, expected = (
            {name: v[: shared.get(name)] for name, v in outputs.items()} for outputs in (got, self.expected)
        )
        _agree(self.job, got, expected, _tolerance(self.job, plan, self.choice))

    def _overhead(self, plan: Plan) -> float:
        """The seconds that a pass spends on checking and setting up the plan."""
        if plan.compiled or plan.graphs or plan.rows is None:
            return 3 * self.seconds * (plan.rows is None)
        choice = self.choice
        begin = now(self.job.device)
        with contextlib.suppress(Blocked), started(self.job, replace(choice, plan=plan), self.seen, self.window):
            return now(self.job.device) - begin
        return math.inf
