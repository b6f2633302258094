"""A single-threaded worker per core, each with its own rows."""

import contextlib
import threading
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from .internals import shallow_module, unwrap


@contextlib.contextmanager
def lanes(count: int, halt: threading.Event) -> Iterator[ThreadPoolExecutor]:
    """Start the workers. On leaving, for whatever reason, they are stopped and joined."""
    threads, started = torch.get_num_threads(), threading.Barrier(count + 1)

    def single_threaded() -> None:
        torch.get_num_threads()  # torch sets a thread up at first use, which would undo the next line
        torch.set_num_threads(1)
        started.wait()

    # glibc returns freed memory to the system until it has seen a large block freed. Without this, a lane
    # spends a third of its time faulting the same pages in again.
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
    pool = ThreadPoolExecutor(count, "fuseval-lane")
    try:
        try:
            for _ in range(count):
                pool.submit(single_threaded)
            started.wait()
        finally:
            torch.set_num_threads(threads)  # or threads started later would inherit the lanes' count
        yield pool
    finally:
        halt.set()
        started.abort()
        pool.shutdown(cancel_futures=True)
        halt.clear()


def replica(model: Any) -> Any:
    """A model with the same tensors and attributes of its own, so that lanes can't see each other's."""
    twins: dict[int, nn.Module] = {}

    def twin(module: nn.Module) -> nn.Module:
        module = unwrap(module)
        if id(module) not in twins:
            twins[id(module)] = module if isinstance(module, torch.jit.ScriptModule) else shallow_module(module, twin)
        return twins[id(module)]

    result = twin(model)
    for module in twins.values():
        for name, value in vars(module).items():
            if isinstance(value, types.MethodType) and id(value.__self__) in twins:
                vars(module)[name] = types.MethodType(value.__func__, twins[id(value.__self__)])
    return result
