"""What a prediction is compared with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layouts import Layout


class Place(NamedTuple):
    """Where in a pass some samples belong."""

    number: int = 0  # of the batch
    first: int = 0  # the first one's position in the batch
    indices: Sequence[int] = ()  # in the data set
    groups: Sequence[Any] | None = None
    lead: int = 0  # from 0
    leads: int = 1


class Truth(NamedTuple):
    """Samples of one shape at one time."""

    target: Tensor  # (B, C, *grid); a view, if the layout has its channels last
    mask: Tensor | None  # of the target's shape
    weights: Tensor | None  # (B or 1, 1, *grid) in float64, with a mean of 1 over each sample's scored points
    layout: Layout
    condition: Any = None  # only if a function of the user's takes it
    place: Place = Place()
    previous: Tensor | None = None  # in a rollout, the members one lead earlier


Pair = tuple[Tensor, Truth]  # with (E, B, C, *grid) members


def truth_of(target: Tensor, mask: Tensor | None, weights: Tensor | None, layout: Layout) -> Truth:
    """From tensors of one time that are in `layout`, where the mask and the weights may have axes of size 1."""
    target = layout.channels_first(target)
    if mask is not None:
        mask = layout.channels_first(mask).expand(target.shape)
    if weights is not None:
        weights = _normalized(layout.channels_first(weights), mask).expand(-1, 1, *target.shape[2:])
    return Truth(target, mask, weights, layout)


def _normalized(weights: Tensor, mask: Tensor | None) -> Tensor:
    """In float64, with a mean of 1 over each sample's scored points."""
    grid = tuple(range(2, weights.dim()))
    weights = weights.to(torch.float64, copy=True)
    if mask is None:
        return weights.mul_(weights.mean(grid, keepdim=True).reciprocal_())
    scored = mask.any(1, keepdim=True).to(weights.device)
    mean = (weights * scored).sum(grid, keepdim=True) / scored.sum(grid, keepdim=True)
    return (weights / mean).where(scored, 1)
