"""One pass of a potential over a loader: what the evaluator and `collect_predictions` share."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..engine.engine import Engine
from ..engine.guard import Guard
from ..engine.ranks import Ranks
from ..engine.source import Batches, delivered
from ..ops.fallback import float64_home
from .batches import complete, counts_of, fields_of
from .conventions import Convention, convention_of
from .job import Prediction
from .structures import Structures
from .tally import Origin, Share, Tally, Totals

Loaded = tuple[Structures, Origin]


def traverse(
    engine: Engine,
    job: Prediction,
    loader: Iterable[Any],
    convention: Convention | str | None,
    tally: Tally,
    group_key: str | None = None,
    cache: list[Loaded] | None = None,
    patience: float = 0.0,
) -> Totals:
    """Fill `tally` on every rank, and return the totals. An empty `cache` is filled; a full one is read instead."""
    ranks = Ranks(engine.process_group)

    def share() -> Share:
        with Guard(job.model, job.device, seed=0, grad=True)(), contextlib.ExitStack() as stack:
            if tally.table is not None:
                tally.table = delivered(tally.table, float64_home(job.device))
            loaded: Iterable[Loaded]
            if cache:
                loaded, count = cache, len(cache)
            else:
                batches, count = engine.source.open(loader, 0, None, ranks)  # type: ignore[assignment]
                stack.enter_context(contextlib.closing(batches))
                loaded = _read(batches, job, convention, group_key, copy=cache is not None or job.device.type != "cpu")
            if cache is not None and not cache:
                loaded = list(loaded)
                cache.extend(loaded)

            def structures() -> Iterator[Structures]:
                for batch, origin in loaded:
                    tally.origins.append(origin)
                    yield batch

            engine.run(job, structures(), count, tally.add, patience)
            return tally.close()

    return Totals(ranks.gather(share, job.device))


def _read(
    batches: Batches, job: Prediction, given: Convention | str | None, group_key: str | None, copy: bool
) -> Iterator[Loaded]:
    convention = None
    for number, data, indices, owned in batches:
        if not owned:
            continue
        fields = fields_of(data)
        convention = convention or convention_of(given, fields)
        complete(fields, convention, job.model)
        if size := len(counts_of(fields, convention)):
            groups = None if group_key is None else _groups(fields, group_key, number, size)
            structures = Structures(data, fields, convention)
            if copy or not all(value.is_cpu for value in structures.tensors()):
                structures = structures.to(job.device)
            yield structures, Origin(number, size, indices if indices and len(indices) == size else None, groups)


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
