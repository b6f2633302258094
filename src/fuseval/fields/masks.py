"""Reads a mask: which of a target's points are scored."""

from typing import Any

import torch
from torch import Tensor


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
            "points and can't weight them. To score all chosen points alike, pass a comparison such as mask > 0."
        )
    return keep


def broadcast_mask(values: Any, target: Tensor) -> Tensor:
    """A boolean mask with the shape and the device of a `(B, C, *grid)` target.

    Its number of axes says what it is: `(B, C, *grid)`, `(B, *grid)` or the grid alone. Any axis may have size 1.
    """
    given = boolean_mask(values).to(target.device)
    mask = given[None] if given.dim() == target.dim() - 2 else given
    mask = mask[:, None] if mask.dim() == target.dim() - 1 > 0 else mask
    if mask.dim() != target.dim() or any(m not in (1, n) for m, n in zip(mask.shape, target.shape, strict=True)):
        raise ValueError(
            f"the mask has shape {tuple(given.shape)}; for a target of shape {tuple(target.shape)} expected the same, "
            "the same without channels, or the grid alone. Any axis may have size 1."
        )
    return mask.expand(target.shape)
