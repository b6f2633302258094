"""The heads of a model, and the per-element energies that it was built with."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.isolation import modules_of
from .elements import SYMBOLS, atomic_number


def _modules(model: Any) -> list[Any]:
    """MACE's calculator keeps its networks in a list."""
    held = getattr(model, "models", None)
    return modules_of(held[0] if isinstance(held, list) else model)


def heads_of(model: Any) -> list[str]:
    """Their names, in the order of the batches' `head`."""
    for module in _modules(model):
        heads = getattr(module, "heads", None)
        if isinstance(heads, list | tuple) and heads and all(isinstance(head, str) for head in heads):
            return list(heads)
    return []


def _table(species: Sequence[Any], energies: Tensor) -> Tensor:
    energies = energies.detach().cpu().double()
    energies = energies.expand(len(species)) if energies.numel() == 1 else energies
    rows = energies.reshape(-1, len(species))
    table = torch.full((len(rows), len(SYMBOLS)), math.nan, dtype=torch.float64)
    table[:, [atomic_number(element) for element in species]] = rows
    return table


def _mace(modules: Sequence[Any]) -> Tensor | None:
    for module in modules:
        if hasattr(module, "atomic_energies_fn") and hasattr(module, "atomic_numbers"):
            return _table(module.atomic_numbers.tolist(), module.atomic_energies_fn.atomic_energies)
    return None


def _nequip(modules: Sequence[Any]) -> Tensor | None:
    for module in modules:
        if getattr(module, "has_shifts", False) and hasattr(module, "type_names"):
            return _table(module.type_names, module.shifts.flatten())
    return None


def _sevennet(modules: Sequence[Any]) -> Tensor | None:
    for module in modules:
        if hasattr(module, "rescale_atomic_energy") and isinstance(getattr(module, "type_map", None), Mapping):
            table = _table(
                sorted(module.type_map, key=module.type_map.get), module.rescale_atomic_energy.shift.squeeze()
            )
            return table if len(table) == 1 else None  # its modalities are not among `heads_of`
    return None


def _xnn(modules: Sequence[Any]) -> Tensor | None:
    if not any(type(module).__module__.startswith("xnn.") for module in modules):
        return None
    from xnn.common.finetune.reference import get_atomic_energies

    several: Any = next((module for module in modules if hasattr(module, "using")), None)
    energies = [] if several else [get_atomic_energies(modules[0])]
    for head in several.heads if several else ():
        with several.using(head) as single:
            energies.append(get_atomic_energies(single))
    return torch.cat([_table(list(one), torch.tensor(list(one.values()), dtype=torch.float64)) for one in energies])


def energies_of(model: Any, head: str | None = None) -> Tensor:
    """A table by atomic number; with a row for each head if there are several and none is chosen."""
    modules = _modules(model)
    for read in (_mace, _nequip, _sevennet, _xnn):
        if (table := read(modules)) is not None:
            if len(table) == 1:
                return table[0]
            head = head or getattr(model, "head", None)  # a calculator's
            return table[heads_of(model).index(head)] if isinstance(head, str) else table
    raise ValueError(
        f"the reference energies of a {type(model).__name__} can't be read; those of MACE, NequIP, xnn and SevenNet "
        "without modalities can. Give them as a dict, or fit them with 'average'."
    )
