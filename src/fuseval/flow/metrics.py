"""The field and ensemble metrics, as formulas over the kernels' statistics."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..ops.field_stats import FIXED_COLUMNS, FieldStats
from ..report.measure import Measure, ratio, root_ratio

EPSILON = 1e-8  # flowpde's floor under a denominator


def _named(stats: np.ndarray) -> FieldStats:
    columns = stats.T
    return FieldStats(*columns[:FIXED_COLUMNS], columns[FIXED_COLUMNS:])


class Sums:
    """A pass's statistics. `each` holds `(planes, N)` arrays, and `all` their sums over the planes."""

    def __init__(self, columns: Mapping[str, np.ndarray], planes: slice = slice(None)) -> None:
        self.columns, self.planes = columns, planes
        stats = columns["field"][:, planes]
        self.each, self.all = _named(stats), _named(stats[:, 0] if stats.shape[1] == 1 else np.add.reduce(stats, 1))

    @cached_property
    def each_target_squared(self) -> np.ndarray:
        return self.each.target_scatter + self.each.points * self.each.target_mean**2

    @cached_property
    def target_squared(self) -> np.ndarray:
        return np.add.reduce(self.each_target_squared)

    @cached_property
    def members(self) -> FieldStats:
        """Like `all`, but of the denormalized members; it differs only under a map that is not affine."""
        return _named(self.columns["members"].sum(1)) if "members" in self.columns else self.all

    def over_channels(self, values: np.ndarray) -> np.ndarray:
        scored = self.each.points > 0
        return np.where(scored, values, 0).sum(0) / scored.sum(0)


def _relative(squared: np.ndarray, target_squared: np.ndarray) -> np.ndarray:
    return np.sqrt(squared / np.maximum(target_squared, EPSILON**2))


def _sobolev(s: Sums, weights: np.ndarray) -> np.ndarray:
    """`weights` is `(N, axes)`: 1 / spacing² along each axis."""
    error, target = (np.add.reduce(s.all.differences[start::2] * weights.T) for start in (0, 1))
    return _relative(s.all.squared + error, s.target_squared + target)


def _h1(s: Sums) -> np.ndarray:
    # flowpde leaves the derivative out on a line.
    return _sobolev(s, np.float64(len(s.all.differences) > 2))  # type: ignore[arg-type]


def _rel_max(s: Sums) -> np.ndarray:
    each = s.each
    between = each.target_mean - np.add.reduce(each.points * each.target_mean) / s.all.points
    variance = (s.all.target_scatter + np.add.reduce(each.points * between**2)) / (s.all.points - 1)
    return np.maximum.reduce(each.maximum) / np.maximum(np.sqrt(variance), EPSILON)


def _vrmse(s: Sums) -> np.ndarray:
    variance = s.each.target_scatter / (s.each.points - 1)
    return s.over_channels(np.sqrt(s.each.squared / s.each.points / (variance + 1e-7)))


def _band(band: int) -> Callable[[Sums], np.ndarray]:
    return lambda s: np.sqrt(s.columns["spectrum"][:, s.planes, band].sum(1) / s.all.points)


class FieldMetric(NamedTuple):
    per_sample: Callable[[Sums], np.ndarray]
    needs: str = ""  # "channels", "differences", "spacing" or "spectrum"


FIELD_METRICS = {
    "rel_l2": FieldMetric(lambda s: _relative(s.all.squared, s.target_squared)),
    "h1": FieldMetric(_h1, "differences"),
    "mse": FieldMetric(lambda s: s.all.squared / s.all.points),
    "mae": FieldMetric(lambda s: s.all.absolute / s.all.points),
    "rel_max": FieldMetric(_rel_max),
    "rmse": FieldMetric(lambda s: s.over_channels(np.sqrt(s.each.squared / s.each.points)), "channels"),
    "nrmse": FieldMetric(lambda s: s.over_channels(_relative(s.each.squared, s.each_target_squared)), "channels"),
    "vrmse": FieldMetric(_vrmse, "channels"),
    "h1_physical": FieldMetric(lambda s: _sobolev(s, s.columns["spacing"] ** -2.0), "spacing"),
    "spectral_low": FieldMetric(_band(0), "spectrum"),
    "spectral_mid": FieldMetric(_band(1), "spectrum"),
    "spectral_high": FieldMetric(_band(2), "spectrum"),
}
DEFAULT_FIELD_METRICS = ("rel_l2", "h1", "mse", "mae", "rel_max")


def _spread_over_skill(factor: float, variance: Any, squared: Any, points: Any) -> Any:
    return factor * np.sqrt(variance / points) / np.maximum(np.sqrt(squared / points), EPSILON)


def _ratio(s: Sums, factor: float) -> Measure:
    return Measure(partial(_spread_over_skill, factor), (s.members.variance, s.members.squared, s.members.points))


def _where_scored(formula: Callable[..., float], spread: np.ndarray, error: np.ndarray, points: np.ndarray) -> float:
    spread, error = spread[points > 0], error[points > 0]
    return formula(spread, error) if len(error) and np.isfinite(spread + error).all() else np.nan


def _by_spread(s: Sums, formula: Callable[[np.ndarray, np.ndarray], float]) -> Measure:
    m = s.members
    if len(m.points) < 4:
        raise ValueError(f"the relation of error to spread needs at least 4 samples; got {len(m.points)}.")
    terms = m.spread / m.points, np.sqrt(m.squared / m.points), m.points
    return Measure(partial(_where_scored, formula), terms, additive=False)


def _spearman(spread: np.ndarray, error: np.ndarray) -> float:
    return np.corrcoef(*(values.argsort(kind="stable").argsort() for values in (spread, error)))[0, 1]


def _top_decile(spread: np.ndarray, error: np.ndarray) -> float:
    return error[np.argsort(-spread, kind="stable")[: max(1, len(error) // 10)]].mean() / max(error.mean(), EPSILON)


# Each takes the sums and the number of members. All are pooled over the data set.
ENSEMBLE_METRICS: dict[str, Callable[[Sums, int], Measure]] = {
    "crps": lambda s, _: Measure(ratio, (s.columns["l1_error"] - s.columns["l1_pairs"] / 2, s.all.points)),
    "energy_score": lambda s, _: Measure(ratio, (s.columns["l2_error"] - s.columns["l2_pairs"] / 2, np.sign(s.all.points))),
    "spread": lambda s, _: Measure(root_ratio, (s.members.variance, s.members.points)),
    "skill": lambda s, _: Measure(root_ratio, (s.members.squared, s.members.points)),
    "ratio": lambda s, _: _ratio(s, 1.0),
    "adjusted_ratio": lambda s, members: _ratio(s, (1 + 1 / members) ** 0.5),
    "spearman": lambda s, _: _by_spread(s, _spearman),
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
    return Measure(ratio, (s.columns[name] + 0 * s.columns["l1_error"], s.all.points))  # the zero carries a NaN over


def listed(metrics: Any) -> list[Any]:
    metrics = getattr(metrics, "metrics", metrics)  # flowpde's EvalMetrics
    return [metrics] if isinstance(metrics, str | Mapping) or callable(metrics) else list(metrics)


def resolve(metrics: Any) -> dict[str, Any]:
    """Map each name to None for a built-in metric, or to the user's function."""
    resolved: dict[str, Any] = {}
    for metric in listed(metrics):
        if isinstance(metric, str):
            if not (metric in FIELD_METRICS or metric in ENSEMBLE_METRICS or coverage_level(metric)):
                known = ", ".join([*FIELD_METRICS, *ENSEMBLE_METRICS, "coverage_1 to coverage_99"])
                raise ValueError(f"Unknown metric {metric!r}. Choose from {known}, or pass a function.")
            named = {metric: None}
        else:
            named = dict(metric) if isinstance(metric, Mapping) else {getattr(metric, "__name__", type(metric).__name__): metric}
            if not all(map(callable, named.values())):
                raise ValueError(f"Unknown metric {metric!r}: expected a name, a function, or a dict of functions.")
        for name, function in named.items():
            if resolved.setdefault(name, function) is not function:
                raise ValueError(f"two metrics are named {name!r}. Name them in a dict: {{'name': function}}.")
    return resolved
