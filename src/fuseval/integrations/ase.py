"""Scores any ASE calculator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..atomistic.conventions import Convention
from ..atomistic.evaluator import AtomisticEvaluator
from .labels import Ambiguous, choose_names, composition, read, stacked, values_of


class CalculatorEvaluator(AtomisticEvaluator):
    """An `AtomisticEvaluator` for an ASE calculator and a list of labelled `Atoms`, which stay as they are.

    Args:
        keys: where a target's label is, such as `{"energy": "pbe_energy"}`. The usual names are found by themselves.
        groups: a key of `Atoms.info`, such as "config_type", or a label for each structure.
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
        **options: Any,
    ) -> None:
        if any(atoms.calc is calculator for atoms in images):
            raise ValueError("the calculator is attached to the images, so its own results would be taken for labels.")
        if isinstance(groups, str):
            key, groups = groups, [atoms.info.get(groups) for atoms in images]
            if all(label is None for label in groups):
                raise KeyError(f"no structure has {key!r} in its info.")
        loader = _Labelled(images, keys or {})
        super().__init__(
            calculator,
            loader,
            targets,
            metrics,
            device="cpu",
            convention=_CALCULATOR,
            groups=groups,
            tune=False,
            **options,
        )


@dataclass
class _Labelled:
    """A batch for each structure."""

    images: Sequence[Any]
    keys: Mapping[str, str]

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for number, atoms in enumerate(self.images):
            values = values_of(atoms)
            try:
                labels = read(atoms, values, choose_names(values, "reference", self.keys))
            except ValueError as error:
                raise ValueError(
                    f"structure {number}: {error}{'; choose with keys=' * isinstance(error, Ambiguous)}."
                ) from None
            yield (
                {"atoms": atoms, "cell": torch.tensor(atoms.cell.array)[None]}
                | composition([atoms])
                | stacked([atoms], [labels])
            )

    @property
    def dataset(self) -> list[dict[str, Any]]:
        """For `atomic_energies="average"`."""
        return list(self)


def _calculate(calculator: Any, batch: Mapping[str, Any], targets: Sequence[str]) -> dict[str, Any]:
    atoms = batch["atoms"].copy()
    atoms.constraints, atoms.calc = [], calculator
    wanted = {"stress" if target == "virials" else target for target in targets} & batch.keys()
    # A calculator that is asked for the derivatives first usually has the energy already.
    getters = {"stress": atoms.get_stress, "forces": atoms.get_forces, "energy": atoms.get_potential_energy}
    return {target: get() for target, get in getters.items() if target in wanted}


_CALCULATOR = Convention(call=_calculate)
