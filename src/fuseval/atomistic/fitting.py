"""Reference energies for a pass, fitted to its loader where that is asked for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.loading import LoaderReader
from ..runtime.randomness import RandomStream, derived_seed
from ..runtime.ranks import Ranks
from .batches import counts_of, numbers_of, owner_of, read_batch
from .conventions import Convention
from .e0 import asks_for_a_fit, build_e0_lookup, e0_table
from .model_energies import heads_of
from .pairs import paired


def reference_energies(
    atomic_energies: Any, model: Any, loader: Iterable[Any], convention: Convention | str | None
) -> Tensor | None:
    """A table by atomic number. It has a row for each head if they differ in it."""
    if not asks_for_a_fit(atomic_energies):
        return e0_table(atomic_energies, model)
    if isinstance(loader, Iterator):
        raise ValueError(f"atomic_energies={atomic_energies!r} reads the loader twice; pass a DataLoader or a list.")
    heads = len(heads_of(model))
    by_head = defaultdict(list)
    with RandomStream(derived_seed(0), torch.device("cpu"))():
        batches, _ = LoaderReader().open(loader, 0, None, Ranks())
        for loaded in batches:
            _, fields, found = read_batch(loaded.data, convention, model)
            for head, structure in _structures(fields, found):
                by_head[head if heads > 1 else None].append(structure)
    if set(by_head) <= {None}:
        return build_e0_lookup(atomic_energies, dataset=by_head[None])
    tables: list[Any] = [
        build_e0_lookup(atomic_energies if head in by_head else {}, dataset=by_head.get(head)) for head in range(heads)
    ]
    return torch.stack(tables)


def _structures(fields: dict[str, Any], convention: Convention) -> Iterator[tuple[int | None, dict[str, Any]]]:
    """The head, elements and energy of each structure whose energy is scored."""
    counts = counts_of(fields, convention)
    numbers = numbers_of(fields, convention)
    if numbers is None:
        raise KeyError(f"atomic_energies needs atomic numbers; the batch has {', '.join(map(repr, fields))}.")
    elements = numbers[owner_of(fields, convention).argsort(stable=True)].cpu().split(counts.tolist())
    heads = torch.as_tensor(fields[convention.head]).flatten().tolist() if convention.head in fields else None
    for pair in paired({"energy": counts.float()[:, None]}, fields, convention, None, per_atom=False):
        labels = pair.unscored_as_nan().flatten()
        for row in labels.isnan().logical_not().nonzero().flatten().tolist():
            yield heads[row] if heads else None, {"atomic_numbers": elements[row], "energy": float(labels[row])}
