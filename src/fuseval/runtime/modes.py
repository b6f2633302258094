"""The state of a thread that a module's call depends on."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

_AS_WRITTEN = threading.local()


class Modes(NamedTuple):
    """The settings of a thread that a call depends on."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def current(cls) -> "Modes":
        kinds = [kind for kind in _device_kinds() if torch.is_autocast_enabled(kind)]
        return cls(torch.is_grad_enabled(), tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind in _device_kinds():
                dtype = dict(self.autocast).get(kind)
                if dtype or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            yield


@functools.cache
def _device_kinds() -> list[str]:
    accelerators = [torch.accelerator.current_accelerator()] if torch.accelerator.is_available() else []
    return ["cpu", *(device.type for device in accelerators if device and torch.amp.is_autocast_available(device.type))]


def runs_as_written() -> bool:
    """Whether this thread is inside a call that no module may compile for itself."""
    return getattr(_AS_WRITTEN, "depth", 0) > 0


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    _AS_WRITTEN.depth = getattr(_AS_WRITTEN, "depth", 0) + 1
    try:
        yield
    finally:
        _AS_WRITTEN.depth -= 1
