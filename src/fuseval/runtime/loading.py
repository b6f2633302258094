"""Reads a loader the same way on every call, and leaves it as it was."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..compiler.internals import private_loader
from ..ops.devices import has_streams, side_stream
from .randomness import derived_seed, generators_in, restart_worker, restored
from .ranks import Ranks

_REPEATABLE = {"in_order": True, "persistent_workers": False}
# A smaller copy is over before a second stream has been told of it.
_SIDE_STREAM_BYTES = 256 << 10
_ALIGNMENT = 64  # of tensors that travel in one buffer


class NoBatches(RuntimeError, ValueError):
    """The loader gave nothing to score."""


class Loaded(NamedTuple):
    number: int  # its position in a single-process pass
    data: Any
    indices: Sequence[int] | None  # of its samples in the data set, where the loader tells
    owned: bool  # False: another rank scores it, but the loader could not skip it


Batches = Generator[Loaded, None, None]  # close it when done, to put the loader's generators back


class LoaderReader:
    """Remembers what has to outlast a pass: persistent workers, and whether an iterator is used up."""

    def __init__(self) -> None:
        self.transfer: Callable[[Any], Any] | None = None  # applied to each batch
        self._spent: Any = None
        self._workers: tuple[Any, DataLoader[Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderReader, ()

    def release(self) -> None:
        self._workers = None

    def open(self, loader: Iterable[Any], seed: int, limit: int | None, ranks: Ranks) -> tuple[Batches, int | None]:
        """Start a pass over at most `limit` batches. Returns them, and how many are this rank's if that is known."""
        batches, count = self._open(loader, derived_seed(seed), None if limit is None else max(limit, 0), ranks)
        return _transferred(batches, self.transfer) if self.transfer else batches, count

    def _open(self, loader: Iterable[Any], seed: int, limit: int | None, ranks: Ranks) -> tuple[Batches, int | None]:
        if isinstance(loader, Iterator):
            if loader is self._spent:
                raise NoBatches(
                    f"the loader is a one-shot {type(loader).__name__} that an earlier call has read. "
                    "Pass a DataLoader or a list."
                )
            self._spent = loader
        if isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__:
            if loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset):
                return self._by_index(loader, seed, limit, ranks)
            loader = _own_copy(loader, sampler=_whole(loader.sampler, ranks), **_REPEATABLE)
        elif isinstance(loader, DataLoader) and loader.num_workers:
            loader = _own_copy(loader, **_REPEATABLE)
        count = None
        if isinstance(loader, Sized):
            with contextlib.suppress(TypeError):  # a DataLoader over a stream
                count = len(range(len(loader))[:limit][ranks.rank :: ranks.size])
        return _in_turn(loader, seed, limit, ranks), count

    def _by_index(self, loader: DataLoader[Any], seed: int, limit: int | None, ranks: Ranks) -> tuple[Batches, int]:
        """Draw the order first, so that each sample's index is known and each rank loads only its share."""
        with _seeded(loader, seed):
            order = list(itertools.islice(_whole(loader.batch_sampler, ranks), limit))
        if not order:
            raise _empty(loader)
        share = order[ranks.rank :: ranks.size]
        if self._workers is not None and self._workers[0] == (loader, seed):
            own = self._workers[1]
        else:
            generator = torch.Generator(torch.get_default_device())  # the loader draws its workers' seed there
            own = _own_copy(loader, batch_sampler=[], generator=generator, in_order=True)
            self._workers = ((loader, seed), own) if loader.persistent_workers else None
        own.batch_sampler[:] = share  # type: ignore[index]
        if loader.persistent_workers:  # they take the batches in turn
            own.batch_sampler[: loader.num_workers] = map(_FirstOfAPass, share[: loader.num_workers])  # type: ignore[index]
        own.generator.manual_seed(seed)
        return _by_number(own, range(ranks.rank, len(order), ranks.size), order), len(share)


def _own_copy(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Since Python 3.14 workers are not forked, and pickle can't send them a lambda or a local function."""
    if loader.num_workers and "<" in getattr(loader.collate_fn, "__qualname__", ""):
        attributes["collate_fn"] = _ByValue(loader.collate_fn)
    return private_loader(loader, **attributes)


class _ByValue(functools.partial[Any]):
    """A function that travels to another process with its code."""

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return cloudpickle.loads, (cloudpickle.dumps(self.func),)


class _FirstOfAPass:
    """A batch's indices. On arriving in a worker, they put its generators back to where its first pass began."""

    def __init__(self, indices: Any) -> None:
        self.indices = indices

    def __reduce__(self) -> tuple[Any, ...]:
        return restart_worker, (self.indices,)


def _by_number(loader: DataLoader[Any], numbers: range, order: Sequence[Sequence[int]]) -> Batches:
    with restored(generators_in(loader)):
        for data, number in zip(loader, numbers, strict=True):
            yield Loaded(number, data, order[number], True)


def _in_turn(loader: Iterable[Any], seed: int, limit: int | None, ranks: Ranks) -> Batches:
    number = -1
    with _seeded(loader, seed):
        for number, data in enumerate(itertools.islice(loader, limit)):
            yield Loaded(number, data, None, number % ranks.size == ranks.rank)
    if number < 0:
        raise _empty(loader)


def _transferred(batches: Batches, transfer: Callable[[Any], Any]) -> Batches:
    with contextlib.closing(batches):
        yield from (batch._replace(data=transfer(batch.data)) for batch in batches)


def _empty(loader: Iterable[Any]) -> NoBatches:
    hint = " It is a one-shot iterator; was it read before?" if isinstance(loader, Iterator) else ""
    return NoBatches(f"Validation loader produced no batches.{hint}")


def _whole(sampler: Any, ranks: Ranks) -> Any:
    """Undo a `DistributedSampler`, which repeats or drops samples to make the shares equal."""
    if ranks.group is None or sampler is None:
        return sampler
    if hasattr(sampler, "sampler"):
        sampler = copy.copy(sampler)
        sampler.sampler = _whole(sampler.sampler, ranks)
    if isinstance(sampler, torch.utils.data.DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if hasattr(sampler, "num_replicas"):
        raise ValueError(
            f"{type(sampler).__name__} shares the data out among ranks in its own way. With process_group=, "
            "pass a loader over the whole data set, or one with torch's DistributedSampler."
        )
    return sampler


@contextlib.contextmanager
def _seeded(loader: Any, seed: int) -> Iterator[None]:
    """Seed the generators of a loader and its samplers for a while, and put its data set's back afterwards."""
    owners = [loader]
    for owner in owners:
        inner = (getattr(owner, name, None) for name in ("sampler", "batch_sampler"))
        owners += [sampler for sampler in inner if sampler is not None and not any(sampler is o for o in owners)]
    own = [generator for owner in owners if isinstance(generator := getattr(owner, "generator", None), torch.Generator)]
    with restored([*own, *generators_in(loader)]):
        for generator in own:
            generator.manual_seed(seed)
        yield


def delivered(value: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy on `device` that nobody else can change. The host does not wait for a GPU to take it."""
    value = value.detach()
    if value.is_cpu and has_streams(device):
        staged = torch.empty(value.shape, dtype=dtype or value.dtype, device="cpu", pin_memory=True)
        return _uploaded(staged.copy_(value), device)
    if device.type == "mps" and (dtype or value.dtype) == torch.float64:
        dtype = torch.float32
    return value.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def delivered_together(values: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Each as `delivered` gives it. Those of the host travel in one buffer, and go on sharing it."""
    packed = [value for value in values if value.is_cpu] if has_streams(device) else []
    if not packed:
        return [delivered(value, device) for value in values]
    *starts, size = itertools.accumulate((v.nbytes + -v.nbytes % _ALIGNMENT for v in packed), initial=0)
    staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    for value, start in zip(packed, starts, strict=True):
        _part(staged, start, value).copy_(value.detach())
    parts = map(_part, itertools.repeat(_uploaded(staged, device)), starts, packed)
    return [next(parts) if value.is_cpu else delivered(value, device) for value in values]


def _part(buffer: Tensor, start: int, like: Tensor) -> Tensor:
    return buffer[start : start + like.nbytes].view(like.dtype).view(like.shape)


def _uploaded(pinned: Tensor, device: torch.device) -> Tensor:
    """A large copy runs beside the work that is queued already. Later work waits for it."""
    if pinned.nbytes < _SIDE_STREAM_BYTES:
        return pinned.to(device, non_blocking=True)
    module = torch.get_device_module(device)
    main = module.current_stream(device)
    side = side_stream(device, "uploads")
    with module.stream(side):
        copy = pinned.to(device, non_blocking=True)
    main.wait_stream(side)
    copy.record_stream(main)
    return copy
