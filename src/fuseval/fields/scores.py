"""Scores tensors that are already at hand."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .channels import TargetFields
from .masks import broadcast_mask
from .metrics import DEFAULT_ENSEMBLE_METRICS, DEFAULT_FIELD_METRICS, Sums
from .scorer import Scorer, on_host


def score_fields(
    prediction: Tensor,
    target: Tensor,
    metrics: Any = None,
    *,
    normalizer: Any = None,
    target_fields: TargetFields = None,
    denormalize: Callable[[Tensor], Tensor] | None = None,
    target_normalized: bool = True,
    mask: Tensor | None = None,
    spacing: float | Sequence[float] | None = None,
    bands: Sequence[float] = (4, 12),
) -> dict[str, float]:
    """Score `(B, C, *grid)` predictions in physical units; by default with flowpde's five metrics.

    The keywords are those of `FlowEvaluator`. `mask` is True or 1 at the points to score.
    """
    prediction, target = torch.as_tensor(prediction), torch.as_tensor(target)
    if prediction.shape != target.shape or not target.dim():
        raise ValueError(f"the prediction has shape {tuple(prediction.shape)} and the target {tuple(target.shape)}.")
    metrics = DEFAULT_FIELD_METRICS if metrics is None else metrics
    scorer = Scorer(metrics, normalizer, target_fields, denormalize, target_normalized, spacing, bands)
    return _score(scorer, prediction[None], target, mask)


def score_ensemble(
    members: Tensor | Sequence[Tensor],
    target: Tensor,
    metrics: Any = None,
    *,
    normalizer: Any = None,
    target_fields: TargetFields = None,
    denormalize: Callable[[Tensor], Tensor] | None = None,
    target_normalized: bool = True,
    mask: Tensor | None = None,
    spacing: float | Sequence[float] | None = None,
    bands: Sequence[float] = (4, 12),
) -> dict[str, float]:
    """Score `(E, B, C, *grid)` members in physical units; by default with all that flowpde's `UQMetrics` gives.

    A field metric scores the members' mean. The keywords are those of `score_fields`.
    """
    target = torch.as_tensor(target)
    if not isinstance(members, Tensor):
        members = torch.stack(list(map(torch.as_tensor, members))) if len(members) else target.new_empty(0)
    if members.shape[1:] != target.shape or not (target.dim() and len(members)):
        raise ValueError(f"the members have shape {tuple(members.shape)}; expected (E, *{tuple(target.shape)}).")
    if metrics is None:
        metrics = DEFAULT_ENSEMBLE_METRICS if len(target) >= 4 else DEFAULT_ENSEMBLE_METRICS[:-2]
    scorer = Scorer(metrics, normalizer, target_fields, denormalize, target_normalized, spacing, bands)
    return _score(scorer, members, target, mask)


@np.errstate(all="ignore")
def _score(scorer: Scorer, members: Tensor, target: Tensor, mask: Tensor | None) -> dict[str, float]:
    size = members.shape[0]
    scorer.check_members(size)
    mask = mask if mask is None else broadcast_mask(mask, target)
    columns = on_host(scorer.measure(members, target, mask))
    return {name: measure.value() for name, measure in scorer.measures(Sums(columns), size).items()}
