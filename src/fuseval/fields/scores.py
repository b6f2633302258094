"""Scores tensors that are already at hand."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.fallback import float64_home
from .channels import TargetFields
from .functions import mapped
from .layouts import layout_of
from .masks import mask_and_weights
from .metrics import DEFAULT_ENSEMBLE_METRICS, DEFAULT_FIELD_METRICS, Sums
from .scorer import Scorer, on_host
from .truth import truth_of


def score_fields(
    prediction: Tensor,
    target: Tensor,
    metrics: Any = None,
    *,
    normalizer: Any = None,
    target_fields: TargetFields = None,
    denormalize: Callable[..., Tensor] | None = None,
    target_normalized: bool = True,
    layout: str | None = None,
    mask: Tensor | None = None,
    weights: Any = None,
    condition: Any = None,
    spacing: float | Sequence[float] | None = None,
    bands: Sequence[float] = (4, 12),
) -> dict[str, float]:
    """Score `(B, C, *grid)` predictions in physical units; by default with flowpde's five metrics.

    The keywords are those of `FlowEvaluator`. `mask` is True or 1 at the points to score. `condition` goes to
    the functions that declare it. With a time axis, each time is scored as a sample of its own.
    """
    prediction = torch.as_tensor(prediction)
    target = torch.as_tensor(target)
    if prediction.shape != target.shape or not target.dim():
        raise ValueError(f"the prediction has shape {tuple(prediction.shape)} and the target {tuple(target.shape)}.")
    metrics = DEFAULT_FIELD_METRICS if metrics is None else metrics
    scorer = Scorer(metrics, normalizer, target_fields, denormalize, target_normalized, spacing, bands)
    return _score(scorer, prediction[None], target, layout, mask, weights, condition)


def score_ensemble(
    members: Tensor | Sequence[Tensor],
    target: Tensor,
    metrics: Any = None,
    *,
    normalizer: Any = None,
    target_fields: TargetFields = None,
    denormalize: Callable[..., Tensor] | None = None,
    target_normalized: bool = True,
    layout: str | None = None,
    mask: Tensor | None = None,
    weights: Any = None,
    condition: Any = None,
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
    return _score(scorer, members, target, layout, mask, weights, condition)


@np.errstate(all="ignore")
def _score(
    scorer: Scorer, members: Tensor, target: Tensor, name: str | None, mask: Any, weights: Any, condition: Any
) -> dict[str, float]:
    size = members.shape[0]
    scorer.check_members(size)
    layout = layout_of(name, target.shape)
    scorer.check_layout(layout, target)
    mask, weights = mask_and_weights(mask, weights, target, layout)
    if layout.time:
        samples, leads = target.shape[:2]

        def folded(values: Tensor) -> Tensor:
            alike = values.shape[:2] == (1, 1)
            return values[0] if alike else values.expand(samples, leads, *values.shape[2:]).flatten(0, 1)

        members = members.flatten(1, 2)
        target, mask, weights = mapped(folded, (target, mask, weights))
        condition = mapped(lambda v: v.repeat_interleave(leads, 0) if v.shape[:1] == (samples,) else v, condition)
    mask = mask if mask is None else mask.to(target.device)
    weights = weights if weights is None else weights.to(float64_home(target.device))
    truth = truth_of(target, mask, weights, layout)._replace(condition=condition)
    columns = on_host(scorer.measure(layout.channels_first(members, 2), truth))
    return {metric: measure.value() for metric, measure in scorer.measures(Sums(columns), size).items()}
