"""Replays a run on a GPU as one CUDA graph."""

import gc
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import Bound, Unsupported
from .workload import Outputs, Workload

MOST_GRAPHS = 64
MOST_OPS = 100_000  # in one graph

Run = Callable[[Sequence[Tensor]], Outputs]


def why_no_graphs(workload: Workload[Any], bound: Bound) -> str | None:
    graph = bound.program.graph
    if workload.device.type != "cuda":
        return "they need a CUDA device"
    if not workload.recurring:
        return "they need cache=True, which makes shapes recur"
    if bound.variant.guarded or graph.custom or graph.optimizations.inductor:
        return "the call reads values on the host, has a custom operator, or is compiled by Inductor"
    return f"a run has more than {MOST_OPS} ops" if len(graph.names) * workload.calls_per_batch > MOST_OPS else None


class Graphs:
    """A graph per input shape. They share one memory pool, so together they hold what the largest needs."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.side = device, torch.cuda.Stream(device)  # a pool is shared only within a stream
        self.valid_for: Any = None
        self.captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Outputs]] = {}

    def keep_if(self, fingerprint: Any) -> None:
        """Drop the graphs unless the model still runs the same ops on the same addresses."""
        if fingerprint != self.valid_for:
            self.captured.clear()
            self.valid_for = fingerprint

    def run(self, run: Run, inputs: Sequence[Tensor], variant: Hashable) -> Outputs:
        """Return `run(inputs)`. `variant` names whatever else `run` depends on."""
        key = variant, tuple((value.shape, value.dtype) for value in inputs)
        with torch.cuda.device(self.device):
            if key not in self.captured:
                if len(self.captured) >= MOST_GRAPHS:
                    return run(inputs)
                self.captured[key] = self._capture(run, [value.clone() for value in inputs])
            graph, static, outputs = self.captured[key]
            for destination, value in zip(static, inputs, strict=True):
                destination.copy_(value)
            graph.replay()
            return {name: value.clone() for name, value in outputs.items()}

    def _capture(self, run: Run, static: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Outputs]:
        side, graph = self.side, torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _, _ in self.captured.values()), None)
        mode, collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                run(static)  # libraries set themselves up here, and may wait for the device
                # A capture that fails can leave the allocator and the generator unusable, so rehearse it.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    run(static)
                except RuntimeError as error:
                    raise Unsupported(f"the model can't be captured: {error}") from error
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
            gc.disable()  # freeing another graph during a capture is an error
            with torch.cuda.stream(side), torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                outputs = run(static)
        finally:
            if collecting:
                gc.enable()
            torch.cuda.current_stream().wait_stream(side)
        return graph, static, outputs
