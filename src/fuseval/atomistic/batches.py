"""Takes any framework's batch apart into named fields, and puts it together again."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .conventions import Convention, find

# Fields that we derive for ourselves start with this; the model never sees them.
OURS = "@"


def fields_of(batch: Any) -> dict[str, Any]:
    """The entries of a dict, a dataclass, a named tuple, a graph with `to_dict`, or any object."""
    if isinstance(batch, dict | Mapping):
        entries = batch
    elif hasattr(batch, "to_dict") and hasattr(batch, "__setitem__"):
        entries = batch.to_dict()
    elif hasattr(batch, "_asdict"):
        entries = batch._asdict()
    elif hasattr(batch, "__dict__"):
        entries = vars(batch)
    elif dataclasses.is_dataclass(batch):
        entries = {entry.name: getattr(batch, entry.name) for entry in dataclasses.fields(batch)}
    else:
        raise TypeError(
            f"a batch is a {type(batch).__name__}; expected a dict of tensors, or a framework's batch object."
        )
    return {name: value for name, value in entries.items() if value is not None}


def rebuilt(template: Any, fields: Mapping[str, Any]) -> Any:
    """A batch of the template's type, with these fields."""
    if type(template) is dict:
        return template | dict(fields)
    if hasattr(template, "_replace"):
        return template._replace(**fields)
    if isinstance(template, Mapping) and not isinstance(template, dict):
        return {**template, **fields}
    batch = copy.copy(template)
    put = type(batch).__setitem__ if hasattr(batch, "__setitem__") else object.__setattr__
    for name, value in fields.items():
        put(batch, name, value)
    return batch


def complete(fields: dict[str, Any], convention: Convention, model: Any = None) -> None:
    """Derive what scoring needs, where the batch does not hold it under a key of its own."""
    for key in convention.nested_weights:
        outer, inner = key.split(".")
        if inner in fields.get(outer, ()):
            fields[OURS + key] = torch.as_tensor(fields[outer][inner])
    if callable(convention.numbers) and model is not None:
        fields[OURS + "numbers"] = convention.numbers(fields, model)

    owner, counts = owner_of(fields, convention), counts_of(fields, convention)
    if counts is None:
        energy = fields.get(convention.labels.get("energy", "energy"))
        if "ptr" in fields:
            counts = fields["ptr"].diff()
        elif owner is not None:
            structures = energy.numel() if isinstance(energy, Tensor) else int(owner.max()) + 1
            counts = owner.new_zeros(structures).index_add_(0, owner, torch.ones_like(owner))
        elif (key := find(fields, tuple(convention.per_atom))) and (
            energy is None or torch.as_tensor(energy).numel() == 1
        ):
            counts = torch.tensor([len(fields[key])], device=fields[key].device)
        else:
            raise KeyError(
                f"the batch does not say which atoms form a structure: expected {convention.owner!r} or one of "
                f"{convention.counts}; it has {', '.join(map(repr, fields))}. Pass convention=."
            )
        fields[OURS + "counts"] = counts
    if owner is None:
        fields[OURS + "owner"] = torch.repeat_interleave(counts)


def _indices(fields: Mapping[str, Any], keys: Any, ours: str) -> Any:
    value = fields.get(ours)
    if value is None and not callable(keys) and (key := find(fields, keys)):
        value = fields[key]
    if value is None or (type(value) is Tensor and value.dtype is torch.int64 and value.dim() == 1):
        return value
    return torch.as_tensor(value).reshape(-1).long()


def owner_of(fields: Mapping[str, Any], convention: Convention) -> Tensor:
    """Each atom's structure. Like the next two, it is None where neither the batch nor `complete` gave it."""
    return _indices(fields, convention.owner, OURS + "owner")


def counts_of(fields: Mapping[str, Any], convention: Convention) -> Tensor:
    return _indices(fields, convention.counts, OURS + "counts")


def numbers_of(fields: Mapping[str, Any], convention: Convention) -> Tensor | None:
    return _indices(fields, convention.numbers, OURS + "numbers")
