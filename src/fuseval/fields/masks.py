"""Reads masks and weights: which of a target's points are scored, and how much each counts."""

import math
from typing import Any

import torch
from torch import Tensor

from .layouts import LAYOUTS, Layout, ask_for_layout

_ROUNDING = 1e-6  # a weight may be negative by this share of the largest, as the cosine at a pole is


def boolean_mask(values: Any) -> Tensor:
    """True where `values` is nonzero. Values that could be meant as weights are refused.

    Besides 0 a mask may hold one whole number, such as 1 or 255. Telling that makes the host wait for a GPU, so call
    this before a mask is moved there.
    """
    mask = torch.as_tensor(values)
    if mask.dtype == torch.bool:
        return mask
    keep = mask != 0
    if not mask.numel():
        return keep
    flat = mask.flatten()
    mark = flat[keep.flatten().view(torch.uint8).argmax()]  # the first that is not 0
    if not float(mark).is_integer() or (keep & (mask != mark)).any():
        found = mask.detach().cpu().double().unique().tolist()
        shown = ", ".join(f"{value:g}" for value in found[:4]) + ", ..." * (len(found) > 4)
        raise ValueError(
            f"the mask holds {shown}; expected booleans, or 0 and one whole number such as 1. A mask only chooses "
            "points. To weight them, pass weights= or weight_key=; to score them alike, a comparison such as mask > 0."
        )
    return keep


def mask_and_weights(mask: Any, weights: Any, target: Tensor, layout: Layout) -> tuple[Tensor | None, Tensor | None]:
    """A boolean mask and weights, with an axis for each of the target's. Points of weight 0 are masked."""
    mask = None if mask is None else boolean_mask(mask)
    if layout.doubtful and (weights is not None or _fits_channels_last(mask, target)):
        raise ask_for_layout(target.shape)
    if mask is not None:
        mask = _aligned(mask, "the mask has", target, layout)
    if weights is None:
        return mask, None
    given = weights.detach() if isinstance(weights, Tensor) else torch.tensor(weights, dtype=torch.float64)
    weights = _aligned(given, "weights have", target, layout)
    has_points = layout.mesh or target.dim() > 2 + layout.time
    if not has_points or weights.shape[layout.channel_axis(target) :][:1].numel() > 1:
        raise ValueError(
            f"weights have shape {tuple(given.shape)} and the target {tuple(target.shape)}; expected a weight for each "
            "point of a grid, the same in all channels."
        )
    least, most = map(float, given.aminmax())
    if not (least >= -_ROUNDING * most and 0 < most < math.inf):
        raise ValueError(f"weights range from {least:g} to {most:g}; expected finite numbers of at least 0, not all 0.")
    if least <= 0:
        weights = weights.clamp(min=0)
        mask = weights > 0 if mask is None else mask & (weights > 0).to(mask.device)
    return mask, weights


def _fits_channels_last(mask: Tensor | None, target: Tensor) -> bool:
    """Whether the mask lacks axes, and would lie along others if the channels came last."""
    if mask is None or mask.dim() == target.dim():
        return False
    return any(LAYOUTS[name].aligned(mask, target) is not None for name in ("b*c", "bt*c"))


def _aligned(values: Tensor, subject: str, target: Tensor, layout: Layout) -> Tensor:
    aligned = layout.aligned(values, target)
    if aligned is None:
        raise ValueError(
            f"{subject} shape {tuple(values.shape)}; for a target of shape {tuple(target.shape)} expected the same, "
            "the same without channels, or the grid alone. Any axis may have size 1, as in (latitudes, 1). If the "
            "target's channels do not come first, pass layout=."
        )
    return aligned
