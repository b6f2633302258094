"""Builds the function that runs rows as a plan says."""

import contextlib
import functools
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..ops.nn.row_program import release_saved_cells
from .choice import Choice
from .graphs import MOST_OPS, Graphs
from .guard import frozen
from .internals import uncompiled
from .job import Blocked, Job, Outputs, R, Runner, Unfit
from .lanes import lanes, replica
from .plan import Plan
from .program import Tracer
from .screen import STATEFUL
from .snapshot import Snapshot
from .tape import without_host_reads
from .watch import Fingerprint

Submit = Callable[..., Callable[[], Any]]  # starts function(*args); the result waits for its value


@contextlib.contextmanager
def setting(job: Job[R], plan: Plan) -> Iterator[Submit]:
    """The state of the process in which a plan's runner is built and used."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(uncompiled())
        stack.callback(release_saved_cells)
        if plan.autograd == "frozen":
            stack.enter_context(frozen(job.model))
        if plan.lanes == 1:
            yield functools.partial
        else:
            pool = stack.enter_context(lanes(plan.lanes, job.halt))
            yield lambda *call: pool.submit(*call).result


@contextlib.contextmanager
def _modes(job: Job[R], plan: Plan) -> Iterator[None]:
    """The settings of a model call that belong to its thread."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(job.grad and plan.autograd != "off"))
        if plan.bf16:
            # Casts must not be cached: inside the caller's own autocast they would outlive the pass.
            stack.enter_context(torch.autocast(job.device.type, torch.bfloat16, cache_enabled=False))
        yield


def eager(job: Job[R], plan: Plan, model: Any = None) -> Runner[R]:
    run = job.runner(job.model if model is None else model)

    def in_modes(rows: R, brief: bool) -> Outputs:
        with _modes(job, plan):
            return run(rows, brief)

    return run if plan == Plan() else in_modes


def build(job: Job[R], plan: Plan, chunks: Sequence[R], choice: Choice, seen: Fingerprint) -> Runner[R]:
    """Call this inside `setting`. The runner may be called from `plan.lanes` threads at once."""
    if plan.graphs:
        return _graphed(job, plan, chunks[0], choice)
    if plan.traced:
        threads = 1 if plan.lanes > 1 else torch.get_num_threads()
        modes = functools.partial(_modes, job, plan)
        tracer = Tracer(
            job.device, modes, plan, threads, choice.tolerance(job, plan), job.error_scale, seen, choice.codes
        )
        return torch.inference_mode()(job.traced(tracer, chunks, plan.rows is not None))
    if plan.lanes == 1:
        return eager(job, plan)
    idle: queue.SimpleQueue[tuple[Runner[R], Snapshot]] = queue.SimpleQueue()
    for model in [replica(job.model) for _ in range(plan.lanes)]:
        idle.put((eager(job, plan, model), Snapshot(model)))

    def on_a_replica(rows: R, brief: bool) -> Outputs:
        run, state = idle.get()
        try:
            outputs = run(rows, brief)
            if not brief and state.changes():
                raise Blocked(STATEFUL)
            return outputs
        finally:
            idle.put((run, state))

    return on_a_replica


def _graphed(job: Job[R], plan: Plan, sample: R, choice: Choice) -> Runner[R]:
    run = eager(job, plan)
    tape = without_host_reads(lambda: run(sample, True), sample.tensors())
    if len(tape.steps) * job.repeats > MOST_OPS:
        raise Blocked(f"a run has more than {MOST_OPS} ops")
    graphs = choice.graphs = choice.graphs or Graphs(job.device)
    graphs.keep_if((tape.steps, [value.data_ptr() for value in tape.weights.values()], job.variant))

    def replayed(rows: R, brief: bool) -> Outputs:
        if rows.layout is None:
            raise Unfit("the batches hold values that a graph would freeze")
        return graphs.run(lambda inputs: run(rows.for_replay(inputs), brief), rows.tensors(), (brief, rows.layout))

    return replayed
