"""What a pass found, as plain data."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(repr=False, eq=False)
class Findings:
    """The numbers of one pass, which a `Report` prints, stores and plots.

    Attributes:
        metrics: what the call returned.
        indices: each sample's or structure's index in the data set, in the order of the pass.
        breakdowns: `{"field" | "lead" | "group" | "element": {name: {metric: value}}}`.
        counts: per target, how many labels were `scored` and `skipped`.
        calibration: for an ensemble, `rank_histogram` and the reliability curve (`nominal`, `empirical`).
            Also the power spectra, if they were kept.
        residual_energies: the per-element energies fitted under `fit_residual=True`.
        pairs: per target, the predictions and labels, if they were kept.
        captions: what a target's pairs are, where its name does not say.
        units: the data's unit for each target and metric that has a known one. Tables show eV as meV or GPa.
        pair_groups: per target with kept pairs, each structure's group and its number of pairs.
        fields: the worst samples' `index`, `rel_l2`, `target`, `prediction` and `spread`, if they were kept.
            Where grids differ, they are padded with NaN; `shape` holds each sample's own.
    """

    metrics: dict[str, float]
    measures: dict[str, Any]  # each a `Measure`, or a `StoredMeasure` if the report was read from a file
    indices: np.ndarray
    breakdowns: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    calibration: dict[str, list[float]] = field(default_factory=dict)
    residual_energies: dict[str, float] = field(default_factory=dict)
    pairs: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    captions: dict[str, str] = field(default_factory=dict)
    fields: dict[str, np.ndarray] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    pair_groups: dict[str, list[tuple[str | None, int]]] = field(default_factory=dict)

    @cached_property
    def standard_errors(self) -> dict[str, float]:
        """Jackknife errors over samples or structures; NaN for a maximum, a percentile and the like."""
        return {name: measure.standard_error() for name, measure in self.measures.items()}

    @cached_property
    def per_sample(self) -> dict[str, np.ndarray]:
        """Each metric for each sample alone, aligned with `indices`; NaN where nothing was scored."""
        values = {name: measure.per_sample() for name, measure in self.measures.items()}
        return {name: value for name, value in values.items() if value is not None}
