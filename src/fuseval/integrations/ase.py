"""Scores any ASE calculator."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..atomistic.conventions import MECHANICAL, Convention, target_list
from ..atomistic.evaluator import AtomisticEvaluator
from .keys import VOIGT, Key
from .labels import composition, frame_of, group_of, merged
from .sides import Sides
from .stress import StressFormat, StressSums
from .survey import Survey


class CalculatorEvaluator(AtomisticEvaluator):
    """An `AtomisticEvaluator` for an ASE calculator and a list of labelled `Atoms`, which stay as they are.

    Args:
        keys: where a target's label is, such as `{"energy": "pbe_energy"}`. The usual names are found by themselves.
        groups: a key of `Atoms.info`, such as "config_type", or a label for each structure.
        stress_unit: that of the labels: "eV/A3", "GPa", "kbar" or "bar".
        stress_sign: -1 if the labels are positive under compression, as VASP's are; 1 if they are as in ASE.
        options: those of `AtomisticEvaluator`, except `device`, `convention` and the levers.
    """

    def __init__(
        self,
        calculator: Any,
        images: Sequence[Any],
        targets: Sequence[str] = ("energy", "forces"),
        metrics: Sequence[str] | Mapping[str, Sequence[str]] = ("mae", "rmse"),
        *,
        keys: Mapping[str, str] | None = None,
        groups: str | Sequence[Any] | None = None,
        stress_unit: str | None = None,
        stress_sign: int | None = None,
        **options: Any,
    ) -> None:
        if any(atoms.calc is calculator for atoms in images):
            raise ValueError("the calculator is attached to the images, so its own results would be taken for labels.")
        if isinstance(groups, str):
            key = groups
            groups = [group_of(atoms.info, key) for atoms in images]
            if all(label is None for label in groups):
                raise KeyError(f"no structure has {key!r} in its info.")
        self._labelled = _Labelled(images, keys or {}, StressFormat(stress_unit, stress_sign))
        self._calculation = _Calculation()
        super().__init__(
            calculator,
            self._labelled,
            targets,
            metrics,
            device="cpu",
            convention=Convention(call=self._calculation),
            groups=groups,
            tune=False,
            **options,
        )

    def __call__(self) -> dict[str, float]:
        self._labelled.needed = _sources(target_list(self.targets))
        self._calculation.stress = StressSums()
        metrics = super().__call__()
        if mismatch := self._calculation.stress.mismatch(self._labelled.stress):
            options = [f"stress_unit={mismatch.units[0]!r}"] * mismatch.other_unit
            options += ["stress_sign=-1"] * mismatch.other_sign
            raise ValueError(
                f"{mismatch}. Convert the labels with {' and '.join(options)}, "
                "or score them as they are with stress_unit='eV/A3' and stress_sign=1."
            )
        return metrics


def _sources(targets: Sequence[str]) -> set[str]:
    """What to read and to calculate for these targets."""
    return {"stress" if target == "virials" else target for target in targets}


@dataclass
class _Labelled:
    """A batch for each structure. Labels that are unclear are an error only if they are `needed`."""

    images: Sequence[Any]
    keys: Mapping[str, str]
    stress: StressFormat
    needed: Collection[str] = MECHANICAL

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        factor = self.stress.factor()
        survey = Survey([{target: name.split(",") for target, name in self.keys.items()}], "structure")
        records = [survey.add([frame_of(atoms)]) for atoms in self.images]
        keys = self._keys(Sides(survey))
        for atoms, record in zip(self.images, records, strict=True):
            labels = merged(record.labels, keys)
            if "stress" in labels:
                labels["stress"] *= factor
            cell = torch.tensor(atoms.cell.array)[None]
            yield {"atoms": atoms, "cell": cell} | composition(record.numbers, [len(atoms)]) | labels

    def _keys(self, sides: Sides) -> dict[str, list[Key]]:
        keys = {}
        for target in MECHANICAL:
            try:
                keys[target] = sides.settled(0, target, "keys=")
            except ValueError as error:
                if target in self.needed:
                    raise ValueError(f"{error}.") from None
            if target in self.needed and target in self.keys and not keys[target]:
                found = ", ".join(str(name) for _, name in sides.survey.names) or "nothing but atoms"
                raise ValueError(f"no structure has the {target} {self.keys[target]!r}; they have {found}.")
        return keys

    @property
    def dataset(self) -> list[dict[str, Any]]:
        """For `atomic_energies="average"`."""
        return list(self)


@dataclass
class _Calculation:
    """Runs a calculator on a batch, and compares its stress with the label's on the way."""

    stress: StressSums = field(default_factory=StressSums)

    def __call__(self, calculator: Any, batch: Mapping[str, Any], targets: Sequence[str]) -> dict[str, Any]:
        atoms = batch["atoms"].copy()
        atoms.constraints = []
        atoms.calc = calculator
        wanted = {target for target in _sources(targets) & batch.keys() if not batch[target].isnan().all()}
        # A calculator that is asked for the derivatives first usually has the energy already.
        getters = {"stress": atoms.get_stress, "forces": atoms.get_forces, "energy": atoms.get_potential_energy}
        results = {target: get() for target, get in getters.items() if target in wanted}
        if "stress" in results:
            self.stress.add(batch["stress"].numpy().ravel(), results["stress"].take(VOIGT))
        return results
