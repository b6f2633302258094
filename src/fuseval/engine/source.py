"""Reads a loader the same way on every call, and leaves it as it was."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from .guard import derived_seed
from .internals import private_loader
from .ranks import Ranks


class NoBatches(RuntimeError, ValueError):
    """The loader gave nothing to score."""


class Batch(NamedTuple):
    number: int  # its position in a single-process pass
    data: Any
    indices: Sequence[int] | None  # of its samples in the data set, where the loader tells
    owned: bool  # False: another rank scores it, but the loader could not skip it


Batches = Generator[Batch, None, None]  # close it when done, to put the loader's generators back


class Source:
    """Remembers what has to outlast a pass: persistent workers, and whether an iterator is used up."""

    def __init__(self) -> None:
        self.transfer: Callable[[Any], Any] | None = None  # applied to each batch
        self._spent: Any = None
        self._workers: tuple[Any, DataLoader[Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, ()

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
            loader = private_loader(loader, sampler=_whole(loader.sampler, ranks), persistent_workers=False)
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
        if self._workers is not None and self._workers[0] is loader:
            own = self._workers[1]
        else:
            own = private_loader(loader, batch_sampler=[], generator=torch.Generator())
            self._workers = (loader, own) if loader.persistent_workers else None
        own.batch_sampler[:] = share  # type: ignore[index]
        own.generator.manual_seed(seed)
        numbers = range(ranks.rank, len(order), ranks.size)
        return (Batch(n, data, order[n], True) for data, n in zip(own, numbers, strict=True)), len(share)


def _in_turn(loader: Iterable[Any], seed: int, limit: int | None, ranks: Ranks) -> Batches:
    number = -1
    with _seeded(loader, seed):
        for number, data in enumerate(itertools.islice(loader, limit)):
            yield Batch(number, data, None, number % ranks.size == ranks.rank)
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
    """Seed the generators of a loader and its samplers for a while."""
    owners, states = [loader], {}
    for owner in owners:
        inner = (getattr(owner, name, None) for name in ("sampler", "batch_sampler"))
        owners += [sampler for sampler in inner if sampler is not None and not any(sampler is o for o in owners)]
        generator = getattr(owner, "generator", None)
        if isinstance(generator, torch.Generator) and generator not in states:
            states[generator] = generator.get_state()
            generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def delivered(value: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy on `device` that nobody else can change. The host does not wait for a GPU to take it."""
    value = value.detach()
    if device.type == "cuda" and value.is_cpu:
        staged = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=True).copy_(value)
        return staged.to(device, dtype, non_blocking=True)
    if device.type == "mps" and (dtype or value.dtype) == torch.float64:
        dtype = torch.float32
    return value.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
