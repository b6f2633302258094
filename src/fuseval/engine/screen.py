"""Finds out, on a single row, whether a model may be called in other ways than the plain one."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from torch import Tensor

from .guard import generator_states, same_states, set_generator_states
from .job import Blocked, Job, Outputs, R, Runner, discrepancy
from .plan import describe
from .snapshot import ABSENT, Snapshot
from .tape import without_host_reads
from .watch import Fingerprint, Poison, memory

RANDOM = "the model draws random numbers"
STATEFUL = "the model keeps state between calls"


class Faulty(Blocked):
    """The model failed under observation. If the fault is its own, the plain call raises it again."""


class Unsettled(Blocked):
    """The model set something up in this call. After a real call it may turn out to be stateless."""


@dataclass
class Screening(Generic[R]):
    rows: R
    position: int | None  # of that row in the batch; None if `rows` is all of it
    outputs: Outputs  # of a brief plain run
    fingerprint: Fingerprint
    memory: int  # a generous estimate of the call's peak, in bytes
    scratch: bool  # the model leaves tensors in attributes, but never reads them again
    state: Snapshot

    def state_changed(self) -> bool:
        """Whether the model has changed more than its scratch tensors since."""
        return any(not _scratch(old, new, set()) for old, new in self.state.changes())


def screen(job: Job[R], plain: Runner[R], batch: R, whole: bool) -> Screening[R]:
    """Watch a brief plain run of the batch's cheapest informative row, or of all of it.

    Raises `Blocked` if the model is random or keeps state. Either way the run leaves no trace.
    """
    start = 0 if whole else int(np.where(batch.costs < job.least_cost, np.inf, batch.costs).argmin())
    rows = batch if whole else batch.take(start, start + 1)
    state, generators = Snapshot(job.model), generator_states(job.device)
    try:
        outputs, watch = _watched(plain, rows, Fingerprint())
        if not same_states(generators, generator_states(job.device)):
            raise Blocked(RANDOM)
        if changes := state.changes():
            again = Snapshot(job.model)
            read = set(map(memory, _watched(plain, rows, Fingerprint())[1].outside.values()))
            unset = [old for old, _ in changes if old is None or old is ABSENT]
            for old, new in [c for c in changes if not (c[0] is None or c[0] is ABSENT)] + again.changes():
                if not _scratch(old, new, read):
                    raise Blocked(STATEFUL)
            if unset:
                raise Unsettled(STATEFUL)
    except Exception as error:
        set_generator_states(generators, job.device)
        raise (error if isinstance(error, Blocked) else Faulty(describe(error))) from None
    finally:
        state.restore()
    peak = sum(watch.sizes) if job.grad else 16 * max(watch.sizes, default=0)
    return Screening(rows, None if whole else start, outputs, watch, peak, bool(changes), state)


def _scratch(old: Any, new: Any, read: set[int]) -> bool:
    return isinstance(old, Tensor) and isinstance(new, Tensor) and memory(old) not in read


def _watched(runner: Runner[R], rows: R, watch: Any) -> tuple[Outputs, Any]:
    with watch.watching():
        return runner(rows, True), watch


def probe_rows(job: Job[R], plain: Runner[R], seen: Screening[R], tolerance: float, thorough: bool) -> None:
    """Raise `Blocked` unless a row gives the same outputs between two rows of extreme values as alone.

    A `thorough` probe also tries NaN, and looks at every intermediate result.
    """
    row = seen.rows
    if thorough and not job.regroups_branching:
        without_host_reads(lambda: plain(row, True), row.tensors())
    for first, last in [job.poisons, (math.nan, 1.0), (1.0, math.nan)][: 3 if thorough else 1]:
        rows = row.poisoned(first).merge([row, row.poisoned(last)])
        # Whether a GPU can take extreme values depends on the ops alone, so a thorough probe vouches for later ones.
        careful = math.isnan(first + last) or (thorough and job.device.type != "cpu")
        with contextlib.ExitStack() as stack:
            stack.callback(seen.state.restore)
            outputs = _watched(plain, rows, Poison(rows.tensors()))[0] if careful else plain(rows, True)
            if seen.state_changed():
                raise Blocked(STATEFUL)
        middle = {name: value[len(value) // 3 : 2 * len(value) // 3] for name, value in outputs.items()}
        if discrepancy(middle, seen.outputs, job.error_scale) > tolerance:
            raise Blocked("the model mixes rows")
