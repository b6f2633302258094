"""Gathers the statistics of a pass, batch by batch, and makes its metrics and its report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..report import Measure, Report
from ..runtime.columns import ColumnBuffer, Columns, joined
from ..runtime.loading import NoBatches
from .metrics import EPSILON, Sums
from .scorer import MOST_PLANES, Scorer, on_host, weighted_mean
from .worst import whole_samples, worst_of

Share = tuple[Columns, Columns]  # of one rank: the statistics, and the worst samples


class Truth(NamedTuple):
    """What a batch's members are compared with."""

    number: int
    indices: Sequence[int]
    target: Tensor
    mask: Tensor | None


class Accumulator:
    def __init__(self, scorer: Scorer, keep_worst: int) -> None:
        self.scorer, self.keep_worst, self.columns = scorer, keep_worst, ColumnBuffer()
        self.batches: list[tuple[int, Sequence[int]]] = []
        self.worst: Columns = {}
        self.shape: torch.Size | None = None

    def add(self, members: Tensor, truth: Truth) -> None:
        columns = self.scorer.measure(members, truth.target, truth.mask)
        shape = columns["field"].shape[1:]
        self.shape = self.shape or shape
        if shape != self.shape:
            raise ValueError(
                f"the target of batch {truth.number}, of shape {tuple(truth.target.shape)}, differs from earlier "
                "ones in its channels or its number of axes."
            )
        for name, column in columns.items():
            self.columns.add(name, column)
        self.batches.append((truth.number, truth.indices))
        if self.keep_worst:
            batch = whole_samples(self.scorer, members, truth.target, truth.mask, truth.indices)
            self.worst = worst_of([self.worst, batch], self.keep_worst)

    def close(self) -> Share:
        """This rank's share of the pass, on the host."""
        if self.batches:
            numbers, indices = zip(*self.batches, strict=True)
            self.columns.add("batch", torch.from_numpy(np.repeat(numbers, list(map(len, indices)))))
            self.columns.add("index", torch.from_numpy(np.concatenate(indices)))
        return self.columns.close(), {name: value.cpu() for name, value in self.worst.items()}


@np.errstate(all="ignore")
def summarise(shares: Sequence[Share], scorer: Scorer, members: int, average: str, keep_worst: int) -> Report:
    """The report of a pass from its ranks' shares."""
    columns = on_host(joined(columns for columns, _ in shares))
    if "batch" not in columns:
        raise NoBatches("Validation loader produced only empty batches.")
    pooled = {name: columns.pop(name).sum(0) for name in ("ranks", "covered") if name in columns}
    if len(shares) > 1:
        order = np.argsort(columns["batch"], kind="stable")
        columns = {name: column[order] for name, column in columns.items()}
    sums, batch = Sums(columns), columns["batch"]
    scored = np.sign(sums.all.points)
    weights = scored / np.bincount(batch, scored).clip(1)[batch] if average == "batch" else scored

    measures = scorer.measures(sums, members, weights)
    values = {name: measure.value() for name, measure in measures.items()}
    if members > 1:
        values |= {f"mean_{name}": values[name] for name in measures if name not in scorer.of_ensemble}
        # flowpde's definition: each batch's mean spread over its mean |target|.
        spread, size, points = (
            np.bincount(batch, v)[batch] for v in (sums.members.spread, sums.all.target_absolute, sums.all.points)
        )
        terms = spread / np.maximum(size, EPSILON * points.clip(1)) * weights, weights
        measures["sample_spread"] = Measure(weighted_mean, terms, additive=False)
        values["sample_spread"] = measures["sample_spread"].value()

    report = Report(values, measures, columns["index"])
    for name, planes in _planes_by_field(scorer.channels.parts, columns["field"].shape[1]).items():
        own = scorer.measures(Sums(columns, planes), members, weights)
        report.breakdowns.setdefault("field", {})[name] = {metric: measure.value() for metric, measure in own.items()}
    if pooled:
        points = sums.all.points.sum() + 0 * columns["l1_error"].sum()  # the zero carries a NaN over
        report.calibration["rank_histogram"] = (pooled["ranks"] / points).tolist()
        report.calibration |= {
            "nominal": [i / 10 for i in range(1, 10)],
            "empirical": (pooled["covered"] / points).tolist(),
        }
    report.fields = on_host(worst_of([worst for _, worst in shares], keep_worst))
    return report


def _planes_by_field(parts: Sequence[str], planes: int) -> dict[str, np.ndarray]:
    """Each field's planes, or nothing if there is only one field. Without names, each of a few channels is a field."""
    if not parts and planes <= MOST_PLANES:
        parts = [f"channel {plane}" for plane in range(planes)]
    if len(set(parts)) < 2:
        return {}
    owners = np.repeat(parts, planes // len(parts))
    return {name: np.flatnonzero(owners == name) for name in dict.fromkeys(parts)}
