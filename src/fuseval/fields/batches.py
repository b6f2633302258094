"""Finds the condition, the target and what goes with them in the loader's batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.loading import Batches
from . import well
from .layouts import Layout, layout_of
from .masks import mask_and_weights
from .meshes import is_graph, mesh_sizes
from .samples import Samples
from .scorer import Scorer
from .truth import Place

Key = str | int


def _entry(batch: Any, key: Key, option: str, number: int) -> Any:
    if isinstance(batch, Tensor):
        raise TypeError(f"batch {number} is a bare tensor. Pass prepare=, a function that returns (condition, target).")
    if isinstance(batch, Sequence):
        if isinstance(key, str) and key in getattr(batch, "_fields", ()):
            return getattr(batch, key)
        if isinstance(key, str) or not -len(batch) <= key < len(batch):
            raise (TypeError if isinstance(key, str) else IndexError)(
                f"batch {number} is a {type(batch).__name__} of {len(batch)} items, which has no item {key!r}. "
                f"Pass an index as {option}=, or a function as prepare=."
            )
    elif hasattr(batch, "keys") and key not in batch:
        present = ", ".join(map(repr, batch.keys()))
        raise KeyError(f"batch {number} has no key {key!r}; it has {present}. Pass {option}=")
    return batch[key]


def _lacks(batch: Any, key: Key) -> bool:
    return hasattr(batch, "keys") and key not in batch


def _labels(values: Any) -> Any:
    """NumPy prints a float32 with the digits that it was given: 0.01, and not 0.009999999776."""
    if not isinstance(values, Tensor | np.ndarray):
        return values
    values = values.numpy(force=True) if isinstance(values, Tensor) else values
    return values.reshape(len(values)) if values.size == len(values) else list(map(_joined, values))


def _joined(row: np.ndarray) -> str:
    return ", ".join(map(str, row.flat))


@dataclass(frozen=True)
class Reader:
    """An evaluator's arguments on batches."""

    scorer: Scorer
    condition_key: Key
    target_key: Key
    prepare: Callable[[Any], Any] | None
    layout: str | None
    mask_key: Key | None
    weights: Any
    weight_key: Key | None
    groups: Any
    normalization: Any  # The Well's, if its batches come without it
    optional_condition: bool  # whether a batch may hold only a target
    rollout: bool = False
    constant_key: Key | None = None
    forcing_key: Key | None = None

    def read(self, batches: Batches) -> Iterator[Samples]:
        """This rank's batches, without empty ones."""
        position = 0
        for number, data, indices, owned in batches:
            samples = self._samples(data, number)
            count = len(samples.target if samples.sizes is None else samples.sizes)
            if indices is None or len(indices) != count:
                indices = range(position, position + count)
            position += count
            if owned and count:
                place = samples.place._replace(indices=indices, groups=self._groups(data, number, indices))
                yield replace(samples, place=place)

    def _samples(self, batch: Any, number: int) -> Samples:
        def optional(option: str, default: Any = None) -> Any:
            key = getattr(self, option)
            return default if key is None else torch.as_tensor(_entry(batch, key, option, number))

        name = self.layout
        constants = None
        of_well = self.prepare is None and well.is_well_batch(batch) and _lacks(batch, self.target_key)
        if of_well:
            name = name or "bt*c"
            history, constants = well.inputs_of(batch, self.normalization)
            condition = history if self.rollout else well.stacked(history, constants)
            target = batch["output_fields"]
        else:
            condition, target = self._pair(batch, number)
        layout = layout_of(name, target.shape, time=self.rollout)
        if self.rollout and not layout.time:
            raise ValueError(f"layout is {name!r}; a rollout needs one with a time axis: 'btc*' or 'bt*c'.")
        holders = [batch, condition, *(batch if isinstance(batch, tuple | list) else ())]
        graph = next(filter(is_graph, holders), None)
        sizes = None if graph is None else mesh_sizes(graph, target, number)
        layout = layout if sizes is None else Layout(layout.time, mesh=True)
        self.scorer.check_layout(layout, target)
        mask, weights = mask_and_weights(optional("mask_key"), optional("weight_key", self.weights), target, layout)
        return Samples(
            Place(number, leads=target.shape[1] if layout.time else 1),
            condition,
            target,
            mask,
            weights,
            layout,
            sizes,
            graph,
            optional("constant_key", constants),
            optional("forcing_key"),
            stacked=of_well,
        )

    def _pair(self, batch: Any, number: int) -> tuple[Any, Tensor]:
        """A batch of meshes has its target in `y`, and is its own condition, unless it has the keys."""
        if self.prepare is not None:
            prepared = self.prepare(batch)
            if not isinstance(prepared, tuple | list) or len(prepared) != 2:
                raise TypeError("prepare must return a pair: (condition, target).")
            condition, target = prepared
        else:
            graph = is_graph(batch)
            in_y = graph and self.target_key == "target" and _lacks(batch, "target") and "y" in batch
            target = _entry(batch, "y" if in_y else self.target_key, "target_key", number)
            labels = 1 + (self.mask_key is not None) + (self.weight_key is not None) + isinstance(self.groups, str)
            if graph and self.condition_key == "input" and _lacks(batch, "input"):
                condition = batch
            elif self.optional_condition and isinstance(batch, Mapping | Sequence) and len(batch) == labels:
                condition = None
            else:
                condition = _entry(batch, self.condition_key, "condition_key", number)
        if not isinstance(target, Tensor) or target.dim() == 0:
            raise TypeError(
                f"the target of batch {number} is a {type(target).__name__}; expected a tensor (B, C, *grid)."
            )
        return condition, target

    def _groups(self, batch: Any, number: int, indices: Sequence[int]) -> list[Any] | None:
        if self.groups is None:
            return None
        if not isinstance(self.groups, str):
            if max(indices) >= len(self.groups):
                raise ValueError(f"groups has {len(self.groups)} labels for at least {max(indices) + 1} samples.")
            if isinstance(self.groups, Tensor | np.ndarray):
                return list(_labels(self.groups[list(indices)]))
            return [self.groups[index] for index in indices]
        labels = list(_labels(_entry(batch, self.groups, "groups", number)))
        if len(labels) != len(indices):
            raise ValueError(
                f"groups={self.groups!r} has {len(labels)} labels in batch {number}; expected one for each of its "
                f"{len(indices)} samples."
            )
        return labels
