"""Scores any ASE calculator."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..atomistic.accumulator import Accumulator
from ..atomistic.batches import rebuilt
from ..atomistic.conventions import TARGETS, Convention, target_list
from ..atomistic.e0 import asks_for_a_fit, build_e0_lookup
from ..atomistic.evaluator import AtomisticEvaluator
from ..atomistic.metrics import NamedMetric
from ..atomistic.model_energies import energies_of
from ..atomistic.pairs import Pair
from .batching import Batching, batching_of, in_batches
from .calculation import calculated, default_dtype, has_stress, model_input
from .keys import Key
from .labels import composition, frame_of, group_of, merged
from .sides import sides_by_target
from .stress import StressFormat, StressSums
from .survey import Survey

_LABEL = "reference_"  # in front of a label's name in a package's batch, where no model looks for it


class CalculatorEvaluator(AtomisticEvaluator):
    """An `AtomisticEvaluator` for an ASE calculator and a list of labelled `Atoms`, which stay as they are.

    The network inside a calculator of MACE, SevenNet, NequIP, xnn, CHGNet or MatGL gets batches, and is compiled.

    Args:
        keys: where a target's label is, such as `{"energy": "pbe_energy"}`. The usual names are found by themselves.
        groups: a key of `Atoms.info`, such as "config_type", or a label for each structure.
        stress_unit: that of the labels: "eV/A3", "GPa", "kbar" or "bar".
        stress_sign: -1 if the labels are positive under compression, as VASP's are; 1 if they are as in ASE.
        options: those of `AtomisticEvaluator`, except `device` and `convention`. `units` is "eV", as in ASE.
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
        self._stress = StressSums()
        options.setdefault("units", "eV")
        options.setdefault("tune", batching_of(calculator) is not None)
        super().__init__(
            calculator, self._labelled, targets, metrics, device=None, convention=None, groups=groups, **options
        )

    def __call__(self) -> dict[str, float]:
        self._stress = StressSums()
        with default_dtype(self._prepare(scoring=True)):
            metrics = super().__call__()
        if mismatch := self._stress.mismatch(self._labelled.stress):
            options = [f"stress_unit={mismatch.units[0]!r}"] * mismatch.other_unit
            options += ["stress_sign=-1"] * mismatch.other_sign
            raise ValueError(
                f"{mismatch}. Convert the labels with {' and '.join(options)}, "
                "or score them as they are with stress_unit='eV/A3' and stress_sign=1."
            )
        return metrics

    def _prepare(self, scoring: bool) -> torch.dtype:
        """Look at the calculator anew, and return the default type that it runs under."""
        batching = batching_of(self.model)
        self.device = None if batching else "cpu"
        self._labelled.batching = batching
        self._labelled.needed = _sources(target_list(self.targets)) if scoring else None
        return batching.dtype if batching else torch.get_default_dtype()

    def _predicted(self) -> Iterator[list[tuple[int, dict[str, Tensor]]]]:
        dtype = self._prepare(scoring=False)
        groups = super()._predicted()
        while True:
            with default_dtype(dtype):
                some = next(groups, None)
            if some is None:
                return
            for index, values in some:
                if not has_stress(self._labelled.images[index]):
                    values.pop("stress", None)
            yield some

    def _model(self) -> torch.nn.Module:
        batching = batching_of(self.model)
        return batching.model if batching else super()._model()

    def _network(self) -> tuple[Any, Convention]:
        batching = self._labelled.batching
        if batching is None:
            return self.model, _ONE_BY_ONE
        return batching.model, _with_labels(batching.convention, tuple(TARGETS))

    def _accumulator(self, metrics: Mapping[str, Sequence[NamedMetric]]) -> Accumulator:
        accumulator = super()._accumulator(metrics)
        compared = "stress" if "stress" in metrics else "virials"

        def compare(pair: Pair) -> None:
            if pair.target == compared:
                self._stress.add(pair.label.cpu().numpy(), pair.prediction.cpu().double().numpy())

        accumulator.watch = compare
        return accumulator

    def _reference_energies(self) -> Tensor | None:
        if asks_for_a_fit(self.atomic_energies):
            pairs = zip(self._labelled.images, self._labelled.labels(), strict=True)
            structures = [{"atomic_numbers": atoms.numbers} | labels for atoms, labels in pairs]
            return build_e0_lookup(self.atomic_energies, dataset=structures)
        if isinstance(self.atomic_energies, str) and self.atomic_energies == "model":
            return energies_of(self.model)
        return super()._reference_energies()


def _sources(targets: Sequence[str]) -> list[str]:
    """What to read and to calculate for these targets."""
    return list(dict.fromkeys("stress" if target == "virials" else TARGETS[target].label for target in targets))


def _calculate(calculator: Any, batch: Mapping[str, Any], targets: Sequence[str]) -> Mapping[str, Any]:
    return calculated(calculator, model_input(batch["atoms"]), [t for t in _sources(targets) if t not in batch["skip"]])


_ONE_BY_ONE = Convention(call=_calculate)


@functools.cache  # plans are kept by convention
def _with_labels(convention: Convention, targets: tuple[str, ...]) -> Convention:
    """The package's convention, with the labels that `_Labelled` adds to its batches."""
    labels = {target: _LABEL + target for target in targets}
    return dataclasses.replace(
        convention,
        labels=labels,
        weights=dict.fromkeys(targets, ()),
        atom_weights={},
        cell=_LABEL + "cell",
        per_atom=[*convention.per_atom, *(key for target, key in labels.items() if TARGETS[target].per_atom)],
        per_structure=[
            *convention.per_structure,
            *(key for target, key in labels.items() if not TARGETS[target].per_atom),
            _LABEL + "cell",
        ],
    )


@dataclass
class _Labelled:
    """The images as batches, with the labels that are `needed`. Without a `batching`, each is a batch of its own."""

    images: Sequence[Any]
    keys: Mapping[str, str]
    stress: StressFormat
    needed: Collection[str] | None = None  # None if nothing is scored
    batching: Batching | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"batching": None}

    def __len__(self) -> int:
        return sum(1 for _ in in_batches(self.images, len)) if self.batching else len(self.images)

    def __iter__(self) -> Iterator[Any]:
        rows = [(*item, labels) for item, labels in zip(enumerate(self.images), self.labels(), strict=True)]
        if self.batching:
            for some in in_batches(rows, lambda row: len(row[1])):
                yield self._batch(self.batching, some)
            return
        for _, atoms, labels in rows:
            skip = [target for target, label in labels.items() if label.isnan().all()]
            skip += ["stress"] * (self.needed is None and not has_stress(atoms))
            fields = {"atoms": atoms, "skip": skip, "cell": torch.tensor(atoms.cell.array)[None]}
            yield fields | composition(atoms.numbers, [len(atoms)]) | labels

    def labels(self) -> Iterator[dict[str, Tensor]]:
        """Each image's, with NaN for those that it lacks."""
        factor = self.stress.factor()
        survey = Survey([{target: name.split(",") for target, name in self.keys.items()}], "structure")
        records = [survey.add([frame_of(atoms)]) for atoms in self.images]
        keys = self._keys(survey)
        for record in records:
            labels = {target: _unlabelled(target, len(record.numbers)) for target in keys} | merged(record.labels, keys)
            if "stress" in labels:
                labels["stress"] *= factor
            yield labels

    def _batch(self, batching: Batching, rows: Sequence[tuple[int, Any, dict[str, Tensor]]]) -> Any:
        graphs = []
        for index, atoms, labels in rows:
            try:
                graphs.append(batching.graph(model_input(atoms)))
            except ValueError as error:
                raise ValueError(f"structure {index}: {error}") from error
            if "stress" in labels:
                labels["stress"] *= batching.convention.stress_sign if has_stress(atoms) else torch.nan
            labels["cell"] = torch.tensor(atoms.cell.array)[None]
        columns = {_LABEL + name: torch.cat([labels[name] for _, _, labels in rows]) for name in rows[0][2]}
        return rebuilt(batching.collate(graphs), columns)

    def _keys(self, survey: Survey) -> dict[str, list[Key]]:
        sides = sides_by_target(survey)
        keys = {}
        for target in self.needed or ():
            try:
                keys[target] = sides[target].settled(0, target, "keys=")
            except ValueError as error:
                raise ValueError(f"{error}.") from None
            if target in self.keys and not keys[target]:
                raise ValueError(f"no structure has the {target} {self.keys[target]!r}; they have {survey.found()}.")
        return keys


def _unlabelled(target: str, atoms: int) -> Tensor:
    per_atom, width, _ = TARGETS[target]
    return torch.full((atoms if per_atom else 1, width), torch.nan, dtype=torch.float64)
