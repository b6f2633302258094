"""Per-element reference energies (E0)."""

import ast
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from .elements import SYMBOLS, atomic_number, element_name
from .model_energies import energies_of, heads_of

FITTED = "average", "mean"  # the ways to ask for a fit


def build_e0_lookup(atomic_energies: Any, species: Any = None, dataset: Any = None) -> Tensor | None:
    """Return a float64 table indexed by atomic number, with NaN for the elements that were not given.

    Args:
        atomic_energies: a dict by symbol or atomic number; a list in the order of `species`; one number
            for all of `species`; any of these as a string; "average" or "mean" to fit `dataset`; or None.
        species: symbols or atomic numbers.
        dataset: xnn's `AtomicDataset`, a `Subset` of one, or structures as `fit_atomic_energies` takes them.
    """
    if atomic_energies is None:
        return None
    if asks_for_a_fit(atomic_energies):
        if dataset is None:
            raise ValueError(
                f"atomic_energies={atomic_energies!r} needs a dataset to fit: see build_e0_lookup's dataset=."
            )
        species, values = fit_atomic_energies(_structures(dataset))
    elif isinstance(values := _literal("atomic_energies", atomic_energies), Mapping):
        species, values = list(values), [float(value) for value in values.values()]
    elif species is None or not len(species := _literal("species", species)):
        raise ValueError("atomic_energies as a list or a number needs species=. A dict such as {'H': -13.6} does not.")
    energies = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    if energies.dim() and energies.numel() != len(species):
        raise ValueError(f"atomic_energies has {energies.numel()} values for {len(species)} species.")
    table = torch.full((len(SYMBOLS),), math.nan, dtype=torch.float64, device="cpu")
    table[[atomic_number(element) for element in species]] = energies.flatten()
    return table


def _literal(name: str, value: Any) -> Any:
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError) as error:
        raise ValueError(f"{name} is {value!r}; expected a Python literal, such as \"{{'H': -13.6}}\".") from error


def _structures(dataset: Any) -> Any:
    if isinstance(dataset, Subset):
        whole = _structures(dataset.dataset)
        return [whole[index] for index in dataset.indices]
    return getattr(dataset, "structures", dataset)


def fit_atomic_energies(structures: Iterable[Mapping[str, Any]]) -> tuple[list[int], list[float]]:
    """Fit `energy ≈ Σ E0[Z]` by least squares. Returns the atomic numbers, sorted, and their energies.

    Each structure is a dict with `atomic_numbers` and `energy`. Those with no energy, a NaN, or a zero
    `weight` or `energy_weight` are left out. Where the compositions don't settle the answer, it is the
    one of least norm.
    """
    numbers, energies = [], []
    for structure in structures:
        if not isinstance(structure, Mapping):
            raise TypeError(
                f"expected dicts with 'atomic_numbers' and 'energy' to fit; got a {type(structure).__name__}."
            )
        if math.prod(getattr(structure.get("energy"), "shape", ())) != 1:
            raise ValueError("fitting reference energies takes single structures, not batches of them.")
        energy = math.nan if structure.get("energy") is None else float(structure["energy"])
        weights = (structure.get(key) for key in ("weight", "energy_weight"))
        if not math.isnan(energy) and all(weight is None or float(weight) != 0 for weight in weights):
            elements = structure["atomic_numbers"]
            numbers.append(np.ravel(elements.cpu() if isinstance(elements, Tensor) else elements))
            energies.append(energy)
    if not energies:
        raise ValueError("fitting reference energies needs structures with energies; there are none.")
    species, matrix = compositions(np.concatenate(numbers), np.array(list(map(len, numbers))))
    return species, np.linalg.lstsq(matrix, np.array(energies), rcond=None)[0].tolist()


def compositions(numbers: np.ndarray, counts: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The elements among `numbers`, and how many of each the structures of `counts` atoms hold."""
    numbers = numbers.astype(np.int64)
    for extreme in (numbers.min(), numbers.max()):
        atomic_number(extreme)
    present = np.bincount(numbers) > 0
    width = present.sum()
    cells = np.repeat(np.arange(len(counts)) * width, counts) + (present.cumsum() - 1)[numbers]
    return np.flatnonzero(present).tolist(), np.bincount(cells, minlength=len(counts) * width).reshape(-1, width)


def asks_for_a_fit(atomic_energies: Any) -> bool:
    return isinstance(atomic_energies, str) and atomic_energies.lower() in FITTED


def _by_head(tables: Mapping[str, Any], heads: Sequence[str]) -> Tensor:
    if unknown := [name for name in tables if name not in heads]:
        raise ValueError(
            f"atomic_energies names the head {unknown[0]!r}; the model's `heads` are {', '.join(heads) or 'not named'}."
        )
    return torch.stack([cast(Tensor, build_e0_lookup(tables.get(head, {}))) for head in heads])


def e0_table(atomic_energies: Any, model: Any = None) -> Tensor | None:
    """A table as it is given, or one built from any spelling that needs no data. It may have a row for each head."""
    if isinstance(atomic_energies, str) and atomic_energies == "model":
        return energies_of(model)
    if isinstance(atomic_energies, Mapping) and any(isinstance(value, Mapping) for value in atomic_energies.values()):
        return _by_head(atomic_energies, heads_of(model))
    if not isinstance(atomic_energies, Tensor):
        return build_e0_lookup(atomic_energies)
    if atomic_energies.dim() != 1:
        raise ValueError(
            f"atomic_energies has shape {tuple(atomic_energies.shape)}; expected a table by atomic number."
        )
    return atomic_energies.detach().double().contiguous()


def require_e0(missing: Tensor) -> None:
    """Raise for the last row of `atomization`, where it is not NaN."""
    numbers = missing.cpu().numpy()
    if not np.isnan(numbers).all():
        names = ", ".join(element_name(int(number)) for number in np.unique(numbers[~np.isnan(numbers)]))
        raise ValueError(f"atomic_energies has no reference energy for {names}.")
