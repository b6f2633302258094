"""The report of a pass, a comparison of two, and a sweep over solvers."""

import itertools
import math
import os
from collections.abc import Mapping
from dataclasses import fields as dataclass_fields
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import storing
from .findings import Findings
from .measure import jackknife
from .tables import Destination, Table, Tabular, as_csv, as_json, saved
from .units import heading, shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report(Findings, Tabular):
    """The details of one pass. `Findings` lists its attributes."""

    def worst(self, count: int = 5, metric: str | None = None) -> list[tuple[int, float]]:
        """The data set indices and values of the samples that are furthest from the ideal; NaN predictions first."""
        metric = metric or next(iter(self.per_sample), "")
        if metric not in self.per_sample:
            raise ValueError(f"{metric!r} has no value per sample; these have: {', '.join(self.per_sample)}.")
        order = self.measures[metric].ranking()[:count]
        return list(zip(self.indices[order].tolist(), self.per_sample[metric][order].tolist(), strict=True))

    @np.errstate(all="ignore")
    def compare(self, other: "Report", confidence: float = 0.95) -> "Comparison":
        """This report minus `other`, paired by sample, with normal confidence intervals."""
        if not isinstance(other, Report):
            raise TypeError(f"compare() got a {type(other).__name__}; expected a Report, as from Report.from_json.")
        if not 0 < confidence < 1:
            raise ValueError(f"confidence is {confidence}; expected a fraction, such as 0.95.")
        mine, theirs = np.argsort(self.indices, kind="stable"), np.argsort(other.indices, kind="stable")
        if not np.array_equal(self.indices[mine], other.indices[theirs]):
            raise ValueError(
                f"the reports cover different samples ({len(mine)} and {len(theirs)}), so they can't be paired."
            )
        width, rows = NormalDist().inv_cdf(0.5 + confidence / 2), Comparison()
        for name in (name for name in self.measures if name in other.measures):
            a, b = self.measures[name], other.measures[name]
            error = math.nan
            if a.additive and b.additive:
                either = a.scored[mine] | b.scored[theirs]
                error = jackknife(a.leave_one_out(mine[either]) - b.leave_one_out(theirs[either]))
            gap = self.metrics[name] - other.metrics[name]
            rows[name] = Difference(gap, gap - width * error, gap + width * error)
        if not rows:
            raise ValueError("the reports have no metric in common.")
        return rows

    def tables(self) -> list[Table]:
        units = self.units
        rows = [
            (
                heading(n, units),
                shown(self.metrics[n], n, units),
                None if math.isnan(e) else float(f"{shown(e, n, units):.2g}"),
            )
            for n, e in self.standard_errors.items()
        ]
        tables: list[Table] = [[("metric", "value", "std. error"), *rows]]
        for kind, parts in self.breakdowns.items():
            names = [name for name in self.measures if any(name in part for part in parts.values())]
            values = [(label, *(shown(part.get(n), n, units) for n in names)) for label, part in parts.items()]
            tables.append([(kind, *(heading(n, units) for n in names)), *values])
        if self.counts:
            tables.append(
                [("labels", "scored", "skipped"), *((t, c["scored"], c["skipped"]) for t, c in self.counts.items())]
            )
        if self.residual_energies:
            tables.append([("element", "residual energy"), *self.residual_energies.items()])
        if self.per_sample:
            first = next(iter(self.per_sample))
            tables.append(
                [("worst index", heading(first, units)), *((i, shown(v, first, units)) for i, v in self.worst())]
            )
        return tables

    def to_dict(self) -> dict[str, Any]:
        """Everything but the kept pairs and fields, as plain Python values."""
        return {
            "metrics": dict(self.metrics),
            "standard_errors": dict(self.standard_errors),
            "breakdowns": self.breakdowns,
            "counts": self.counts,
            "calibration": self.calibration,
            "residual_energies": self.residual_energies,
            "units": self.units,
            "pair_groups": {target: list(map(list, runs)) for target, runs in self.pair_groups.items()},
            "worst": {name: [{"index": i, "value": v} for i, v in self.worst(metric=name)] for name in self.per_sample},
            "per_sample": {"index": self.indices.tolist()} | {n: v.tolist() for n, v in self.per_sample.items()},
        }

    def to_json(self, path: Destination = None) -> str:
        """`to_dict()` as JSON, with null for NaN and infinity, and all else that `from_json` needs.

        Also written to `path`, if given.
        """
        attributes = {entry.name: getattr(self, entry.name) for entry in dataclass_fields(self)}
        return saved(as_json(storing.document(self.to_dict(), attributes)), path)

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> "Report":
        """Open a file that `to_json` wrote, in this release or an earlier one."""
        with storing.reading(path) as attributes:
            known = {entry.name for entry in dataclass_fields(cls)}
            report = cls(**{name: value for name, value in attributes.items() if name in known})
            report.tables()  # fails here, and not later, if the parts don't fit together
        return report

    def to_csv(self, path: Destination = None, per_sample: bool = False) -> str:
        """A row per metric and breakdown, or a row per sample. Also written to `path`, if given."""
        rows: list[Any] = [("breakdown", "name", "metric", "value", "standard_error")]
        if per_sample:
            columns = {"index": self.indices} | self.per_sample
            rows = [tuple(columns), *zip(*(column.tolist() for column in columns.values()), strict=True)]
        else:
            rows += [("all", "", name, self.metrics[name], error) for name, error in self.standard_errors.items()]
            for kind, parts in self.breakdowns.items():
                rows += [(kind, label, *item, None) for label, part in parts.items() for item in part.items()]
        return saved(as_csv(rows), path)

    def plot(self, path: Destination = None, kind: str | None = None) -> "Figure":
        """Draw what the report holds, or one `kind`: "fields", "parity", "calibration", "errors", "leads", "strip" or
        "spectra".
        """
        from .plots import report_figure

        return report_figure(self, kind, path)


class Difference(NamedTuple):
    difference: float
    low: float
    high: float

    @property
    def significant(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low > 0 or self.high < 0

    @property
    def verdict(self) -> str:
        return ("lower" if self.high < 0 else "higher") if self.significant else "unclear"


class Comparison(Tabular, dict[str, Difference]):
    """The paired difference in each metric that two reports share."""

    def tables(self) -> list[Table]:
        return [[("metric", *Difference._fields, "this one is"), *((n, *row, row.verdict) for n, row in self.items())]]


class Sweep(Tabular, list[dict[str, Any]]):
    """A row per setting: `solver`, `n_steps`, `model_calls` per sample, and the metrics."""

    ideals: Mapping[str, float]  # each metric's value for a perfect model

    def tables(self) -> list[Table]:
        return [[tuple(self[0]), *(tuple(row.values()) for row in self)]]

    def cheapest(self, within: float = 0.05, metric: str | None = None) -> Mapping[str, Any]:
        """The row with the fewest model calls that is at most `1 + within` times as far from ideal as the best."""
        name = self._metric(metric)
        gaps = np.array([abs(row[name] - self.ideals.get(name, 0)) for row in self])
        good = itertools.compress(self, gaps <= (1 + within) * np.nanmin(gaps))
        return min(good, key=lambda row: row["model_calls"])

    def plot(self, path: Destination = None, metric: str | None = None) -> "Figure":
        """Draw the error against the model calls, a line per solver."""
        from .plots import sweep_figure

        return sweep_figure(self, self._metric(metric), path)

    def _metric(self, given: str | None) -> str:
        """By default the first."""
        names = list(self[0])[3:]
        if given is not None and given not in names:
            raise ValueError(f"the sweep has no metric {given!r}; it has {', '.join(names)}.")
        return given or names[0]
