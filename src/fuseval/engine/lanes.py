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


def _set_threads(count: int, inherited: int) -> None:
    """Give this thread `count` threads of torch's. Threads that start later get `inherited`."""
    torch.get_num_threads()  # torch sets a thread up at first use, which would undo the next line
    torch.set_num_threads(count)
    if count != inherited:
        other = threading.Thread(target=torch.set_num_threads, args=(inherited,))
        other.start()
        other.join()


@contextlib.contextmanager
def single_threaded(threads: int) -> Iterator[None]:
    """For the thread that feeds lanes: idle OpenMP workers spin for milliseconds, and would take their cores."""
    before = torch.get_num_threads()
    try:
        _set_threads(1, threads)
        yield
    finally:
        _set_threads(before, threads)


@contextlib.contextmanager
def lanes(count: int, halt: threading.Event) -> Iterator[ThreadPoolExecutor]:
    """Start a worker for each of torch's `count` threads. On leaving, for whatever reason, they are joined."""
    started, pool = threading.Barrier(count + 1), ThreadPoolExecutor(count, "fuseval-lane")
    # glibc returns freed memory to the system until it has seen a large block freed. Without this, a lane
    # spends a third of its time faulting the same pages in again.
    torch.UntypedStorage(30 << 20, device="cpu")
    with contextlib.ExitStack() as stack:
        stack.callback(_set_threads, torch.get_num_threads(), count)
        stack.callback(halt.clear)
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(started.abort)
        stack.callback(halt.set)
        for _ in range(count):
            pool.submit(lambda: (_set_threads(1, 1), started.wait()))  # type: ignore[func-returns-value]
        started.wait()
        _set_threads(1, count)
        yield pool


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
