"""Whether a metric would notice an error of a given size in the predictions."""

import copy

import numpy as np
import torch
from torch import Tensor

from .draws import Expected
from .metrics import Sums
from .scorer import Scorer, on_host

_NOTICEABLE = 5e-4  # half of the 0.1% by which no metric may move, as the error's size is an estimate
_OF_A_WHOLE_PASS = {"spearman", "top_decile_error_ratio"}


@np.errstate(all="ignore")
def is_sensitive(scorer: Scorer, expected: Expected, results: Tensor, error: float) -> bool:
    """Score the model's results with and without white noise of that root mean square, and compare.

    The user's own metrics are not called. `mse` and `rel_max` stand in for them.
    """
    probe = copy.copy(scorer)
    names = [name for name, function in scorer.metrics.items() if function is None and name not in _OF_A_WHOLE_PASS]
    names = [name for name in names if not name.startswith("coverage")] + ["mse", "rel_max"] * bool(scorer.functions)
    probe.metrics = dict.fromkeys(names or ["spread", "skill"])
    probe.functions = {}
    noise = torch.randn(results.shape, generator=torch.Generator().manual_seed(0), device="cpu") * error

    def values(results: Tensor) -> np.ndarray:
        measures = (
            probe.measures(Sums(on_host(probe.measure(members, truth))), len(members))
            for members, truth in expected.pairs(results)
        )
        return np.array([measure.value() for some in measures for measure in some.values()])

    exact = values(results)
    return bool((abs(values(results + noise) - exact) > _NOTICEABLE * abs(exact)).any())
