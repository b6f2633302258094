"""Stress in other units or of the other sign: converts it, and notices where that is still to do."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..report.units import GPA

UNITS = {"eV/A3": 1.0, "GPa": GPA, "kbar": 10 * GPA, "bar": 1e4 * GPA}
_UNIT_PAIRS = [(unit, "eV/A3") for unit in UNITS] + [("kbar", "GPa")]  # of the larger and of the smaller numbers
# A model of any use is this well aligned with its labels, and this close to their size. A bad one is seldom both.
_ALIGNED = 0.8
_SPREAD = 2.0


def unit_name(text: str) -> str:
    """The spelling in `UNITS` of a unit in any letter case."""
    return next((unit for unit in UNITS if unit.lower() == text.lower()), text)


class StressFormat(NamedTuple):
    """What the user says of one side's stress; None where nothing is said."""

    unit: str | None = None
    sign: int | None = None

    def factor(self) -> float:
        """To eV/Å³, positive under tension."""
        unit = unit_name(self.unit or "eV/A3")
        if unit not in UNITS or self.sign not in (None, 1, -1):
            raise ValueError(
                f"the stress has unit {unit!r} and sign {self.sign}; expected one of {', '.join(UNITS)}, and 1 or -1"
            )
        return (self.sign or 1) / UNITS[unit]


class Mismatch(NamedTuple):
    """How the two sides seem to differ."""

    ratio: float  # of the predictions to the labels
    units: tuple[str, str]  # of the labels, and of the predictions
    other_sign: bool
    other_unit: bool

    def __str__(self) -> str:
        causes = " and ".join(["sign"] * self.other_sign + ["unit"] * self.other_unit)
        return f"the predicted stress is about {self.ratio:.3g} times the reference, so they differ in {causes}"


@dataclass
class StressSums:
    """Sums of products over the scored components."""

    labels: float = 0.0
    predictions: float = 0.0
    mixed: float = 0.0

    def add(self, label: np.ndarray, prediction: np.ndarray) -> None:
        known = np.isfinite(label) & np.isfinite(prediction)
        self.labels += np.square(label[known]).sum()
        self.predictions += np.square(prediction[known]).sum()
        self.mixed += (label[known] * prediction[known]).sum()

    def mismatch(self, *formats: StressFormat) -> Mismatch | None:
        """The sign is not questioned if the user has stated one, nor the unit if every side has one stated."""
        if abs(self.mixed) <= _ALIGNED * math.sqrt(self.labels * self.predictions):
            return None
        size = math.sqrt(self.predictions / self.labels)
        for larger, smaller in _UNIT_PAIRS:
            if 1 / _SPREAD <= max(size, 1 / size) * UNITS[smaller] / UNITS[larger] <= _SPREAD:
                other_sign = self.mixed < 0 and all(given.sign is None for given in formats)
                other_unit = larger != smaller and any(given.unit is None for given in formats)
                units = (smaller, larger) if size > 1 else (larger, smaller)
                mismatch = Mismatch(math.copysign(size, self.mixed), units, bool(other_sign), other_unit)
                return mismatch if other_sign or other_unit else None
        return None
