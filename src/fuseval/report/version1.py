"""Reads files of version 1. They hold only the summary, from which the rest is recovered where that is certain."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .measure import Measure, StoredMeasure, ratio, root_ratio, worst_first

_AS_THEY_ARE = "metrics", "breakdowns", "counts", "calibration", "residual_energies"
_TOLERANCE = 1e-9  # relative; the same sums, taken in another order


def attributes(stored: dict[str, Any]) -> dict[str, Any]:
    stored = _with_nan(stored)
    columns = stored["per_sample"]
    indices = np.array(columns["index"], np.int64)
    measures = {}
    for name, error in stored["standard_errors"].items():
        if name in columns:
            values = np.array(columns[name], float).reshape(indices.shape)
            listed = _positions(stored["worst"][name], indices, values)
            measures[name] = _measure(name, stored["metrics"][name], error, values, listed)
        else:
            scored = np.ones(len(indices), bool)
            measures[name] = StoredMeasure(_ideal(name), scored, None, None, error, np.empty(0, np.int64))
    return {name: stored[name] for name in _AS_THEY_ARE} | {"measures": measures, "indices": indices}


def _with_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_nan, value))
    return math.nan if value is None else value


def _positions(worst: Sequence[Mapping[str, Any]], indices: np.ndarray, values: np.ndarray) -> list[int]:
    """Where the listed samples are in the pass. A sampler may have drawn an index more than once."""
    positions: list[int] = []
    for entry in worst:
        matches = (indices == entry["index"]) & np.isclose(values, entry["value"], 0, 0, equal_nan=True)
        matches[positions] = False
        positions.append(int(np.flatnonzero(matches)[0]))
    return positions


def _ideal(name: str) -> float:
    """That of the built-in metric of this name, in the release that wrote version 1."""
    if coverage := re.fullmatch(r"coverage_(\d\d?)", name):
        return int(coverage[1]) / 100
    return float(name in ("ratio", "adjusted_ratio", "spearman") or name.lower().endswith("_r2"))


def _measure(name: str, value: float, error: float, values: np.ndarray, listed: list[int]) -> StoredMeasure:
    """A null is a sample that was not scored, unless it is `listed` among the worst."""
    finite = np.isfinite(values)
    ideal = _ideal(name)
    expected = [position for position in listed if finite[position]]
    if worst_first(values, finite, ideal)[: len(expected)].tolist() != expected:
        ideal = 0.0  # a user's function under a built-in name
    scored = finite.copy()
    scored[listed] = True
    others = finite.copy()
    others[listed] = False
    order = np.concatenate([np.array(listed, np.int64), worst_first(values, others, ideal)])
    return StoredMeasure(ideal, scored, values, _left_out(value, error, values), error, order)


@np.errstate(all="ignore")
def _left_out(value: float, error: float, values: np.ndarray) -> np.ndarray | None:
    """The samples' weights were not stored. Equal ones are taken only if they give the stored value and error."""
    finite = np.isfinite(values)
    known = np.where(finite, values, 0)
    for formula, terms in ((ratio, known), (root_ratio, known**2)):
        measure = Measure(formula, (terms, finite.astype(float)))
        if np.allclose([measure.value(), measure.standard_error()], [value, error], _TOLERANCE, 0):
            return measure.leave_one_out(np.ones_like(finite))
    return None
