"""A metric as a formula over per-sample terms, from which its value, breakdowns and errors all follow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


def ratio(total: Any, count: Any) -> Any:
    return total / count


def root_ratio(total: Any, count: Any) -> Any:
    return np.sqrt(total / count)


class Measure(NamedTuple):
    """`formula(*totals)`, where each total is the sum of one of `terms` over the samples.

    The last term is zero for a sample that was not scored. A measure that is not `additive`, such as a
    maximum, hands its terms to the formula whole, and has no standard error.
    """

    formula: Callable[..., Any]
    terms: Sequence[np.ndarray]
    additive: bool = True
    ideal: float = 0.0  # the value for a perfect model
    alone: bool = True  # whether it is defined for one sample

    def value(self, where: Any = None) -> float:
        """The metric over the chosen samples. Call it under `np.errstate`: it is NaN if there are none."""
        terms = self.terms if where is None else [term[where] for term in self.terms]
        return float(self.formula(*map(np.add.reduce, terms)) if self.additive else self.formula(*terms))

    @np.errstate(all="ignore")
    def per_sample(self) -> np.ndarray | None:
        return self.formula(*self.terms) if self.additive and self.alone else None

    @property
    def scored(self) -> np.ndarray:
        return self.terms[-1] != 0

    @np.errstate(all="ignore")
    def leave_one_out(self, samples: np.ndarray) -> np.ndarray:
        """The metric without each of `samples` (a mask) in turn."""
        if not self.additive:
            return np.empty(0)
        return self.formula(*(term.sum() - term[samples] for term in self.terms))

    def standard_error(self) -> float:
        return jackknife(self.leave_one_out(self.scored))

    def ranking(self) -> np.ndarray:
        """The positions of the scored samples, the worst first. Empty if it has no value per sample."""
        return worst_first(self.per_sample(), self.scored, self.ideal)


class StoredMeasure(NamedTuple):
    """What a `Measure` says about each sample, without its formula, which a file can't hold."""

    ideal: float
    scored: np.ndarray
    values: np.ndarray | None
    left_out: np.ndarray | None  # the metric without each sample in turn
    error: float
    order: np.ndarray

    @classmethod
    def of(cls, measure: "Measure | StoredMeasure") -> "StoredMeasure":
        left_out = measure.leave_one_out(np.ones_like(measure.scored)) if measure.additive else None
        return cls(
            measure.ideal, measure.scored, measure.per_sample(), left_out, measure.standard_error(), measure.ranking()
        )

    @property
    def additive(self) -> bool:
        return self.left_out is not None

    def per_sample(self) -> np.ndarray | None:
        return self.values

    def leave_one_out(self, samples: np.ndarray) -> np.ndarray:
        return np.empty(0) if self.left_out is None else self.left_out[samples]

    def standard_error(self) -> float:
        return self.error

    def ranking(self) -> np.ndarray:
        return self.order


def worst_first(values: np.ndarray | None, scored: np.ndarray, ideal: float) -> np.ndarray:
    """The positions of the scored values, by falling distance from the ideal; NaN first."""
    if values is None:
        return np.empty(0, np.int64)
    positions = np.flatnonzero(scored)
    return positions[np.argsort(-np.nan_to_num(abs(values[positions] - ideal), nan=np.inf), kind="stable")]


@np.errstate(all="ignore")
def jackknife(values: np.ndarray) -> float:
    """The standard error from leave-one-out values. For a plain mean it is exactly `std / √n`."""
    return float(np.sqrt((len(values) - 1) * values.var())) if len(values) > 1 else float("nan")
