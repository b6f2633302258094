"""Works out how a batch's fields divide among its structures."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.devices import fetched
from .batches import OURS, counts_of, owner_of
from .conventions import TARGETS, Convention, find

CONSTANTS = (bool, int, float, str, torch.dtype, torch.device)
FROM_ATOMS = {
    "counts": lambda atoms: atoms.copy(),
    "owner": lambda atoms: np.arange(len(atoms)).repeat(atoms),
    "ptr": lambda atoms: np.append(0, atoms.cumsum()),
}


class Shape(NamedTuple):
    """What the host knows of a batch, so that cutting it needs no word from the device."""

    atoms: np.ndarray  # per structure
    edges: np.ndarray
    # Per field: "atom", "edge", "structure" or "cell" (three rows a structure) for what it runs along; or
    # "owner", "counts", "ptr" or "edges" for the indices that tie these together.
    kinds: dict[str, str]
    grouped: bool = True  # whether the edges come structure by structure


def shape_of(fields: dict[str, Any], convention: Convention) -> Shape | str:
    """Or else the reason why the batch has to stay whole."""
    owner, pairs = owner_of(fields, convention), fields.get(convention.edges)
    if not convention.geometry:
        return "the convention names no geometry to cut the batch by"
    if not find(fields, tuple(convention.geometry)):
        return f"the batch has no positions under {' or '.join(map(repr, convention.geometry))}"
    given = [pairs] if isinstance(pairs, Tensor) else []
    counts, owner, *joined = fetched([counts_of(fields, convention), owner, *given])
    atoms = counts.numpy().copy()
    owners = owner.numpy()
    if not (len(atoms) and atoms.min() > 0 and np.array_equal(owners, FROM_ATOMS["owner"](atoms))):
        return "the atoms do not come structure by structure, or a structure has none"
    edges, grouped = np.zeros_like(atoms), True
    if pairs is not None:
        if not (isinstance(pairs, Tensor) and pairs.dim() == 2 and len(pairs) == 2 and not pairs.is_floating_point()):
            return f"{convention.edges!r} is not a tensor of integers with two rows"
        edges[0] = pairs.shape[1]
        if len(atoms) > 1:
            sources, targets = owners.take(joined[0].numpy(), mode="clip")
            if (sources != targets).any():
                return "an edge joins two structures"
            grouped = not (sources[1:] < sources[:-1]).any()
            edges = np.diff((sources if grouped else np.sort(sources)).searchsorted(np.arange(len(atoms) + 1)))

    kinds, lengths = {}, {"structure": len(atoms), "atom": len(owners), "edge": int(edges.sum())}
    known = _known_kinds(convention)
    for name, value in fields.items():
        of_one_structure = name in known and isinstance(value, int | float) and not isinstance(value, bool)
        if isinstance(value, (*CONSTANTS, Mapping)) and not of_one_structure:
            continue
        if not ((isinstance(value, Tensor) and value.dim()) or isinstance(value, list)):
            return f"{name!r} of the batch has no rows to cut"
        kind, length = known.get(name), len(value)
        if kind == "structure" and length == 3 * len(atoms) and isinstance(value, Tensor) and value.shape[1:] == (3,):
            kind = "cell"
        elif kind is None or length != lengths.get(kind, length):
            # Single atoms are cut alike by atom and by structure.
            fits = [k for k, n in lengths.items() if n == length and (k != "atom" or n != len(atoms))]
            if len(fits) != 1 or any(word in name for word in ("index", "idx", "perm")):
                return f"it is unclear how {name!r} of the batch divides among the structures"
            kind = fits[0]
        if kind == "edge" and isinstance(value, list):
            return f"{name!r} of the batch is a list of edges; expected a tensor"
        kinds[name] = kind
    return Shape(atoms, edges, kinds, grouped)


@functools.lru_cache(8)
def _known_kinds(c: Convention) -> dict[str, str]:
    named = {
        "structure": [
            *c.per_structure,
            c.head,
            *(f"{name}_mask" for name in TARGETS),
            *(prefix + key for keys in c.weights.values() for key in keys for prefix in ("", OURS)),
        ],
        "atom": [*c.per_atom, OURS + "numbers"],
        "edge": c.per_edge,
        "edges": [c.edges],
        "ptr": ["ptr"],
        "owner": [*np.atleast_1d(c.owner), OURS + "owner"],
        "counts": [*np.atleast_1d(c.counts), OURS + "counts"],
    }
    return {str(name): kind for kind, names in named.items() for name in names}
