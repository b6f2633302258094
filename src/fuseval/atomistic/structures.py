"""A batch of structures that can be merged with others, split and padded, whatever its framework."""

import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.source import delivered
from .batches import counts_of, owner_of
from .conventions import Convention
from .shapes import CONSTANTS, FROM_ATOMS, Shape, shape_of


class Withheld(Mapping[Any, Any]):
    """Stands for a field that can't follow its rows. A model that reads it fails, and gets the loader's own batches."""

    def __getitem__(self, *_: Any) -> Any:
        raise NotImplementedError("the model reads a list or a dict in its batch, which can't be regrouped or traced")

    __iter__ = __len__ = __getitem__


class Structures:
    """`template` is the loader's batch, for its type. Rows that are derived from others are given their `cut`."""

    def __init__(self, template: Any, fields: dict[str, Any], convention: Convention, **known: Shape | str) -> None:
        self.template, self.fields, self.convention = template, fields, convention
        vars(self).update(known)

    @functools.cached_property
    def cut(self) -> Shape | str:
        return shape_of(self.fields, self.convention)

    @property
    def shape(self) -> Shape | None:
        return None if isinstance(self.cut, str) else self.cut

    @property
    def why_whole(self) -> str | None:
        return self.cut if isinstance(self.cut, str) else None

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
            else (name, value if isinstance(value, CONSTANTS) else None)
            for name, value in self.fields.items()
        )

    def tensors(self) -> list[Tensor]:
        return [value for value in self.fields.values() if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Structures":
        rest = iter(tensors)
        fields = {name: next(rest) if isinstance(value, Tensor) else value for name, value in self.fields.items()}
        return Structures(self.template, fields, self.convention, cut=self.cut)

    def for_replay(self, tensors: Sequence[Tensor]) -> "Structures":
        rows = self.with_tensors(tensors)
        rows.fields |= {name: Withheld() for name, value in rows.fields.items() if isinstance(value, list | Mapping)}
        return rows

    def poisoned(self, factor: float) -> "Structures":
        moved = {name: self.fields[name] * factor for name in self.convention.geometry if name in self.fields}
        return Structures(self.template, self.fields | moved, self.convention, cut=self.cut)

    def _with(self, fields: dict[str, Any], atoms: np.ndarray, edges: np.ndarray) -> "Structures":
        """Fill in the fields that follow from the numbers of atoms."""
        assert self.shape is not None
        for name, kind in self.shape.kinds.items():
            if kind in FROM_ATOMS:
                like = self.fields[name]
                values = FROM_ATOMS[kind](atoms)
                fields[name] = (
                    values.tolist() if isinstance(like, list) else _like(values, like).view(-1, *like.shape[1:])
                )
        fields |= {name: Withheld() for name, value in self.fields.items() if isinstance(value, Mapping)}
        return Structures(
            self.template, self.fields | fields, self.convention, cut=Shape(atoms, edges, self.shape.kinds)
        )

    @functools.cached_property
    def _grouped_fields(self) -> dict[str, Any]:
        """With the edges structure by structure. Within each they keep their order."""
        assert self.shape is not None
        if self.shape.grouped:
            return self.fields
        owner, pairs = owner_of(self.fields, self.convention), self.fields[self.convention.edges]
        order = owner[pairs[0].long().clamp(0, len(owner) - 1)].argsort(stable=True)
        axes = {name: int(kind == "edges") for name, kind in self.shape.kinds.items() if kind in ("edge", "edges")}
        return self.fields | {name: self.fields[name].index_select(axis, order) for name, axis in axes.items()}

    def take(self, start: int, stop: int) -> "Structures":
        assert self.shape is not None
        (atoms, edges, kinds, _), whole = self.shape, self._grouped_fields
        first, last = (int(atoms[:start].sum()), int(edges[:start].sum())), (atoms[start:stop], edges[start:stop])
        spans = {
            "structure": slice(start, stop),
            "cell": slice(3 * start, 3 * stop),
            "atom": slice(first[0], first[0] + int(last[0].sum())),
            "edge": slice(first[1], first[1] + int(last[1].sum())),
        }
        fields = {name: whole[name][spans[kind]] for name, kind in kinds.items() if kind in spans}
        fields |= {name: whole[name][:, spans["edge"]] - first[0] for name, kind in kinds.items() if kind == "edges"}
        return self._with(fields, *last)

    def merge(self, others: Sequence["Structures"]) -> "Structures":
        parts, fields = [self, *others], dict[str, Any]()
        shapes = [part.shape for part in parts if part.shape is not None]
        for name, kind in shapes[0].kinds.items():
            values = [part._grouped_fields[name] for part in parts]
            if kind == "edges":
                offsets = np.cumsum([0, *(shape.atoms.sum() for shape in shapes[:-1])]).tolist()
                fields[name] = torch.cat([value + offset for value, offset in zip(values, offsets, strict=True)], 1)
            elif kind not in FROM_ATOMS:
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
        assert self.shape is not None and self.shape.grouped
        own_atoms, own_edges, kinds, _ = self.shape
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


def _like(values: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.to(like.dtype) if like.is_cpu else delivered(tensor, like.device, like.dtype)
