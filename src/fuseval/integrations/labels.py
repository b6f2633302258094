"""Reads the targets from the values that a structure carries."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from ..atomistic.conventions import TARGETS
from .keys import WEIGHTS, Key, weights_of

_PER_ATOM_RESULTS = {"forces", "charges", "magmoms", "energies", "stresses"}
_NO_VIRIAL = -1e6  # GPUMD's placeholder, in every component


class Frame(NamedTuple):
    """A structure, with its values by name."""

    numbers: np.ndarray
    positions: np.ndarray
    cell: np.ndarray
    pbc: np.ndarray
    values: dict[str, Any]
    columns: Collection[str] = ()  # the values that have a row for each atom


def frame_of(atoms: Any) -> Frame:
    """The values of an ASE `Atoms` as they are stored: asking the calculator would zero the forces on fixed atoms."""
    columns = {name: column for name, column in atoms.arrays.items() if name not in ("numbers", "positions")}
    results = getattr(atoms.calc, "results", {})
    values = {**columns, **atoms.info, **results}
    return Frame(
        atoms.numbers,
        atoms.positions,
        atoms.cell.array,
        atoms.pbc,
        values,
        (columns.keys() - atoms.info.keys()) | (_PER_ATOM_RESULTS & results.keys()),
    )


def atoms_of(frame: Frame) -> Any:
    """An ASE `Atoms` with the frame's values, among which a calculator may look for charges and spins."""
    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    for name, value in frame.values.items():
        (atoms.arrays if name in frame.columns else atoms.info)[name] = value
    return atoms


def group_of(values: Mapping[str, Any], key: str) -> Any:
    """The value under `key`, in any letter case; None if there is none."""
    if key in values:
        return values[key]
    return next((value for name, value in values.items() if str(name).lower() == key.lower()), None)


def read(key: Key, value: Any, atoms: int, cell: np.ndarray) -> np.ndarray:
    """`value` as `(rows, width)`. A stress gets nine components, and is NaN if it is a virial without a volume."""
    array = np.asarray(value)
    target = TARGETS[key.target]
    rows = atoms if target.per_atom else 1
    voigt = key.target == "stress" and array.size == 6
    if array.dtype.kind not in "fiu" or not (voigt or array.size == rows * target.width):
        found = f"has {array.size} values" if array.ndim else f"is {array.item()!r:.40}"
        raise ValueError(f"{key.name} {found}; expected {rows * target.width} number(s)")
    if voigt:
        array = key.program.voigt_sign * array.take(key.program.voigt)
    array = array.reshape(rows, target.width)
    if not key.virial:
        return array
    volume = abs(np.linalg.det(cell))
    return array / -volume if volume and array.max() != _NO_VIRIAL else np.full((1, 9), np.nan)


def weighted(key: Key, value: np.ndarray, weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """`value` with NaN where a weight is zero. `weights` are by name in lower case, one value or a row per atom."""
    names = set(weights_of(key.target))
    own = set(WEIGHTS["virial"]) - names
    if key.virial and not own.isdisjoint(weights):
        names = set(WEIGHTS["virial"])
    for name in names.intersection(weights):
        weight = weights[name]
        if not weight.all() and len(weight) in (1, len(value)):
            rows = weight.reshape(len(weight), -1)
            value = np.where(rows if rows.shape[1] == value.shape[1] else rows.any(1, keepdims=True), value, np.nan)
    return value


def merged(values: Mapping[Key, np.ndarray], keys: Mapping[str, Sequence[Key]]) -> dict[str, Tensor]:
    """Each target that `values` has, in float64: from its first key, and from the next where that holds NaN."""
    out = {}
    for target, choices in keys.items():
        if found := [values[key] for key in choices if key in values]:
            value = functools.reduce(lambda first, second: np.where(np.isnan(first), second, first), found)
            out[target] = torch.from_numpy(value.astype(np.float64, order="C"))
    return out


def composition(numbers: np.ndarray, counts: Sequence[int]) -> dict[str, Tensor]:
    """The rest of a batch, in the default convention."""
    return {"atomic_numbers": torch.from_numpy(numbers.astype(np.int64)), "n_atoms": torch.tensor(counts)}
