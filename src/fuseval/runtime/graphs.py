"""Replays a run of a program on a GPU as one CUDA graph."""

import gc
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import Bound, Role, describe
from ..compiler.program import Program, Sizes
from ..ops.devices import current, has_streams, offers, side_stream
from .workload import Outputs, Workload

MOST_GRAPHS = 64
MOST_OPS = 100_000  # in one graph
# Graphs hold their memory between passes, where training needs it. A run that takes more has large kernels anyway.
MOST_BYTES = 256 << 20
# A card that moves 1 TB/s is done with a tensor of this size in the few microseconds that a launch takes the host.
_SMALL_TENSOR_BYTES = 1 << 20

Run = Callable[[Program, Sequence[Tensor]], Outputs]


def _graph_class(device: torch.device) -> str:
    return f"{device.type.upper()}Graph"


def why_no_graphs(workload: Workload[Any], bound: Bound) -> str | None:
    graph = bound.program.graph
    device = workload.device
    if not (has_streams(device) and offers(device, _graph_class(device), "set_sync_debug_mode", "memory_reserved")):
        return "they need a CUDA device"
    if not workload.recurring:
        return "there is no second pass to repay their capture"
    if bound.variant.guarded or graph.custom:
        return "the call reads values on the host, or has a custom operator"
    return f"a run has more than {MOST_OPS} ops" if len(graph.names) * workload.calls_per_batch > MOST_OPS else None


def has_small_kernels(bound: Bound, sizes: Sizes) -> bool:
    """Whether a GPU is likely to wait for the launches of a call of these sizes."""
    return statistics.fmean(bound.program.graph.tensor_bytes(Role.STATE, sizes) or [0]) < _SMALL_TENSOR_BYTES


class Captured(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: Outputs
    constants: list[Tensor]  # what else it reads, beside the model's own tensors


class Graphs:
    """A graph per input shape. They share one memory pool, so together they hold what the largest needs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.refusal: str | None = None  # why there are none any more
        self._valid_for: Any = None
        self._captured: dict[Hashable, Captured] = {}
        self._bytes = 0

    def keep_if(self, bound: Bound, schedule: Any) -> None:
        """Drop the graphs unless the model still runs the same ops on the same addresses.

        Literals are made anew by each trace, so their values count. So do those of the host, which a graph freezes.
        """
        recording = bound.recording
        literals = set(map(id, recording.literals))
        weights = [weight for weight in recording.weights if id(weight) not in literals]
        places = [weight.tolist() if weight.is_cpu else (weight.data_ptr(), weight.stride()) for weight in weights]
        fingerprint = bound.program.graph, places, recording.constants, schedule
        if fingerprint != self._valid_for:
            self._clear()
            self._valid_for = fingerprint

    def run(self, run: Run, bound: Bound, inputs: Sequence[Tensor]) -> Outputs | None:
        """The results of `run` with the bound program; None if no graph can give them."""
        key = tuple((value.shape, value.dtype) for value in inputs)
        with current(self.device):
            if key not in self._captured and not self.refusal and len(self._captured) < MOST_GRAPHS:
                self._add(key, run, bound, inputs)
            if key not in self._captured:
                return None
            captured = self._captured[key]
            for destination, value in zip(captured.inputs, inputs, strict=True):
                destination.copy_(value)
            captured.graph.replay()
            return {name: value.clone() for name, value in captured.outputs.items()}

    def _clear(self) -> None:
        self._captured.clear()
        self._bytes = 0

    def _add(self, key: Hashable, run: Run, bound: Bound, inputs: Sequence[Tensor]) -> None:
        module = torch.get_device_module(self.device)
        main = module.current_stream(self.device)
        side = side_stream(self.device, "graphs")
        static = [value.clone() for value in inputs]
        side.wait_stream(main)
        try:
            with module.stream(side):
                self._rehearse(run, bound, static)
                before = module.memory_reserved(self.device)
                self._captured[key] = self._capture(run, bound, static)
            self._bytes += module.memory_reserved(self.device) - before + sum(value.nbytes for value in static)
            if self._bytes > MOST_BYTES:
                self.refusal = f"they would hold {self._bytes >> 20} MB between passes"
        except RuntimeError as error:  # if it is the program's own, the run without a graph raises it again
            self.refusal = f"the run can't be captured: {describe(error)}"
        finally:
            main.wait_stream(side)
        if self.refusal:
            self._clear()

    def _rehearse(self, run: Run, bound: Bound, static: list[Tensor]) -> None:
        """A capture that fails can leave the allocator and the generator unusable, so see first that nothing waits."""
        module = torch.get_device_module(self.device)
        run(_afresh(bound), static)  # libraries set themselves up here, and may wait for the device
        mode = module.get_sync_debug_mode()
        module.set_sync_debug_mode("error")
        try:
            run(_afresh(bound), static)
        finally:
            module.set_sync_debug_mode(mode)

    def _capture(self, run: Run, bound: Bound, static: list[Tensor]) -> Captured:
        graph = getattr(torch.get_device_module(self.device), _graph_class(self.device))()
        pool = next((other.graph.pool() for other in self._captured.values()), None)
        collecting = gc.isenabled()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            gc.disable()  # freeing another graph during a capture is an error
            program = _afresh(bound)
            outputs = run(program, static)
        finally:
            if collecting:
                gc.enable()
            graph.capture_end()
        return Captured(graph, static, outputs, [*bound.recording.literals, *program.columns])


def _afresh(bound: Bound) -> Program:
    """The weights' stage runs inside the graph too, so that no weight is frozen into it."""
    return Program(bound.program.graph, bound.recording)
