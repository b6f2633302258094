"""A batch of structures that can be merged with others, split and padded, whatever its framework."""

import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engine.source import delivered
from .batches import OURS, counts_of, owner_of
from .conventions import Convention, find

_CONSTANTS = (bool, int, float, str, torch.dtype, torch.device)


class Shape(NamedTuple):
    """What the host knows of a batch, so that cutting it needs no word from the device."""

    atoms: np.ndarray  # per structure
    edges: np.ndarray
    # Per field: "atom", "edge", "structure" or "cell" (three rows a structure) for what it runs along; or
    # "owner", "counts", "ptr" or "edges" for the indices that tie these together.
    kinds: dict[str, str]


class Withheld(Mapping[Any, Any]):
    """Stands for a field that can't follow its rows. A model that reads it fails, and gets the loader's own batches."""

    def __getitem__(self, *_: Any) -> Any:
        raise NotImplementedError("the model reads a list or a dict in its batch, which can't be regrouped or traced")

    __iter__ = __len__ = __getitem__


class Structures:
    """`template` is the loader's batch, for its type. Rows that are derived from others are given their `shape`."""

    def __init__(self, template: Any, fields: dict[str, Any], convention: Convention, **known: Shape | None) -> None:
        self.template, self.fields, self.convention = template, fields, convention
        vars(self).update(known)

    @functools.cached_property
    def shape(self) -> Shape | None:
        """None if the batch has to stay whole."""
        return shape_of(self.fields, self.convention)

    def to(self, device: torch.device) -> "Structures":
        """A copy on `device`."""
        return self.with_tensors([delivered(value, device) for value in self.tensors()])

    def owned(self) -> "Structures":
        return self.to(torch.device("cpu")) if counts_of(self.fields, self.convention).is_cpu else self

    @property
    def size(self) -> tuple[int, int]:
        """The number of structures and of atoms."""
        return counts_of(self.fields, self.convention).shape[0], owner_of(self.fields, self.convention).shape[0]

    @property
    def costs(self) -> np.ndarray:
        return np.array([max(1, self.size[1])]) if self.shape is None else self.shape.atoms + self.shape.edges

    @functools.cached_property
    def layout(self) -> Hashable | None:
        if self.shape is None:
            return None
        kinds = self.shape.kinds
        return self.convention, frozenset(
            (name, kinds[name], value.dtype, () if kinds[name] == "edges" else value.shape[1:])
            if isinstance(value, Tensor)
            else (name, value if isinstance(value, _CONSTANTS) else None)
            for name, value in self.fields.items()
        )

    def tensors(self) -> list[Tensor]:
        return [value for value in self.fields.values() if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Structures":
        rest = iter(tensors)
        fields = {name: next(rest) if isinstance(value, Tensor) else value for name, value in self.fields.items()}
        return Structures(self.template, fields, self.convention, shape=self.shape)

    def for_replay(self, tensors: Sequence[Tensor]) -> "Structures":
        rows = self.with_tensors(tensors)
        rows.fields |= {name: Withheld() for name, value in rows.fields.items() if isinstance(value, list | Mapping)}
        return rows

    def poisoned(self, factor: float) -> "Structures":
        moved = {name: self.fields[name] * factor for name in self.convention.geometry if name in self.fields}
        return Structures(self.template, self.fields | moved, self.convention, shape=self.shape)

    def _with(self, fields: dict[str, Any], atoms: np.ndarray, edges: np.ndarray) -> "Structures":
        """Fill in the fields that follow from the numbers of atoms."""
        assert self.shape is not None
        for name, kind in self.shape.kinds.items():
            if kind in _FROM_ATOMS:
                like = self.fields[name]
                fields[name] = _like(_FROM_ATOMS[kind](atoms), like).view(-1, *like.shape[1:])
        fields |= {name: Withheld() for name, value in self.fields.items() if isinstance(value, Mapping)}
        return Structures(
            self.template, self.fields | fields, self.convention, shape=Shape(atoms, edges, self.shape.kinds)
        )

    def take(self, start: int, stop: int) -> "Structures":
        assert self.shape is not None
        atoms, edges, kinds = self.shape
        first, last = (int(atoms[:start].sum()), int(edges[:start].sum())), (atoms[start:stop], edges[start:stop])
        spans = {
            "structure": slice(start, stop),
            "cell": slice(3 * start, 3 * stop),
            "atom": slice(first[0], first[0] + int(last[0].sum())),
            "edge": slice(first[1], first[1] + int(last[1].sum())),
        }
        fields = {name: self.fields[name][spans[kind]] for name, kind in kinds.items() if kind in spans}
        fields |= {
            name: self.fields[name][:, spans["edge"]] - first[0] for name, kind in kinds.items() if kind == "edges"
        }
        return self._with(fields, *last)

    def merge(self, others: Sequence["Structures"]) -> "Structures":
        parts, fields = [self, *others], dict[str, Any]()
        shapes = [part.shape for part in parts if part.shape is not None]
        for name, kind in shapes[0].kinds.items():
            values = [part.fields[name] for part in parts]
            if kind == "edges":
                offsets = np.cumsum([0, *(shape.atoms.sum() for shape in shapes[:-1])]).tolist()
                fields[name] = torch.cat([value + offset for value, offset in zip(values, offsets, strict=True)], 1)
            elif kind not in _FROM_ATOMS:
                fields[name] = (
                    torch.cat(values) if isinstance(values[0], Tensor) else [v for value in values for v in value]
                )
        return self._with(fields, *(np.concatenate(column) for column in list(zip(*shapes, strict=True))[:2]))

    def padded(
        self, structures: int, atoms: int, edges: int, only: Container[str] | None = None
    ) -> "Structures | None":
        """With dummy structures that bring the batch to this size; None if they can't.

        The first dummy is the batch's first edge, many times over; the others are single atoms. Fields
        that are not in `only` are left as they are.
        """
        assert self.shape is not None
        own_atoms, own_edges, kinds = self.shape
        more = structures - len(own_atoms), atoms - int(own_atoms.sum()), edges - int(own_edges.sum())
        if not (0 < more[0] < more[1] and (more[2] == 0 or 0 < more[2] < edges)):
            return None
        pairs, source = self.fields.get(self.convention.edges), int((own_edges > 0).argmax())
        picks = (torch.arange(more[1], device=self.tensors()[0].device) > 0).long()
        picks = pairs[:, 0][picks] if pairs is not None and pairs.numel() else picks * 0
        fields = {}
        for name, kind in kinds.items():
            value = self.fields[name]
            if not isinstance(value, Tensor) or not (only is None or name in only):
                continue
            if kind == "edges":
                pair = torch.arange(atoms - more[1], atoms - more[1] + 2, device=value.device, dtype=value.dtype)
                fields[name] = torch.cat([value, pair[:, None].expand(2, more[2])], 1)
            elif kind == "atom":
                fields[name] = torch.cat([value, value.index_select(0, picks)])
            elif kind == "edge":
                fields[name] = torch.cat([value, value[:1].expand(more[2], *value.shape[1:])])
            elif kind in ("structure", "cell"):
                rows = len(value) // len(own_atoms)
                fields[name] = torch.cat([value, *[value[rows * source : rows * (source + 1)]] * more[0]])
        ones = [1] * (more[0] - 1)
        return self._with(
            fields,
            np.append(own_atoms, [more[1] - len(ones), *ones]),
            np.append(own_edges, [more[2]] + [0] * len(ones)),
        )


_FROM_ATOMS = {
    "counts": lambda atoms: atoms.copy(),
    "owner": lambda atoms: np.arange(len(atoms)).repeat(atoms),
    "ptr": lambda atoms: np.append(0, atoms.cumsum()),
}


def _like(values: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.to(like.dtype) if like.is_cpu else delivered(tensor, like.device, like.dtype)


def shape_of(fields: dict[str, Any], convention: Convention) -> Shape | None:
    """None unless the batch is on the host, grouped by structure, and every field's kind is certain."""
    owner, pairs = owner_of(fields, convention), fields.get(convention.edges)
    if not owner.is_cpu or not find(fields, tuple(convention.geometry)):
        return None
    atoms, owners = counts_of(fields, convention).numpy().copy(), owner.numpy()
    if not (len(atoms) and atoms.min() > 0 and np.array_equal(owners, _FROM_ATOMS["owner"](atoms))):
        return None
    edges = np.zeros_like(atoms)
    if pairs is not None:
        if not (isinstance(pairs, Tensor) and pairs.dim() == 2 and len(pairs) == 2 and not pairs.is_floating_point()):
            return None
        edges[0] = pairs.shape[1]
        if len(atoms) > 1:
            sources, targets = owners.take(pairs.numpy(), mode="clip")
            if (sources != targets).any() or (sources[1:] < sources[:-1]).any():
                return None
            edges = np.diff(sources.searchsorted(np.arange(len(atoms) + 1)))

    kinds, lengths = {}, {"structure": len(atoms), "atom": len(owners), "edge": int(edges.sum())}
    known = _known_kinds(convention)
    for name, value in fields.items():
        if isinstance(value, (*_CONSTANTS, Mapping)):
            continue
        if not ((isinstance(value, Tensor) and value.dim()) or isinstance(value, list)):
            return None
        kind, length = known.get(name), len(value)
        if kind == "structure" and length == 3 * len(atoms) and isinstance(value, Tensor) and value.shape[1:] == (3,):
            kind = "cell"
        elif kind is None or length != lengths.get(kind, length):
            # Single atoms are cut alike by atom and by structure.
            fits = [k for k, n in lengths.items() if n == length and (k != "atom" or n != len(atoms))]
            if len(fits) != 1 or any(word in name for word in ("index", "idx", "perm")):
                return None
            kind = fits[0]
        kinds[name] = kind
    return Shape(atoms, edges, kinds)


@functools.lru_cache(8)
def _known_kinds(c: Convention) -> dict[str, str]:
    named = {
        "structure": [
            *c.per_structure,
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
