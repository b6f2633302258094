"""Keeps the samples with the largest relative error whole, for the report's plot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.fallback import wide
from ..runtime.columns import Columns
from ..runtime.loading import delivered
from .metrics import EPSILON
from .scorer import Scorer


def whole_samples(
    scorer: Scorer, members: Tensor, target: Tensor, mask: Tensor | None, indices: Sequence[int]
) -> Columns:
    """A batch in physical units, with NaN where it is masked."""
    if scorer.units.function is None:  # a large mean would round the error away
        members, target = wide(members), wide(target)
    members, target = scorer.physical(members, target)
    fields = {"prediction": members.mean(0), "target": target.to(members.dtype)}
    fields |= {"spread": members.std(0)} if len(members) > 1 else {}
    hidden = torch.zeros_like(target, dtype=torch.bool) if mask is None else ~mask.to(target.device)
    error, size = (
        values.masked_fill(hidden, 0).reshape(len(values), -1).norm(dim=1)
        for values in (fields["prediction"] - target, fields["target"])
    )
    return {name: values.masked_fill(hidden, torch.nan) for name, values in fields.items()} | {
        "rel_l2": error / size.clamp(min=EPSILON),
        "index": delivered(torch.tensor(indices), target.device),
        "shape": delivered(torch.tensor([target.shape[1:]] * len(target), dtype=torch.int64), target.device),
    }


def worst_of(parts: Sequence[Columns], count: int) -> Columns:
    """The worst come first, NaN before all. Smaller grids are padded with NaN; `shape` tells their extent."""
    parts = [part for part in parts if part]
    if not parts:
        return {}
    chosen = torch.cat([part["rel_l2"] for part in parts]).argsort(descending=True, stable=True)[:count]
    return {name: _stacked([part[name] for part in parts])[chosen] for name in parts[0]}


def _stacked(columns: Sequence[Tensor]) -> Tensor:
    largest = [max(extents) for extents in zip(*(column.shape[1:] for column in columns), strict=True)]

    def padded(column: Tensor) -> Tensor:
        widths = [width for axis in range(1, len(largest) + 1) for width in (0, largest[-axis] - column.shape[-axis])]
        return torch.nn.functional.pad(column, widths, value=torch.nan) if any(widths) else column

    return torch.cat([padded(column) for column in columns])
