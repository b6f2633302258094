"""Finds energies, forces and stress among the values that an ASE `Atoms` carries."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..atomistic.conventions import TARGETS

_WORDS = {"energy": "energy", "forces": "forces?", "stress": "stress|virials?"}
_REFERENCE_TAGS = {"ref", "reference", "dft", "vasp", "true", "target"}
# With one of these in its name, a value is some other quantity.
_OTHER_WORDS = re.compile(
    "weight|tol|cut|free|kin|fermi|cohesive|formation|binding|atom|interaction|node|local|gap|zero|max|norm|std|var|err|unit"
)
_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]

Names = dict[str, str]  # by target


def values_of(atoms: Any) -> dict[str, Any]:
    """As they are stored: asking the calculator would zero the forces on fixed atoms."""
    return {**atoms.info, **atoms.arrays, **getattr(atoms.calc, "results", {})}


def _could_be(target: str, value: Any) -> bool:
    value = np.asarray(value)
    fits = {"energy": value.size == 1, "forces": value.shape[1:] == (3,), "stress": value.size in (6, 9)}
    return value.dtype.kind in "fiu" and fits[target]


def _candidates(target: str, values: Mapping[str, Any]) -> dict[str, list[str]]:
    """The keys that may hold `target`: "plain" (`energy`), "reference" (`REF_energy`) or "other" (`MACE_energy`)."""
    by_tag: dict[str, list[str]] = {}
    for key, value in values.items():
        match = re.fullmatch(rf"(?:(.+)_)?(?:{_WORDS[target]})(?:_(.+))?", key.lower())
        if match and not _OTHER_WORDS.search(tag := "_".join(filter(None, match.groups()))):
            tag = re.sub("_?total", "", tag)
            # A setting such as calculate_stress=T is passed over; a broken label is not.
            if not tag or tag in _REFERENCE_TAGS or _could_be(target, value):
                by_tag.setdefault(tag, []).append(key)
    kinds: dict[str, list[str]] = {"plain": [], "reference": [], "other": []}
    for tag, found in by_tag.items():
        stresses = [key for key in found if "virial" not in key.lower()]  # a virial beside a stress says the same
        kinds["reference" if tag in _REFERENCE_TAGS else "other" if tag else "plain"] += stresses or found
    return kinds


def choose_names(values: Mapping[str, Any], side: str, named: Mapping[str, str], taken: Collection[str] = ()) -> Names:
    """Where each target is among `values`. `side` is "reference" or "prediction"; `taken` keys serve the other."""
    names = {}
    free = {key: value for key, value in values.items() if key not in taken}
    candidates = {target: _candidates(target, free) for target in _WORDS}
    # Beside real predictions, a reference name is a copy of the label.
    only_references = not taken and not any(kinds["plain"] or kinds["other"] for kinds in candidates.values())
    for target, kinds in candidates.items():
        if target in named:
            found = [key for key in values if key == named[target]]
        elif side == "reference":
            found = kinds["plain"] + kinds["reference"] or kinds["other"]
        else:
            found = kinds["plain"] + kinds["other"] or kinds["reference"] * only_references
        if len(found) > 1:
            raise Ambiguous(side, target, found)
        if found:
            names[target] = found[0]
    return names


class Ambiguous(ValueError):
    def __init__(self, side: str, target: str, found: Sequence[str]) -> None:
        super().__init__(f"the {side} {target} could be {' or '.join(found)}")
        self.side, self.target = side, target


def read(atoms: Any, values: Mapping[str, Any], names: Names) -> dict[str, np.ndarray]:
    """The named values as `(rows, width)` arrays; a stress in nine components, from a virial if need be."""
    out = {}
    for target, key in names.items():
        value, (per_atom, width, _) = np.asarray(values[key]), TARGETS[target]
        rows = len(atoms) if per_atom else 1
        if target == "stress" and value.size == 6:
            value = value.ravel()[_VOIGT]
        if value.dtype.kind not in "fiu" or value.size != rows * width:
            raise ValueError(f"{key} is {values[key]!r:.40}; expected {rows * width} number(s)")
        out[target] = value.reshape(rows, width)
        if target == "stress" and "virial" in key.lower():
            volume = abs(np.linalg.det(atoms.cell.array))
            out[target] = out[target] / -volume if volume else np.full((1, 9), np.nan)
    return out


def stacked(images: Sequence[Any], values: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Tensor]:
    """Each target that any structure has, in float64 and with NaN for the structures that lack it."""

    def column(target: str) -> Tensor:
        per_atom, width, _ = TARGETS[target]
        parts = [
            own[target] if target in own else np.full((len(atoms) if per_atom else 1, width), np.nan)
            for atoms, own in zip(images, values, strict=True)
        ]
        return torch.from_numpy(np.concatenate(parts, dtype=np.float64))

    return {target: column(target) for target in _WORDS if any(target in own for own in values)}


def composition(images: Sequence[Any]) -> dict[str, Tensor]:
    """The rest of a batch, in the default convention."""
    numbers = [atoms.arrays["numbers"] for atoms in images]
    return {
        "atomic_numbers": torch.from_numpy(np.concatenate(numbers, dtype=np.int64)),
        "n_atoms": torch.tensor(list(map(len, numbers))),
    }
