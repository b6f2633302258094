"""Validation of an interatomic potential from running sums."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..runtime.evaluator import Evaluator
from ..runtime.runtime import Runtime
from .accumulator import Accumulator
from .conventions import TARGETS, Convention, convention_of, register_target, target_list
from .fitting import reference_energies
from .losses import Loss
from .metrics import NamedMetric, is_by_target, metrics_by_target
from .prediction import Prediction
from .structures import Structures
from .summary import summarise
from .traversal import predicted, traverse
from .units import Units


class AtomisticEvaluator(Evaluator):
    """Scores a potential; a call returns `{"<target>_<metric>": value}`, pooled over the whole loader.

    All arguments are attributes, read anew on each call.

    Args:
        model: returns a dict of predictions for a batch.
        loader: gives dicts of tensors, or the batches of a package that has a convention.
        metrics: names and functions `(prediction, label)` for all targets, or a dict of them by target.
        atomic_energies: a table from `build_e0_lookup`, a dict, a dict of dicts by head, "average" or "model";
            subtracted from both energies.
        energy_per_atom: divide energies by the number of atoms.
        device: where the batches go; by default where the model is.
        convention: a package's name, such as "mace", or a `Convention`; by default told from the batch.
        groups: a batch key, or a label for each structure of the data set. Adds `"<group>/<target>_<metric>"`.
        cache: read the loader once, and keep its batches on the device.
        fit_residual: first take out the per-element energies that best explain the energy errors.
        keep_pairs: keep all predictions and labels in the report, for its parity plots.
        loss: `loss(outputs, batch)`, the trainer's own, for each of the loader's batches. `outputs` holds the targets
            as the model gives them. Adds "loss", the mean over batches weighted by their numbers of structures.
        units: the data's unit of energy, such as "eV", with lengths in Å; or a unit by target. For tables and plots.
        tune, compile, precision, graphs, process_group, progress: see `Options`.
    """

    def __init__(
        self,
        model: Any,
        loader: Iterable[Any],
        targets: Sequence[str] = ("energy", "forces"),
        metrics: Any = ("mae", "rmse"),
        atomic_energies: Any = None,
        energy_per_atom: bool = True,
        *,
        device: torch.device | str | None = None,
        convention: Convention | str | None = None,
        groups: str | Sequence[Any] | None = None,
        cache: bool = False,
        fit_residual: bool = False,
        keep_pairs: bool = False,
        loss: Loss | None = None,
        units: Units = None,
        tune: bool = True,
        compile: bool = False,
        precision: str = "full",
        graphs: bool | None = None,
        process_group: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.model = model
        self.loader = loader
        self.targets = targets
        self.metrics = metrics
        self.atomic_energies = atomic_energies
        self.energy_per_atom = energy_per_atom
        self.device = device
        self.convention = convention
        self.groups = groups
        self.cache = cache
        self.fit_residual = fit_residual
        self.keep_pairs = keep_pairs
        self.loss = loss
        self.units = units
        self.runtime = Runtime(tune, compile, precision, graphs, process_group, progress)
        self._cached: tuple[Any, Any, list[Structures]] | None = None
        self._metrics()

    def __call__(self) -> dict[str, float]:
        self._report = None
        metrics = self._metrics()
        model, convention = self._network()
        accumulator = self._accumulator(metrics)
        raw = self.loss is not None
        targets = target_list(self.targets) if raw else list(metrics)
        prediction = Prediction(model, self.device, targets, recurring=True, raw=raw)
        group_key = self.groups if isinstance(self.groups, str) else None
        cache = self._cache((prediction.device, convention, group_key, self.runtime.process_group, raw, *metrics))
        totals = traverse(self.runtime, prediction, self.loader, convention, accumulator, group_key, cache)
        self._report = summarise(
            totals, metrics, self.groups, self.energy_per_atom, self.fit_residual, self.keep_pairs, self.units
        )
        return dict(self._report.metrics)

    def predictions(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yield each structure's index and its predicted targets, on the CPU. Labels are not needed.

        Energies are totals, as the model gives them; a stress is `(3, 3)`, with ASE's sign.
        """
        for some in self._predicted():
            yield from some

    def _predicted(self) -> Iterator[list[tuple[int, dict[str, Tensor]]]]:
        model, convention = self._network()
        prediction = Prediction(model, self.device, target_list(self.targets), recurring=False)
        return predicted(self.runtime, prediction, self.loader, convention)

    def _accumulator(self, metrics: Mapping[str, Sequence[NamedMetric]]) -> Accumulator:
        table = self._reference_energies()
        accumulator = Accumulator.for_metrics(metrics, table, self.energy_per_atom, self.fit_residual, self.keep_pairs)
        accumulator.loss = self.loss
        return accumulator

    def _reference_energies(self) -> Tensor | None:
        return reference_energies(self.atomic_energies, self.model, self.loader, self.convention)

    def release(self) -> None:
        super().release()
        self._cached = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached": None, "_targets": {name: TARGETS[name] for name in target_list(self.targets)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another process does not know the targets that were registered in this one."""
        vars(self).update(state)
        for name, row in vars(self).pop("_targets", {}).items():
            register_target(name, row.per_atom, row.width)

    def __repr__(self) -> str:
        return f"AtomisticEvaluator(targets={target_list(self.targets)}, metrics={self.metrics})"

    def _network(self) -> tuple[Any, Convention | str | None]:
        """What is called on the loader's batches, and how they are read."""
        return self.model, self.convention

    def _metrics(self) -> dict[str, list[NamedMetric]]:
        """Check the attributes, and return each target's metrics."""
        convention_of(self.convention, {})
        if is_by_target(self.metrics):
            target_list(list(self.metrics))
        metrics = {t: names for t, names in metrics_by_target(self.metrics, target_list(self.targets)).items() if names}
        if not metrics:
            raise ValueError(f"none of the metrics {self.metrics} applies to the targets {self.targets}.")
        loader, groups = self.loader, self.groups
        by_index = isinstance(loader, DataLoader) and loader.batch_sampler is not None
        if (
            by_index
            and not (groups is None or isinstance(groups, str))
            and isinstance(dataset := getattr(loader, "dataset", None), Sized)
        ):
            labels, structures = len(groups), len(dataset)
            if labels != structures:
                raise ValueError(f"groups has {labels} labels for a data set of {structures} structures.")
        return metrics

    def _cache(self, settings: Any) -> list[Structures] | None:
        if not self.cache:
            self._cached = None
            return None
        if self._cached is None or self._cached[0] is not self.loader or self._cached[1] != settings:
            self._cached = self.loader, settings, []
        return self._cached[2]
