"""The field and ensemble metrics, as formulas over the kernels' statistics."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..ops.scoring.field_stats import FIXED_COLUMNS, FieldStats
from ..report.measure import Measure, ratio, root_ratio
from ..report.naming import named

EPSILON = 1e-8  # flowpde's floor under a denominator
TIE = 1e-12  # relative; equal means differ by less than this when their sums were rounded in another order


def _named(columns: np.ndarray) -> FieldStats:
    """Of a complex field, only the target's mean stays complex."""
    real = columns.real
    stats = FieldStats._make((*real[:FIXED_COLUMNS], real[FIXED_COLUMNS:]))
    return stats if real is columns else stats._replace(target_mean=columns[FieldStats._fields.index("target_mean")])


class Sums:
    """A pass's statistics. `each` holds `(planes, N)` arrays, and `all` their sums over the planes.

    `members` is like `all`, but of the denormalized members; it differs only under a map that is not affine.
    With `planes`, they are those of one `field`.
    """

    def __init__(self, columns: Mapping[str, np.ndarray], planes: np.ndarray | None = None, field: str = "") -> None:
        self.planes = planes
        chosen = slice(None) if planes is None else planes
        own = {name: columns[key] for name in columns if (key := f"field/{field}/{name}") in columns}
        self.has_ensemble = planes is None or bool(own)
        self.columns = {**columns, **own}
        stats = np.ascontiguousarray(columns["field"][:, chosen].T)
        each = _named(stats)
        self.all = _named(np.add.reduce(stats, 1))
        self.members = _named(columns["members"][:, chosen].sum(1).T) if "members" in columns else self.all
        self.each = each
        self.each_target_sum = each.points * each.target_mean
        self.each_target_squared = each.target_scatter + (self.each_target_sum * each.target_mean.conj()).real
        self.target_squared = np.add.reduce(self.each_target_squared)

    def over_channels(self, values: np.ndarray) -> np.ndarray:
        scored = self.each.points > 0
        return np.where(scored, values, 0).sum(0) / scored.sum(0)


def _relative(squared: np.ndarray, target_squared: np.ndarray) -> np.ndarray:
    return np.sqrt(squared / np.maximum(target_squared, EPSILON**2))


def _sobolev(s: Sums, differences: np.ndarray) -> np.ndarray:
    """`differences` alternates between those of the error and of the target."""
    return _relative(sum(differences[::2], s.all.squared), sum(differences[1::2], s.target_squared))


def _h1(s: Sums) -> np.ndarray:
    differences = s.all.differences
    return _sobolev(s, differences if len(differences) > 2 else differences[:0])  # flowpde takes none on a line


def _h1_physical(s: Sums) -> np.ndarray:
    return _sobolev(s, s.all.differences / s.columns["spacing"].T.repeat(2, 0) ** 2)


def _rel_max(s: Sums) -> np.ndarray:
    each = s.each
    points = s.all.points
    between = abs(each.target_mean - np.add.reduce(s.each_target_sum) / points)
    variance = np.add.reduce(each.points * between * between + each.target_scatter) / (points - 1)
    return np.maximum.reduce(each.maximum) / np.maximum(np.sqrt(variance), EPSILON)


def _vrmse(s: Sums) -> np.ndarray:
    variance = s.each.target_scatter / (s.each.points - 1)
    return s.over_channels(np.sqrt(s.each.squared / s.each.points / (variance + 1e-7)))


def _band(band: int) -> Callable[[Sums], np.ndarray]:
    def per_sample(s: Sums) -> np.ndarray:
        planes = slice(None) if s.planes is None else s.planes
        return np.sqrt(s.columns["spectrum"][:, planes, band].sum(1) / s.all.points)

    return per_sample


def _drift(s: Sums) -> np.ndarray:
    return s.over_channels(abs(s.columns["error_sum"].T[slice(None) if s.planes is None else s.planes]) / s.each.points)


class FieldMetric(NamedTuple):
    per_sample: Callable[[Sums], np.ndarray]
    needs: str = ""  # "channels", "differences", "spacing", "spectrum" or "error_sum"


FIELD_METRICS = {
    "rel_l2": FieldMetric(lambda s: _relative(s.all.squared, s.target_squared)),
    "h1": FieldMetric(_h1, "differences"),
    "mse": FieldMetric(lambda s: s.all.squared / s.all.points),
    "mae": FieldMetric(lambda s: s.all.absolute / s.all.points),
    "rel_max": FieldMetric(_rel_max),
    "rmse": FieldMetric(lambda s: s.over_channels(np.sqrt(s.each.squared / s.each.points)), "channels"),
    "nrmse": FieldMetric(lambda s: s.over_channels(_relative(s.each.squared, s.each_target_squared)), "channels"),
    "vrmse": FieldMetric(_vrmse, "channels"),
    "h1_physical": FieldMetric(_h1_physical, "spacing"),
    "integral_drift": FieldMetric(_drift, "error_sum"),
    "spectral_low": FieldMetric(_band(0), "spectrum"),
    "spectral_mid": FieldMetric(_band(1), "spectrum"),
    "spectral_high": FieldMetric(_band(2), "spectrum"),
}
DEFAULT_FIELD_METRICS = ("rel_l2", "h1", "mse", "mae", "rel_max")


def _spread_over_skill(factor: float, variance: Any, squared: Any, points: Any) -> Any:
    return factor * np.sqrt(variance / points) / np.maximum(np.sqrt(squared / points), EPSILON)


def _ratio(s: Sums, factor: float) -> Measure:
    return Measure(
        partial(_spread_over_skill, factor), (s.members.variance, s.members.squared, s.members.points), ideal=1
    )


def _where_scored(formula: Callable[..., float], spread: np.ndarray, error: np.ndarray, points: np.ndarray) -> float:
    spread = spread[points > 0]
    error = error[points > 0]
    return formula(spread, error) if len(error) and np.isfinite(spread + error).all() else np.nan


def _by_spread(s: Sums, formula: Callable[[np.ndarray, np.ndarray], float]) -> Measure:
    m = s.members
    if len(m.points) < 4:
        raise ValueError(f"the relation of error to spread needs at least 4 samples; got {len(m.points)}.")
    terms = m.spread / m.points, np.sqrt(m.squared / m.points), m.points
    return Measure(partial(_where_scored, formula), terms, additive=False)


def _tied_ranks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value of at least 0, how many are lower, and how many are equal to it, itself included."""
    order = values.argsort()
    ascending = values[order]
    starts = np.append(True, np.diff(ascending) > TIE * ascending[1:])
    run = np.empty_like(order)
    run[order] = starts.cumsum() - 1
    return np.flatnonzero(starts)[run], np.bincount(run)[run]


def _spearman(spread: np.ndarray, error: np.ndarray) -> float:
    """The correlation of the ranks, where equal values share their mean rank. NaN if either side is constant."""
    a, b = (lower + (equal - len(error)) / 2 for lower, equal in map(_tied_ranks, (spread, error)))
    return (a * b).sum() / np.sqrt(np.square(a).sum() * np.square(b).sum())


def _top_decile(spread: np.ndarray, error: np.ndarray) -> float:
    """Samples that tie for the decile's last places share them evenly."""
    places = max(1, len(error) // 10)
    lower, equal = _tied_ranks(spread)
    higher = len(error) - lower - equal
    share = np.clip((places - higher) / equal, 0, 1)
    return (share * error).sum() / places / max(error.mean(), EPSILON)


# Each takes the sums and the number of members. All are pooled over the data set.
ENSEMBLE_METRICS: dict[str, Callable[[Sums, int], Measure]] = {
    "crps": lambda s, _: Measure(ratio, (s.columns["l1_error"] - s.columns["l1_pairs"] / 2, s.all.points)),
    "energy_score": lambda s, _: Measure(
        ratio, (s.columns["l2_error"] - s.columns["l2_pairs"] / 2, np.sign(s.all.points))
    ),
    "spread": lambda s, _: Measure(root_ratio, (s.members.variance, s.members.points)),
    "skill": lambda s, _: Measure(root_ratio, (s.members.squared, s.members.points)),
    "ratio": lambda s, _: _ratio(s, 1.0),
    "adjusted_ratio": lambda s, members: _ratio(s, (1 + 1 / members) ** 0.5),
    "spearman": lambda s, _: _by_spread(s, _spearman)._replace(ideal=1),
    "top_decile_error_ratio": lambda s, _: _by_spread(s, _top_decile),
}
DEFAULT_ENSEMBLE_METRICS = (
    *("crps", "energy_score", "coverage_50", "coverage_90", "coverage_95"),
    *("spread", "skill", "ratio", "adjusted_ratio", "spearman", "top_decile_error_ratio"),
)


def coverage_level(name: str) -> int | None:
    """The percentage in `coverage_1` to `coverage_99`."""
    match = re.fullmatch(r"coverage_([1-9]\d?)", name)
    return int(match[1]) if match else None


def coverage(s: Sums, name: str) -> Measure:
    covered = s.columns[name] + 0 * s.columns["l1_error"]  # the zero carries a NaN over
    return Measure(ratio, (covered, s.all.points), ideal=(coverage_level(name) or 0) / 100)


def resolve(metrics: Any) -> dict[str, Any]:
    """Map each name to None for a built-in metric, or to the user's function."""
    resolved = named(metrics)
    for name, function in resolved.items():
        if not (function is not None or name in FIELD_METRICS or name in ENSEMBLE_METRICS or coverage_level(name)):
            known = ", ".join([*FIELD_METRICS, *ENSEMBLE_METRICS, "coverage_1 to coverage_99"])
            raise ValueError(f"Unknown metric {name!r}. Choose from {known}, or pass a function.")
    return resolved
