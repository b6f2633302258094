"""Validation of an interatomic potential from running sums."""

from collections.abc import Iterable, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..runtime.evaluator import Evaluator
from ..runtime.runtime import Runtime
from .accumulator import Accumulator
from .conventions import Convention, convention_of, target_list
from .e0 import e0_table
from .metrics import NamedMetric, is_by_target, metrics_by_target
from .prediction import Prediction
from .structures import Structures
from .summary import summarise
from .traversal import traverse


class AtomisticEvaluator(Evaluator):
    """Scores a potential; a call returns `{"<target>_<metric>": value}`, pooled over the whole loader.

    All arguments are attributes, read anew on each call.

    Args:
        model: returns a dict of predictions for a batch.
        loader: gives batches of xnn, MACE, NequIP or SevenNet, or dicts of tensors.
        metrics: names and functions `(prediction, label)` for all targets, or a dict of them by target.
        atomic_energies: a table from `build_e0_lookup`, a dict, or "average"; subtracted from both energies.
        energy_per_atom: divide energies by the number of atoms.
        device: where the batches go; by default where the model is.
        convention: "xnn", "mace", "nequip", "sevennet" or a `Convention`; by default told from the batch.
        groups: a batch key, or a label for each structure of the data set. Adds `"<group>/<target>_<metric>"`.
        cache: read the loader once, and keep its batches on the device.
        fit_residual: first take out the per-element energies that best explain the energy errors.
        keep_pairs: keep all predictions and labels in the report, for its parity plots.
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
        tune: bool = True,
        compile: bool = False,
        precision: str = "full",
        graphs: bool | None = None,
        process_group: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.model, self.loader, self.device, self.convention = model, loader, device, convention
        self.targets, self.metrics, self.groups = targets, metrics, groups
        self.atomic_energies, self.energy_per_atom, self.fit_residual = atomic_energies, energy_per_atom, fit_residual
        self.cache, self.keep_pairs = cache, keep_pairs
        self.runtime = Runtime(tune, compile, precision, graphs, process_group, progress)
        self._cached: tuple[Any, Any, list[Structures]] | None = None
        self._metrics()

    def __call__(self) -> dict[str, float]:
        self._report = None
        metrics = self._metrics()
        table = e0_table(self.atomic_energies, self.loader)
        accumulator = Accumulator.for_metrics(metrics, table, self.energy_per_atom, self.fit_residual, self.keep_pairs)
        prediction = Prediction(self.model, self.device, list(metrics), recurring=True)
        group_key = self.groups if isinstance(self.groups, str) else None
        cache = self._cache((prediction.device, self.convention, group_key, self.runtime.process_group))
        totals = traverse(self.runtime, prediction, self.loader, self.convention, accumulator, group_key, cache)
        self._report = summarise(totals, metrics, self.groups, self.energy_per_atom, self.fit_residual, self.keep_pairs)
        return dict(self._report.metrics)

    def release(self) -> None:
        super().release()
        self._cached = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached": None}

    def __repr__(self) -> str:
        return f"AtomisticEvaluator(targets={target_list(self.targets)}, metrics={self.metrics})"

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
