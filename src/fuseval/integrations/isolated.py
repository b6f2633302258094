"""Reference energies from the isolated atoms of a file."""

import math

import numpy as np
from ase.data import chemical_symbols
from ase.geometry import minkowski_reduce

from .files import frames
from .labels import Frame, group_of, merged
from .sides import Sides
from .survey import Survey

_FAR = 6.0  # Å to the nearest periodic image. No element's crystal is this open; caesium's has 5.3
_SAME_ENERGY = 1e-3


def isolated_energies(path: str, names: list[str]) -> dict[int, float]:
    """The energy of each element's isolated atom. `names` are preferred as keys, if the atoms have them."""
    single = [frame for frame in frames(path) if len(frame.numbers) == 1]
    stated = [frame for frame in single if _stated(frame)]
    elements = {frame.numbers[0] for frame in stated}
    atoms = stated + [frame for frame in single if frame.numbers[0] not in elements and _in_a_large_cell(frame)]
    names = [name for name in names if any(group_of(frame.values, name) is not None for frame in atoms)]
    survey = Survey([{"energy": names} if names else {}], "isolated atom")
    records = [survey.add([frame]) for frame in atoms]
    try:
        keys = {"energy": Sides(survey).settled(0, "energy", "--ref-energy")}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

    energies: dict[int, list[float]] = {}
    for record in records:
        energy = merged(record.labels, keys).get("energy")
        if energy is not None and not math.isnan(energy.item()):
            energies.setdefault(record.numbers.item(), []).append(energy.item())
    if not energies:
        raise ValueError(
            f"{path} holds no isolated atoms with an energy: single atoms that are not periodic, "
            f"are {_FAR:g} Å from their images, or have config_type=IsolatedAtom"
        )
    for number, own in energies.items():
        if max(own) - min(own) > _SAME_ENERGY:
            raise ValueError(
                f"{path} has isolated {chemical_symbols[number]} atoms of energy {min(own)} and {max(own)}; "
                "keep one, or give --e0 a dict"
            )
    return {number: sum(own) / len(own) for number, own in energies.items()}


def _stated(frame: Frame) -> bool:
    return not frame.pbc.any() or "isolated" in str(group_of(frame.values, "config_type")).lower()


def _in_a_large_cell(frame: Frame) -> bool:
    if not frame.cell.any():
        return True
    cell, _ = minkowski_reduce(frame.cell, frame.pbc)
    return bool(np.linalg.norm(cell[frame.pbc], axis=1).min() >= _FAR)
