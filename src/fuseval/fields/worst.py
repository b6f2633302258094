"""Keeps the samples with the largest relative error whole, for the report's plot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.fallback import wide
from ..runtime.columns import Columns
from ..runtime.loading import delivered
from .metrics import EPSILON
from .scorer import Scorer
from .truth import Truth

_STRIP_LEADS = 6  # of a rollout, from the first to the last


class Worst:
    """`kept` holds the `count` worst samples so far, at their last lead, and at a few leads if they have several."""

    def __init__(self, scorer: Scorer, count: int) -> None:
        self.scorer = scorer
        self.count = count
        self.kept: Columns = {}
        self._strips: dict[tuple[int, int], list[Columns]] = {}  # of the samples that have leads to come

    def add(self, members: Tensor, truth: Truth) -> None:
        if not self.count:
            return
        place = truth.place
        shown = sorted({round(at * (place.leads - 1) / (_STRIP_LEADS - 1)) for at in range(_STRIP_LEADS)})
        if place.lead not in shown:
            return
        fields = _whole_samples(self.scorer, members, truth)
        self._strips.setdefault((place.number, place.first), []).append(fields)
        if place.lead < shown[-1]:
            return
        strip = self._strips.pop((place.number, place.first))
        if truth.layout.time:
            fields |= {f"strip_{name}": torch.stack([at[name] for at in strip], 1) for name in ("target", "prediction")}
            leads = delivered(torch.tensor(shown) + 1.0, fields["index"].device)
            fields["strip_leads"] = leads.expand(len(place.indices), -1)
        self.kept = worst_of([self.kept, fields], self.count)


def _whole_samples(scorer: Scorer, members: Tensor, truth: Truth) -> Columns:
    """A batch in physical units, with NaN where it is masked. Of a complex field, the modulus is kept."""
    target = truth.target
    mask = truth.mask
    if scorer.units.function is None:  # a large mean would round the error away
        members = wide(members)
        target = wide(target)
    members, target = scorer.physical(members, truth._replace(target=target))
    fields = {"prediction": members.mean(0), "target": target.to(members.dtype)}
    fields |= {"spread": members.std(0)} if len(members) > 1 else {}
    hidden = torch.zeros_like(target, dtype=torch.bool) if mask is None else ~mask.to(target.device)
    root = 1 if truth.weights is None else truth.weights.sqrt().to(target.device, target.real.dtype)
    error, size = (
        (values.masked_fill(hidden, 0) * root).reshape(len(values), -1).norm(dim=1)
        for values in (fields["prediction"] - target, fields["target"])
    )
    fields = {name: values.abs() if values.is_complex() else values for name, values in fields.items()}
    return {name: values.masked_fill(hidden, torch.nan) for name, values in fields.items()} | {
        "rel_l2": error / size.clamp(min=EPSILON),
        "index": delivered(torch.tensor(truth.place.indices), target.device),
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
