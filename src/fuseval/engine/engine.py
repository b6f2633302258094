"""The engine as the evaluators see it: its options, `run`, `explain` and `release`."""

import contextlib
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..ops import backend
from .job import Job, Outputs, R
from .passes import Memory, Pass
from .plan import Plan
from .source import Source

_MOST_PLANS = 8


@dataclass
class Engine:
    """
    Attributes:
        tune: try the levers. False runs the model as the reference evaluators do.
        compile: also try Inductor.
        precision: "full", or "bf16" to run the model under bfloat16 autocast.
        graphs: True also tries CUDA graphs.
        process_group: share the pass among the processes of this `torch.distributed` group.
        progress: show a bar. None shows one on a terminal, once a pass has taken three seconds.
    """

    tune: bool = True
    compile: bool = False
    precision: str = "full"
    graphs: bool | None = None
    process_group: Any = None
    progress: bool | None = None
    source: Source = field(default_factory=Source, init=False, repr=False)
    _memories: dict[Hashable, Memory] = field(default_factory=dict, init=False, repr=False)
    _explanation: str = field(default="Nothing has run yet: call the evaluator first.", init=False, repr=False)

    def __post_init__(self) -> None:
        if self.precision not in ("full", "bf16"):
            raise ValueError(f"precision is {self.precision!r}; expected 'full' or 'bf16'.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memories": {}}

    def share(self, other: "Engine") -> None:
        """Keep plans and workers in `other`, which outlives this engine."""
        self._memories, self.source = other._memories, other.source

    def release(self) -> None:
        self._memories.clear()
        self.source.release()

    def explain(self) -> str:
        return self._explanation

    def run(
        self,
        job: Job[R],
        batches: Iterator[R],
        count: int | None,
        consume: Callable[[R, Outputs], None],
        patience: float = 0.0,
    ) -> None:
        """Call `consume(rows, outputs)` for the batches in order. The rows may be several batches merged.

        The first pass over a kind of job runs plainly for `patience` seconds before it plans.
        """
        self.__post_init__()  # the options may have been set since
        began, spent = time.perf_counter(), {"loading": 0.0, "scoring": 0.0}

        def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
            begin = time.perf_counter()
            result = function(*arguments)
            spent[name] += time.perf_counter() - begin
            return result

        loaded: Iterator[Any] = iter(lambda: timed("loading", next, batches, None), None)
        if (first := next(loaded, None)) is None:
            return
        loaded, plain = itertools.chain([first], loaded), Plan(bf16=self.precision == "bf16")
        memory, known = self._memory(job, first, plain)
        with self._bar(count) as advance:
            score, compile = functools.partial(timed, "scoring", consume), self.compile and self.tune
            total = math.inf if count is None else count
            one = Pass(job, memory, plain, total, score, advance, self.tune, compile, self._no_graphs(job))
            if job.obstacle or not (self.tune or plain.bf16):
                one.run_plain(loaded, job.obstacle or "tune=False")
            else:
                if patience and not (known or compile or plain.bf16 or torch.are_deterministic_algorithms_enabled()):
                    early = iter(lambda: next(loaded, None) if time.perf_counter() - began < patience else None, None)
                    one.run_plain(early, "a short first pass just runs")
                one.run(loaded)
        spent["checks"] = one.preparing
        spent["model"] = max(0.0, time.perf_counter() - began - sum(spent.values()))
        self._explanation = _explanation(one, spent)

    def _memory(self, job: Job[R], first: R, plain: Plan) -> tuple[Memory, bool]:
        """What is remembered of this kind of job, and whether it has been met before."""
        if not (self.tune or plain.bf16):
            return Memory(), False
        machine = (
            job.device,
            backend(job.device),
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
        )
        key = (job.key, job.dtype, job.most_batches, first.layout, machine, self.tune, self.compile, self.graphs, plain)
        known = self._memories.pop(key, None)
        if len(self._memories) >= _MOST_PLANS:
            del self._memories[next(iter(self._memories))]
        self._memories[key] = known or Memory()
        return self._memories[key], known is not None

    def _no_graphs(self, job: Job[R]) -> str | None:
        if job.device.type != "cuda":
            return "they need a CUDA device"
        if not (self.graphs and self.tune):
            return "pass graphs=True to try them"
        return None if job.recurring else "they need cache=True, which makes shapes recur"

    @contextlib.contextmanager
    def _bar(self, count: int | None) -> Iterator[Callable[[float], Any]]:
        if not (self.progress or (self.progress is None and sys.stderr is not None and sys.stderr.isatty())):
            yield lambda batches: None
            return
        from tqdm import tqdm

        layout = (
            "validating: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            if count
            else "validating: {n:.0f} batches, {elapsed}"
        )
        # The total leaves room for the rounding of fractional steps.
        with tqdm(total=count and count + 1e-6, bar_format=layout, delay=0 if self.progress else 3, leave=False) as bar:
            yield bar.update


def _explanation(one: Pass[Any], spent: dict[str, float]) -> str:
    used, device = one.used, one.job.device
    lines = [f"Scoring: {backend(device)} kernels on {device}."]
    lines += [f"Model: {'the plain call' if used.plan == one.plain else 'tuned'}; {used.reason}."]
    for lever, kept, gain, reason in used.verdicts:
        lines += [f"  {lever:<21} {'kept' if kept else 'not used':<9} {f'{gain:.2f}x' if gain else '':>6}  {reason}"]
    if one.dropped:
        lines += [f"A plan was dropped: {one.dropped}."]
    if one.plain.bf16:
        measured = "was not measured" if used.deviation is None else f"is {used.deviation:.1e} of the model's output"
        lines += [
            f"Precision: {'bf16' if used.plan.bf16 else 'full'}; the deviation of bf16 from full precision {measured}."
        ]
    shares = ", ".join(f"{name} {spent[name]:.3f} s" for name in ("loading", "checks", "model", "scoring"))
    return "\n".join([*lines, f"Time: {sum(spent.values()):.3f} s ({shares})."])
