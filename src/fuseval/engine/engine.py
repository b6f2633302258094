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
from .explanation import explanation
from .job import Job, Outputs, R
from .passes import Memory, Pass
from .plan import Plan
from .source import Source
from .windows import stretches

_MOST_PLANS = 16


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
        plain, compile = Plan(bf16=self.precision == "bf16"), self.compile and self.tune
        waits = patience and not (compile or plain.bf16 or torch.are_deterministic_algorithms_enabled())
        score, total = functools.partial(timed, "scoring", consume), math.inf if count is None else count
        passes: list[Pass[R]] = []

        def while_patient(rest: Iterator[R]) -> Iterator[R]:
            return iter(lambda: next(rest, None) if time.perf_counter() - began < patience else None, None)

        with self._bar(count) as advance:
            for stretch in stretches(loaded, split=self.tune and not job.obstacle):
                first = next(stretch)
                rest = itertools.chain([first], stretch)
                memory, known = self._memory(job, first, plain, len(passes))
                one = Pass(job, memory, plain, total, score, advance, self.tune, compile, self._no_graphs(job))
                passes.append(one)
                if job.obstacle or not (self.tune or plain.bf16):
                    one.run_plain(rest, job.obstacle or "tune=False")
                    continue
                if waits and not known:
                    one.run_plain(while_patient(rest), "a short first pass just runs")
                one.run(rest)
        if passes:
            spent["checks"] = sum(one.preparing for one in passes)
            spent["model"] = max(0.0, time.perf_counter() - began - sum(spent.values()))
            self._explanation = explanation(passes, spent)

    def _memory(self, job: Job[R], first: R, plain: Plan, stretch: int) -> tuple[Memory, bool]:
        """What is remembered of this kind of job, and whether it has been met before."""
        if not (self.tune or plain.bf16):
            return Memory(), False
        machine = (
            job.device,
            backend(job.device),
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
        )
        options = self.tune, self.compile, self.graphs, plain
        key = job.key, job.dtype, job.most_batches, stretch, first.layout, machine, options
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
