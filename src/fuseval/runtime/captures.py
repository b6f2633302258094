"""Captures CUDA graphs into memory that they all share, without disturbing the rest of the process."""

import contextlib
import gc
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from ..ops.devices import has_streams, offers

# The threads that these start neither wait for a GPU nor draw from its generator.
_HARMLESS = "torch.utils.data", "torch._inductor", "torch.multiprocessing", "fuseval.runtime.background.worker"
_POOLS: weakref.WeakValueDictionary[torch.device, "Pool"] = weakref.WeakValueDictionary()


def _graph_class(device: torch.device) -> str:
    return f"{device.type.upper()}Graph"


def can_capture(device: torch.device) -> bool:
    needed = _graph_class(device), "set_sync_debug_mode", "memory_reserved", "empty_cache"
    return has_streams(device) and offers(device, *needed)


def is_capturing() -> bool:
    """Whether the caller is recording a graph of its own."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def thread_with_torch() -> str | None:
    """A module that imports torch, and that another thread is running.

    During a capture, such a thread would get an error for a random draw on the GPU, or for waiting for it.
    """
    for thread, top in sys._current_frames().items():
        for frame, _ in traceback.walk_stack(top) if thread != threading.get_ident() else ():
            name = frame.f_globals.get("__name__", "")
            imports = [value.__name__ for value in list(frame.f_globals.values()) if type(value) is ModuleType]
            if any(own.partition(".")[0] == "torch" for own in imports) and not name.startswith(_HARMLESS):
                return name
    return None


class Pool:
    """The memory of a device's graphs. They take turns in it, so together they hold what the largest needs.

    Its stream does nothing but capture. So cuBLAS's workspace for that stream lies in the pool too, and stays valid
    when torch gives up all workspaces, as `torch.compile` makes it do.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module = torch.get_device_module(device)
        self.bytes = 0
        self._stream = self.module.Stream(device, priority=-1)  # torch hands the ordinary ones out to others too
        self._first: Any = None  # torch frees a pool with its last graph
        self._lock = threading.RLock()
        self._last_stream = self.module.current_stream(device)
        self.module.empty_cache()  # a capture can't free cached memory, such as that of an earlier pool

    @classmethod
    def of(cls, device: torch.device) -> "Pool":
        return _POOLS.get(device) or _POOLS.setdefault(device, cls(device))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Work that is queued inside runs after that of the last turn, whatever its thread and its stream."""
        with self._lock:
            stream = self.module.current_stream(self.device)
            if stream != self._last_stream:
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    def capture[T](self, run: Callable[[], T]) -> tuple[Any, T]:
        """The graph of `run()`, and its results, which hold from a replay to the end of that turn."""
        graph = getattr(self.module, _graph_class(self.device))()
        before = self.module.memory_reserved(self.device)
        main = self.module.current_stream(self.device)
        self._stream.wait_stream(main)  # a capture begins by resetting what the generator keeps for graphs
        with self.module.stream(self._stream), warnings.catch_warnings(action="ignore"):
            graph.capture_begin(pool=self._first and self._first.pool(), capture_error_mode="thread_local")
            try:
                with self._refusing_to_wait():
                    results = run()
            finally:
                graph.capture_end()
                main.wait_stream(self._stream)
        self._first = self._first or graph
        self.bytes += self.module.memory_reserved(self.device) - before
        return graph, results

    @contextlib.contextmanager
    def _refusing_to_wait(self) -> Iterator[None]:
        """torch raises before it waits. A wait would break the capture, and with it the allocator and the generator."""
        mode = self.module.get_sync_debug_mode()
        collecting = gc.isenabled()
        try:
            gc.disable()  # freeing another graph during a capture is an error
            self.module.set_sync_debug_mode("error")
            yield
        finally:
            self.module.set_sync_debug_mode(mode)
            if collecting:
                gc.enable()
