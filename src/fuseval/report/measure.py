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


@np.errstate(all="ignore")
def jackknife(values: np.ndarray) -> float:
    """The standard error from leave-one-out values. For a plain mean it is exactly `std / √n`."""
    return float(np.sqrt((len(values) - 1) * values.var())) if len(values) > 1 else float("nan")
