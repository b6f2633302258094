"""How well the spread of several models tracks the error of their mean."""

from collections.abc import Mapping, Sequence

import numpy as np

from .conventions import TARGETS

Values = Mapping[str, np.ndarray]  # one structure's, by target


def mean_of(members: Sequence[Values]) -> dict[str, np.ndarray]:
    """Of the targets that all members have."""
    shared = [target for target in members[0] if all(target in member for member in members)]
    return {target: np.mean([member[target] for member in members], 0) for target in shared}


def spread_of(members: Sequence[Values], target: str) -> float:
    """The members' standard deviation, as a root mean square over a structure's components."""
    if not all(target in member for member in members):
        return np.nan
    values = np.stack([member[target] for member in members]).reshape(len(members), -1, TARGETS[target].width)
    return float(np.sqrt(values.var(0, ddof=1).mean()))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[which]


@np.errstate(all="ignore")
def tracking(spreads: np.ndarray, errors: np.ndarray) -> dict[str, float]:
    """From each structure's spread and RMSE: the root mean square of each, their ratio, and Spearman's correlation."""
    known = np.isfinite(spreads) & np.isfinite(errors)
    spread, error = (np.sqrt(np.square(values[known]).sum() / known.sum()) for values in (spreads, errors))
    correlation = np.corrcoef(_ranks(spreads[known]), _ranks(errors[known]))[0, 1] if known.sum() > 1 else np.nan
    return {
        "spread": float(spread),
        "error": float(error),
        "ratio": float(spread / error),
        "rank_correlation": float(correlation),
    }
