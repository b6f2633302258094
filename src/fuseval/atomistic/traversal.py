"""One pass of a potential over a loader: what the evaluator and `collect_predictions` share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..ops.fallback import float64_home
from ..runtime.loading import Batches, delivered
from ..runtime.ranks import Ranks
from ..runtime.runtime import Results, Runtime
from .accumulator import Accumulator, Share, Totals
from .batches import complete, counts_of, fields_of
from .conventions import Convention, convention_of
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
    copy = cache is not None or prediction.device.type != "cpu"
    read = runtime.read(loader, 0, None, lambda batches: _read(batches, prediction, convention, group_key, copy))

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


def _filling(cache: list[Structures], batches: Iterable[Structures]) -> Iterator[Structures]:
    """The cache stays empty if the loader fails."""
    cache.extend(list(batches))
    yield from cache


def _read(
    batches: Batches, prediction: Prediction, given: Convention | str | None, group_key: str | None, copy: bool
) -> Iterator[Structures]:
    convention = None
    for number, data, indices, owned in batches:
        if not owned:
            continue
        fields = fields_of(data)
        convention = convention or convention_of(given, fields)
        complete(fields, convention, prediction.model)
        if size := len(counts_of(fields, convention)):
            groups = None if group_key is None else _groups(fields, group_key, number, size)
            origin = Origin(number, size, indices if indices and len(indices) == size else None, groups)
            structures = Structures(data, fields, convention, [origin])
            elsewhere = copy or not all(value.is_cpu for value in structures.tensors())
            yield structures.to(prediction.device) if elsewhere else structures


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
