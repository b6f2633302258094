"""Tries plans on the user's real batches."""

import math
import time
from dataclasses import dataclass, replace
from typing import Generic

import torch

from ..ops import backend
from .choice import Choice
from .job import Blocked, Job, Outputs, R
from .plan import Plan, Situation, describe, search
from .runners import build, eager, setting
from .screen import Screening
from .windows import Window, concatenated

_QUICK = 0.03  # seconds of plain work that make a trial
_EXTRA_MEMORY = {"cpu": 256 << 20, "cuda": 1 << 30}  # for activations, beyond those of the loader's batch
_PROBE_MEMORY = 8 << 30  # by the generous estimate


def now(device: torch.device) -> float:
    """The time, once the device has caught up."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(*[device] * (device.type == "cuda"))
    return time.perf_counter()


@dataclass
class Trials(Generic[R]):
    job: Job[R]
    seen: Screening[R]
    window: Window[R]  # the first of the pass
    choice: Choice  # the plain one, to be improved
    expected: Outputs  # of a brief plain run of the first batch, in full precision
    seconds: float  # that such a run takes at the plain plan's precision

    def run(self, batches: float, compile: bool, no_graphs: str | None) -> Choice:
        """Plan for a pass of that many batches. `no_graphs` is the reason not to try CUDA graphs."""
        job, choice, began = self.job, self.choice, time.perf_counter()
        timed = not torch.are_deterministic_algorithms_enabled()
        at = self._situation(compile, no_graphs, timed)
        choice.threads = at.threads if at.device == "cpu" else 1
        work = job.repeats * (at.total if self.window.end == "data" else max(at.total, batches * at.batch))
        plain = self.seconds / at.batch

        def has_time(plan: Plan, best: float, main: bool) -> bool:
            """Planning may take a second or so, a tenth of a plain pass, and what it has saved so far."""
            trial, spent = 2 * best * (plan.rows or at.batch) * plan.lanes, 0 if main else time.perf_counter() - began
            return spent + trial < min(1.4 + work * (1.1 * plain - min(best, plain)), 60)

        try:
            plan, best, choice.verdicts = search(choice.plan, plain, at, self._trial, has_time if timed else None)
        finally:
            self.seen.state.restore()
        if plan == choice.plan or (timed and best * work + self._overhead(plan) > plain * work):
            short = "its checks would cost more than it saves"
            verdicts = [v._replace(kept=False, reason=short) if v.kept else v for v in choice.verdicts]
            return Choice(choice.plan, "no lever both applies and pays", verdicts, choice.deviation)
        choice.plan, choice.reason = plan, f"in its trial the model call was {plain / best:.1f}x as fast"
        return choice

    def _situation(self, compile: bool, no_graphs: str | None, timed: bool) -> Situation:
        job, seen, first = self.job, self.seen, self.window.batches[0]
        batch, row, mixes = int(first.costs.sum()), math.ceil(first.costs.mean()), None
        try:
            if first.why_whole:
                raise Blocked(first.why_whole)
            if 3 * seen.memory > max(_PROBE_MEMORY, seen.memory * batch // int(seen.rows.costs.sum())):
                raise Blocked("probing three such rows would need too much memory")
            self.choice.probe(job, seen, always=True)
            self._agree_at_the_start(eager(job, Plan())(first.take(0, 1), True), Plan())
        except Exception as error:
            mixes = describe(error)
        room = batch + _EXTRA_MEMORY.get(job.device.type, 0) * int(seen.rows.costs.sum()) // max(seen.memory, 1)
        splits = timed and job.device.type == "cpu"
        return Situation(
            device=job.device.type,
            threads=torch.get_num_threads(),
            kernels=backend(job.device) == "cpp" and job.dtype in (torch.float32, torch.float64),
            fuses=job.fuses,
            grad=job.grad,
            regroups_branching=job.regroups_branching,
            unit=job.unit,
            batch=batch,
            row=row,
            start=min(batch, max(2 * row, int(batch * _QUICK / self.seconds))) if splits else batch,
            most=room if job.most_batches is None else job.most_batches * batch,
            room=room,
            uniform=self.window.end != "layout",
            total=self.window.cost,
            mixes=mixes,
            scratch=seen.scratch,
            compile=compile,
            no_graphs=no_graphs,
        )

    def _chunks(self, plan: Plan) -> list[R]:
        return self.window.chunks(self.window.balanced(plan.rows, self.choice.threads))

    def _trial(self, plan: Plan) -> float:
        """Seconds per unit of cost for a brief run, if the plan agrees with the plain call."""
        job, chunks = self.job, self._chunks(plan)
        quick = (
            job.brief_is_whole and self.seconds * chunks[0].costs.sum() < _QUICK * self.window.batches[0].costs.sum()
        )
        sample = chunks[: plan.lanes * (2 if quick else 1)]
        with setting(job, plan) as submit:
            runner = build(job, plan, chunks, self.choice, self.seen.fingerprint)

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
        self.choice.agree(self.job, plan, got, expected)

    def _overhead(self, plan: Plan) -> float:
        """The seconds that a pass spends on screening, checking and setting up the plan."""
        job, choice = self.job, replace(self.choice, plan=plan)
        if plan.rows is None:
            return 3 * self.seconds
        begin = now(job.device)
        with setting(job, plan):
            build(job, plan, self._chunks(plan), choice, self.seen.fingerprint)
            choice.probe(job, self.seen)
        return 1.5 * (now(job.device) - begin)
