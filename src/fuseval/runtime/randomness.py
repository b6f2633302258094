"""Random numbers that repeat from pass to pass, and that training never sees."""

import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ..compiler import Snapshot
from ..compiler.generators import GENERATORS, get_state, owns_global_generators, set_state
from ..compiler.internals import DispatchMode, aten
from ..compiler.tracing.schemas import by_name, is_switched_off, schema_of

_GLOBAL = random, np.random, torch.default_generator
_DEPTH = 4  # of data sets and transforms inside each other
_FEW = 16  # a longer list holds samples, not parts of a data set
_FIRST_STATES: list[tuple[Any, Any]] = []  # in a loader's worker


def derived_seed(seed: int) -> int:
    """A seed that no batch of noise uses."""
    return (seed * 0x9E3779B1 + 0x7F4A7C15) % 2**32


class RandomStream:
    """Inside `with stream():` the global generators' draws come from this stream, which goes on where it left off.

    Only the main thread sets global generators. On any other, torch's draws get a private generator, and Python's and
    NumPy's are left as they are.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self.device = device
        self._states: list[Any] | None = None
        self._private = _PrivateDraws(seed)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if not owns_global_generators():
            with self._private:
                yield
            return
        generators = _global_generators(self.device)
        with restored(generators):
            if self._states is None:
                random.seed(self.seed)
                np.random.seed(self.seed % 2**32)
                for generator in generators[2:]:  # torch.manual_seed would reach every GPU
                    generator.manual_seed(self.seed)
            for generator, state in zip(generators, self._states or (), strict=False):
                set_state(generator, state)
            yield
            self._states = list(map(get_state, generators))


def _global_generators(device: torch.device) -> list[Any]:
    return [*_GLOBAL, *([] if device.type == "cpu" else [_DeviceGenerator(device)])]


def rewinder(roots: Sequence[Any], device: torch.device) -> Callable[[], None]:
    """A function that takes the random stream and the model's Python state back to where they are now."""
    states = [(generator, get_state(generator)) for generator in _global_generators(device)]
    snapshot = Snapshot(*roots)

    def rewind() -> None:
        snapshot.restore()
        for generator, state in states if owns_global_generators() else ():
            set_state(generator, state)

    return rewind


class _DeviceGenerator:
    """A device's global generator."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def get_state(self) -> Tensor:
        return torch.get_device_module(self.device).get_rng_state(self.device)

    def set_state(self, state: Tensor) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self.device).manual_seed(seed).get_state())


class _PrivateDraws(DispatchMode):
    """Hands a generator to each op that would draw from a global one."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(op)
        given = by_name(op, args, kwargs) if schema.draws else {}
        if not given or given.get("generator") is not None or is_switched_off(given):
            return op(*args, **kwargs)
        if schema.composite:  # under inference_mode
            with self:
                return op.decompose(*args, **kwargs)
        like = next((value for value in given.values() if isinstance(value, Tensor)), None)
        generator = self.generator(torch.device(given.get("device") or (like.device if like is not None else "cpu")))
        if schema.name == "native_dropout":
            keep = torch.empty_like(args[0], dtype=torch.bool).bernoulli_(1 - args[1], generator=generator)
            return args[0] * keep * (1 / (1 - args[1]) if args[1] < 1 else 0), keep
        if overload := _with_generator(op):
            return overload(
                *args[: list(by_name(overload, (), {})).index("generator")], **kwargs | {"generator": generator}
            )
        if schema.name.endswith("_like"):  # older releases have no overload for these
            out = torch.empty_like(args[0], **kwargs)
            factory = getattr(aten, schema.name.removesuffix("_like"))
            return out.copy_(factory(*args[1:], out.shape, generator=generator, dtype=out.dtype, device=out.device))
        raise RuntimeError(f"{op} can only draw from the global generator. Validate this model on the main thread.")


@functools.cache
def _with_generator(op: Any) -> Any:
    def signature(overload: Any) -> list[str]:
        return [argument.name for argument in schema_of(overload).arguments if argument.name != "generator"]

    overloads = [op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())]
    return next((o for o in overloads if "generator" in by_name(o, (), {}) and signature(o) == signature(op)), None)


@contextlib.contextmanager
def restored(generators: Iterable[Any]) -> Iterator[None]:
    shared = () if owns_global_generators() else (*_GLOBAL, np.random.mtrand._rand)
    states = [(generator, get_state(generator)) for generator in generators if generator not in shared]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def generators_in(holder: Any, depth: int = _DEPTH) -> list[Any]:
    """Those that a loader, its data set or their transforms hold."""
    if isinstance(holder, GENERATORS):
        return [] if isinstance(holder, random.SystemRandom) else [holder]
    if not depth or isinstance(holder, Tensor | types.ModuleType | type):
        return []
    if isinstance(holder, list | tuple):
        parts: Any = holder if len(holder) <= _FEW else ()
    else:
        parts = getattr(holder, "__dict__", {}).values()
    return [generator for part in parts if part is not None for generator in generators_in(part, depth - 1)]


def restart_worker(indices: Any) -> Any:
    """In a persistent worker of a loader: have this pass draw what the first did. Returns `indices`."""
    if not _FIRST_STATES:
        generators = [*_GLOBAL, *generators_in(get_worker_info().dataset)]  # type: ignore[union-attr]
        _FIRST_STATES.extend((generator, get_state(generator)) for generator in generators)
    for generator, state in _FIRST_STATES:
        set_state(generator, state)
    return indices
