"""Replays a run of a program on a GPU as one CUDA graph."""

import statistics
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import Bound, Role, describe
from ..compiler.agreement import uses_tf32
from ..compiler.program import Program, Sizes
from ..ops.devices import current
from .captures import Pool, can_capture, thread_with_torch

MOST_GRAPHS = 64
MOST_OPS = 100_000  # in one graph
# Graphs hold their memory between passes, where training needs it. A run that takes more has large kernels anyway.
MOST_BYTES = 256 << 20
# A card that moves 2 TB/s reads and writes a tensor of this size in the 8 µs that a launch takes the host.
SMALL_TENSOR_BYTES = 8 << 20
REPLAYED = "a run is replayed as one CUDA graph"

Run = Callable[[Program, Sequence[Tensor]], dict[Any, Tensor]]
_ALL: weakref.WeakSet["Graphs"] = weakref.WeakSet()


def why_no_graphs(bound: Bound, device: torch.device, calls: int = 1) -> str | None:
    """For a run of that many calls of the program."""
    graph = bound.program.graph
    if not can_capture(device):
        return "they need a CUDA device"
    if bound.variant.guarded or graph.custom:
        return "the call reads values on the host, or has a custom operator"
    if graph.uses_host:
        return "the call takes tensors from the host"
    return f"a run has more than {MOST_OPS} ops" if len(graph.names) * calls > MOST_OPS else None


def mean_tensor_bytes(bound: Bound, sizes: Sizes) -> float:
    """In a call of these sizes. Below `SMALL_TENSOR_BYTES`, a GPU is likely to wait for the launches."""
    return statistics.fmean(bound.program.graph.tensor_bytes(Role.STATE, sizes) or [0])


class Captured(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: dict[Any, Tensor]
    constants: list[Tensor]  # what else it reads, beside the model's own tensors


class Graphs:
    """One program's graphs, by the shapes of its inputs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.refusal: str | None = None  # why there are none any more
        self.delay: str | None = None  # why the last run had none, though a later one may
        self._valid_for: Any = None
        self._bound: Callable[[], Bound | None] = lambda: None  # the last that ran
        self._of_bound: Any = None  # its part of the fingerprint
        self._captured: dict[Hashable, Captured] = {}
        self._pool: Pool | None = None
        _ALL.add(self)

    def _keep_if_valid(self, bound: Bound, schedule: Any) -> None:
        """Drop the graphs unless the model still runs the same ops on the same addresses.

        Literals are made anew by each trace, so their values count. So do those of the host, which a graph freezes.
        """
        if self._bound() is not bound:
            recording = bound.recording
            literals = set(map(id, recording.literals))
            weights = [weight for weight in recording.weights if id(weight) not in literals]
            places = [w.tolist() if w.is_cpu else (w.data_ptr(), w.stride()) for w in weights]
            self._of_bound = bound.program.graph, places, recording.constants
            self._bound = weakref.ref(bound)
        fingerprint = self._of_bound, schedule, _library_settings()
        if fingerprint != self._valid_for:
            self._captured.clear()
        self._valid_for = fingerprint

    def has(self, bound: Bound, inputs: Sequence[Tensor]) -> bool:
        self._keep_if_valid(bound, None)
        return _key(inputs) in self._captured

    def run(self, run: Run, bound: Bound, inputs: Sequence[Tensor], schedule: Any = None) -> dict[Any, Tensor] | None:
        """The results of `run` with the bound program; None if no graph can give them.

        `schedule` is what else the run depends on.
        """
        self._keep_if_valid(bound, schedule)
        key = _key(inputs)
        self.delay = None
        with current(self.device):
            if key not in self._captured and not self.refusal:
                self._add(key, run, bound, inputs)
            captured = self._captured.get(key)
            if captured is None or self._pool is None:
                return None
            with self._pool.turn():
                for destination, value in zip(captured.inputs, inputs, strict=True):
                    destination.copy_(value)
                captured.graph.replay()
                return {name: value.clone() for name, value in captured.outputs.items()}

    def _add(self, key: Hashable, run: Run, bound: Bound, inputs: Sequence[Tensor]) -> None:
        if len(self._captured) >= MOST_GRAPHS:
            self.delay = f"there are more than {MOST_GRAPHS} shapes"
        elif module := thread_with_torch():
            self.delay = f"another thread may be using the GPU ({module})"
        else:
            self._capture(key, run, bound, inputs)
        if self.refusal:
            self._drop()

    # What the generator allocates for its first graph has to serve the user's own too, outside inference mode.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture(self, key: Hashable, run: Run, bound: Bound, inputs: Sequence[Tensor]) -> None:
        static = [value.clone() for value in inputs]
        self._pool = Pool.of(self.device)

        def whole_run() -> tuple[dict[Any, Tensor], list[Tensor]]:
            program = afresh(bound)
            return run(program, static), [*bound.recording.literals, *program.columns.values()]

        try:
            whole_run()  # libraries set themselves up here, and may wait for the device
            with self._pool.turn():
                graph, (outputs, constants) = self._pool.capture(whole_run)
        except RuntimeError as error:  # if it is the program's own, the run without a graph raises it again
            self.refusal = f"the run can't be captured: {describe(error)}"
            return
        self._captured[key] = Captured(graph, static, outputs, constants)
        del graph, outputs
        self._keep_to_the_budget(self._pool.bytes)

    def _keep_to_the_budget(self, pooled: int) -> None:
        """A pool only shrinks by going as a whole. The other programs' graphs are then captured again."""
        sharing = [other for other in _ALL if other.device == self.device]
        held = pooled + sum(x.nbytes for other in sharing for one in other._captured.values() for x in one.inputs)
        if held > MOST_BYTES:
            self.refusal = f"they would hold {held >> 20} MB between passes"
            for other in sharing:
                other._drop()
            torch.get_device_module(self.device).empty_cache()

    def _drop(self) -> None:
        self._captured.clear()
        self._pool = None


def _key(inputs: Sequence[Tensor]) -> Hashable:
    return tuple((value.shape, value.dtype) for value in inputs)


def afresh(bound: Bound) -> Program:
    """With the weights as they are now. That stage runs inside a graph too, so that no weight is frozen into it."""
    return Program(bound.program.graph, bound.recording)


def _library_settings() -> tuple[Any, ...]:
    """Those that choose the kernels which a graph records."""
    return uses_tf32(torch.device("cuda")), torch.backends.cudnn.deterministic, torch.backends.cudnn.enabled
