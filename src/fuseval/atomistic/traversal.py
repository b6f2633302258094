"""One pass of a potential over a loader: what the evaluator and `collect_predictions` share."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.devices import fetched
from ..ops.fallback import float64_home
from ..runtime.loading import Batches, delivered
from ..runtime.ranks import Ranks
from ..runtime.runtime import Open, Results, Runtime
from ..runtime.workload import Outputs
from .accumulator import Accumulator, Share, Totals
from .batches import counts_of, owner_of, read_batch
from .conventions import TARGETS, Convention
from .losses import as_loaded
from .model_energies import heads_of
from .packages import moved
from .prediction import Prediction
from .structures import Origin, Structures


def traverse(
    runtime: Runtime,
    prediction: Prediction,
    loader: Iterable[Any],
    convention: Convention | str | None,
    accumulator: Accumulator,
    group_key: str | None = None,
    cache: list[Structures] | None = None,
) -> Totals:
    """Fill `accumulator` on every rank, and return the totals. An empty `cache` is filled; a full one is read."""
    read = _reader(runtime, prediction, loader, convention, group_key, kept=cache is not None)

    def start(ranks: Ranks) -> tuple[Iterable[Structures], int | None]:
        if cache:
            return cache, len(cache)
        batches, count = read(ranks)
        return batches if cache is None else _filling(cache, batches), count

    def score(results: Results[Structures]) -> Share:
        if accumulator.table is not None:
            accumulator.table = delivered(accumulator.table, float64_home(prediction.device))
        for structures, outputs in results:
            accumulator.add(structures, outputs)
        return accumulator.close()

    return Totals(runtime.run(prediction, start, 0, score))


def own_batches(
    runtime: Runtime,
    model: Any,
    loader: Iterable[Any],
    device: torch.device | None,
    targets: Sequence[str],
    convention: Convention | str | None,
    visit: Callable[[Any, dict[str, Tensor]], None],
) -> None:
    """Call `visit(batch, outputs)` for each of the loader's batches, as a trainer's own validation loop would."""
    prediction = Prediction(model, device, targets, recurring=False, raw=True)

    def each(results: Results[Structures]) -> None:
        for structures, outputs in results:
            for origin, own in as_loaded(structures, outputs):
                visit(origin.batch(), own)

    begun = _Begun(loader)
    if begun.first:
        runtime.run(prediction, _reader(runtime, prediction, begun, convention), 0, each)


class _Begun:
    """A pass over a loader that has drawn its seeds from the caller's generator.

    The trainer's own loop would have drawn them, and its next shuffle depends on that.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.rest = iter(loader)
        self.first = list(itertools.islice(self.rest, 1))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(self.first, self.rest)

    def __len__(self) -> int:
        return len(self.loader)


def predicted(
    runtime: Runtime, prediction: Prediction, loader: Iterable[Any], convention: Convention | str | None
) -> Iterator[list[tuple[int, dict[str, Tensor]]]]:
    """For some structures at a time: each one's index, and its predictions on the CPU."""

    def convert(results: Results[Structures]) -> Iterator[list[tuple[int, dict[str, Tensor]]]]:
        seen = 0
        for structures, outputs in results:
            indices: list[int] = []
            for origin in structures.origins:
                indices += origin.indices or range(seen, seen + origin.size)
                seen += origin.size
            rows = [
                {target: value.reshape(_shape(target)).clone() for target, value in values.items()}
                for values in by_structure(structures, outputs)
            ]
            yield list(zip(map(int, indices), rows, strict=True))

    return runtime.iterate(prediction, _reader(runtime, prediction, loader, convention), 0, convert)


def _shape(target: str) -> tuple[int, ...]:
    """Of one structure's values."""
    per_atom, width, _ = TARGETS[target]
    return (-1,) * per_atom + {1: (), 9: (3, 3)}.get(width, (width,))


def by_structure(structures: Structures, outputs: Outputs) -> list[Outputs]:
    """Each structure's rows of the outputs, on the CPU."""
    indices = [read(structures.fields, structures.convention) for read in (counts_of, owner_of)]
    counts, owner, *values = fetched([*indices, *outputs.values()])
    order = owner.argsort(stable=True)
    parts = {
        target: value[order].split(counts.tolist()) if TARGETS[target].per_atom else value.split(1)
        for target, value in zip(outputs, values, strict=True)
    }
    return [{target: rows[number] for target, rows in parts.items()} for number in range(len(counts))]


def _reader(
    runtime: Runtime,
    prediction: Prediction,
    loader: Iterable[Any],
    convention: Convention | str | None,
    group_key: str | None = None,
    kept: bool = False,
) -> Open[Structures]:
    copy = kept or prediction.raw or prediction.device.type != "cpu"
    return runtime.read(loader, 0, None, lambda batches: _read(batches, prediction, convention, group_key, copy))


def _filling(cache: list[Structures], batches: Iterable[Structures]) -> Iterator[Structures]:
    """The cache stays empty if the loader fails."""
    cache.extend(list(batches))
    yield from cache


def _read(
    batches: Batches, prediction: Prediction, given: Convention | str | None, group_key: str | None, copy: bool
) -> Iterator[Structures]:
    for number, data, indices, owned in batches:
        if not owned:
            continue
        batch, fields, convention = read_batch(data, given, prediction.model)
        given = convention
        if size := len(counts_of(fields, convention)):
            groups = None if group_key is None else _groups(fields, group_key, number, size)
            if groups is not None and group_key == convention.head:
                groups = _head_names(groups, prediction.model)
            origin = Origin(number, size, indices if indices and len(indices) == size else None, groups)
            structures = Structures(batch, fields, convention, [origin])
            elsewhere = copy or not all(value.is_cpu for value in structures.tensors())
            structures = structures.to(prediction.device) if elsewhere else structures
            if prediction.raw:
                own: Any = structures.with_tensors(structures.tensors()).own_batch
                own = own if batch is data else functools.partial(moved, data, prediction.device)
                structures.origins = [origin._replace(batch=own)]
            yield structures


def _head_names(labels: Any, model: Any) -> Any:
    names = dict(enumerate(heads_of(model)))
    return [names.get(label, label) for label in (labels.flatten().tolist() if isinstance(labels, Tensor) else labels)]


def _groups(fields: Mapping[str, Any], key: str, number: int, size: int) -> Any:
    """The labels under `key`, in the batch or in a dict inside it (SevenNet's `data_info`)."""
    holders = [fields, *(value for value in fields.values() if isinstance(value, Mapping))]
    labels = next((holder[key] for holder in holders if key in holder), None)
    if labels is None:
        raise KeyError(
            f"batch {number} has no key {key!r}; it has {', '.join(map(repr, fields))}. "
            "Pass groups= as a list of labels, one for each structure in the data set."
        )
    labels = labels.clone() if isinstance(labels, Tensor) else [labels] if isinstance(labels, str) else list(labels)
    if (labels.numel() if isinstance(labels, Tensor) else len(labels)) != size:
        raise ValueError(f"{key!r} of batch {number} has {len(labels)} labels for {size} structures.")
    return labels
