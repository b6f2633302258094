"""Takes any framework's batch apart into named fields, and puts it together again."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .conventions import Convention, convention_of, find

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
            f"a batch is a {type(batch).__name__}; expected a dict of tensors, or a framework's batch object. "
            "For any other, pass a Convention with unpack=."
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


def as_tensor(name: str, value: Any, atom_axes: int | None = None) -> Tensor:
    """A tensor as it is; a number, an array or a list as float64, with NaN for None.

    Values per atom have `atom_axes` axes. A list may also hold them structure by structure.
    """
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value:
            ragged = atom_axes is not None and np.ndim(value[0]) >= atom_axes
            if isinstance(value[0], Tensor):
                return (torch.cat if ragged else torch.stack)(list(value)).double()
            value = np.concatenate(value) if ragged else value
        return torch.from_numpy(np.array(value, dtype=np.float64, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{name} is a {type(value).__name__} that does not make an array of numbers ({error}). Pass a tensor."
        ) from error


def complete(fields: dict[str, Any], convention: Convention, model: Any = None) -> None:
    """Derive what scoring needs, where the batch does not hold it as a tensor under a key of its own."""
    device = next((value.device for value in fields.values() if isinstance(value, Tensor)), None)
    for key in convention.nested_weights:
        outer, inner = key.split(".")
        if inner in fields.get(outer, ()):
            fields[OURS + key] = as_tensor(key, fields[outer][inner])
    for ours, keys in (("owner", convention.owner), ("counts", convention.counts), ("numbers", convention.numbers)):
        if not callable(keys) and (name := find(fields, keys)) and not isinstance(fields[name], Tensor):
            fields[OURS + ours] = as_tensor(name, fields[name], 1).reshape(-1).to(device, torch.int64)
    if callable(convention.numbers) and model is not None:
        fields[OURS + "numbers"] = convention.numbers(fields, model)

    owner = owner_of(fields, convention)
    counts = counts_of(fields, convention)
    if counts is None:
        counts = fields[OURS + "counts"] = _counted(fields, convention, owner, device)
    if owner is None:
        fields[OURS + "owner"] = torch.repeat_interleave(counts)


def _marks(batch: Any) -> Mapping[str, Any]:
    """What a convention is recognised by."""
    if type(batch) not in (tuple, list) or not batch:
        return fields_of(batch)
    first = batch[0]
    if isinstance(first, list) and first:
        return {type(first[0]).__name__: first}
    return fields_of(first) if hasattr(first, "to_dict") else {}


def read_batch(batch: Any, given: Convention | str | None, model: Any = None) -> tuple[Any, dict[str, Any], Convention]:
    """The batch as the model is called with it, its fields, completed, and its convention."""
    convention = convention_of(given, {} if given else _marks(batch))
    batch = batch if convention.unpack is None else convention.unpack(batch, model)
    fields = fields_of(batch)
    complete(fields, convention, model)
    return batch, fields, convention


def _counted(
    fields: Mapping[str, Any], convention: Convention, owner: Tensor | None, device: torch.device | None
) -> Tensor:
    """Each structure's number of atoms, for a batch that does not state it."""
    if "ptr" in fields:
        ptr = fields["ptr"]
        return (ptr if isinstance(ptr, Tensor) else as_tensor("ptr", ptr).to(device, torch.int64)).diff()
    label = convention.labels.get("energy", "energy")
    energies = as_tensor(label, fields[label]).numel() if label in fields else None
    if owner is not None:
        structures = int(owner.max()) + 1 if energies is None else energies
        return owner.new_zeros(structures).index_add_(0, owner, torch.ones_like(owner))
    if (key := find(fields, tuple(convention.per_atom))) and energies in (None, 1):
        return torch.tensor([len(fields[key])], device=device)
    raise KeyError(
        f"the batch does not say which atoms form a structure: expected {convention.owner!r} or one of "
        f"{convention.counts}; it has {', '.join(map(repr, fields))}. Pass convention=."
    )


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
