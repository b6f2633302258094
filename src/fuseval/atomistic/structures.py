"""A batch of structures that can be merged with others and split, whatever its framework."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.internals import tree_flatten, tree_unflatten
from ..ops.devices import fetched
from ..runtime.loading import delivered, delivered_together
from .batches import OURS, counts_of, owner_of, rebuilt
from .conventions import Convention
from .shapes import CONSTANTS, FROM_ATOMS, Shape, shape_of

# A trace explains each length by those before it. So the cells' 3 n rows must follow the n of the structures, and
# those must follow the atoms, whose number may be a multiple of n² by chance.
_TRACE_ORDER = "atom", "owner", "edge", "edges", "structure", "counts", "cell", "ptr"


class Origin(NamedTuple):
    """Where a batch came from."""

    number: int
    size: int
    indices: Sequence[int] | None
    groups: Any  # a label per structure, or None
    batch: Any = None  # for a loss: a function that returns a copy of it, on the model's device


class Structures:
    """`template` is the loader's batch, for its type. Rows that are derived from others are given their `cut`."""

    regrouped = False  # whether the template's own counts may be out of date

    def __init__(
        self,
        template: Any,
        fields: dict[str, Any],
        convention: Convention,
        origins: Sequence[Origin] = (),
        **known: Any,
    ) -> None:
        self.template = template
        self.fields = fields
        self.convention = convention
        self.origins = origins  # of the loader's batches that it is made of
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
        """A copy on `device`, with the tensors inside its dicts. It waits for no device."""
        fields = dict(self.fields)
        nested = {name: value for name, value in fields.items() if isinstance(value, Tensor | dict)}
        leaves, nest = tree_flatten(nested)
        copies = iter(delivered_together([leaf for leaf in leaves if isinstance(leaf, Tensor)], device))
        fields |= tree_unflatten([next(copies) if isinstance(leaf, Tensor) else leaf for leaf in leaves], nest)
        known = "cut" in vars(self) or counts_of(self.fields, self.convention).is_cpu
        return Structures(self.template, fields, self.convention, self.origins, **{"cut": self.cut} if known else {})

    @functools.cached_property
    def on_host(self) -> "Structures":
        """The same batch where small pieces of it are cut without launches and waits."""
        return self.with_tensors(fetched(self.tensors()))

    def owned(self) -> "Structures":
        on_host = counts_of(self.fields, self.convention).is_cpu
        return self.with_tensors([value.detach().clone() for value in self.tensors()]) if on_host else self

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
        """By name, since batches of one layout share CUDA graphs whatever the order of their keys."""
        return [self.fields[name] for name in self._sorted_names()]

    def _sorted_names(self) -> list[str]:
        return sorted((name for name, value in self.fields.items() if isinstance(value, Tensor)), key=str)

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Structures":
        fields = self.fields | dict(zip(self._sorted_names(), tensors, strict=True))
        return Structures(self.template, fields, self.convention, self.origins, cut=self.cut)

    @functools.cached_property
    def tensor_names(self) -> list[str]:
        """In the order in which a trace takes them."""
        assert self.shape is not None
        kinds = self.shape.kinds
        names = [name for name, value in self.fields.items() if isinstance(value, Tensor)]
        return sorted(names, key=lambda name: _TRACE_ORDER.index(kinds[name]))

    def own_fields(self) -> dict[str, Any]:
        """Copies of those that the loader gave."""
        fields = {name: value for name, value in self.fields.items() if not name.startswith(OURS)}
        return {name: value.clone() if isinstance(value, Tensor) else value for name, value in fields.items()}

    def own_batch(self) -> Any:
        """A copy of the loader's batch."""
        return rebuilt(self.template, self.own_fields())

    def calls(self) -> Sequence["Structures"]:
        return [self]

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
        if self.shape.grouped and (start, stop) == (0, len(self.shape.atoms)):
            return self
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
        parts = [self, *others]
        fields: dict[str, Any] = {}
        shapes = [part.shape for part in parts if part.shape is not None]
        for name, kind in shapes[0].kinds.items():
            values = [part._grouped_fields[name] for part in parts]
            if kind == "edges":
                offsets = np.cumsum([0, *(shape.atoms.sum() for shape in shapes[:-1])])
                pairs = torch.cat(values, 1)
                fields[name] = pairs.add_(_like(offsets.repeat([value.shape[1] for value in values]), pairs))
            elif kind not in FROM_ATOMS:
                fields[name] = (
                    torch.cat(values) if isinstance(values[0], Tensor) else [v for value in values for v in value]
                )
        merged = self._with(
            fields, np.concatenate([s.atoms for s in shapes]), np.concatenate([s.edges for s in shapes])
        )
        merged.origins = [origin for part in parts for origin in part.origins]
        return merged

    def cropped(self, edges: int) -> "Structures":
        """Of a single structure: its first edges, and the atoms that they join. Without edges, as many atoms."""
        assert self.shape is not None
        kinds = self.shape.kinds
        pairs: Any = self.fields.get(self.convention.edges)
        if pairs is None or not pairs.numel():
            atoms = torch.arange(min(edges, self.size[1]), device=self.tensors()[0].device)
        else:
            atoms, pairs = pairs[:, :edges].unique(return_inverse=True)
        tensors = {name: kind for name, kind in kinds.items() if isinstance(self.fields[name], Tensor)}
        fields = {name: self.fields[name][atoms] for name, kind in tensors.items() if kind == "atom"}
        fields |= {name: self.fields[name][:edges] for name, kind in tensors.items() if kind == "edge"}
        fields |= {name: pairs.to(self.fields[name].dtype) for name, kind in tensors.items() if kind == "edges"}
        return self._with(fields, np.array([len(atoms)]), np.minimum(self.shape.edges, edges))


def _like(values: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.to(like.dtype) if like.is_cpu else delivered(tensor, like.device, like.dtype)
