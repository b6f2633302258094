"""Gathers the sums, and where asked the pairs, of a pass."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..ops import error_stats
from ..ops.scoring.error_stats import COLUMNS, merged
from ..runtime.columns import ColumnBuffer, Columns, joined
from ..runtime.loading import NoBatches
from ..runtime.workload import Outputs
from .batches import counts_of, numbers_of, owner_of
from .conventions import TARGETS
from .e0 import require_e0
from .elements import SYMBOLS
from .losses import Loss, loss_values
from .metrics import OF_VECTORS, NamedMetric, formula_name
from .pairs import Pair, paired
from .structures import Origin, Structures

Share = tuple[Columns, list[Origin]]  # one rank's part of a pass


@dataclass
class Accumulator:
    targets: Sequence[str]
    table: Tensor | None
    per_atom: bool
    sums: bool  # per structure and per element
    pairs: Collection[str]  # the targets whose pairs are kept
    vectors: Collection[str] = ()  # those that are also compared as vectors
    compositions: bool = False
    loss: Loss | None = None
    watch: Callable[[Pair], None] | None = None  # sees each batch's pairs
    columns: ColumnBuffer = field(default_factory=ColumnBuffer)
    origins: list[Origin] = field(default_factory=list)
    found: dict[str, list[tuple[bool, int]]] = field(default_factory=dict)  # whether the next so many were paired
    elements: dict[str, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def for_metrics(
        cls,
        metrics: Mapping[str, Sequence[NamedMetric]],
        table: Tensor | None,
        per_atom: bool,
        fit_residual: bool,
        keep_pairs: bool,
    ) -> "Accumulator":
        """Keeps no more than these metrics, by target, need."""
        formulas = {target: set(map(formula_name, names)) for target, names in metrics.items()}
        pairs = [t for t in metrics if keep_pairs or None in formulas[t] or (t == "energy" and fit_residual)]
        return cls(
            list(metrics), table, per_atom, True, pairs, [t for t in metrics if formulas[t] & OF_VECTORS], fit_residual
        )

    def add(self, structures: Structures, outputs: Outputs) -> None:
        fields, convention, add = structures.fields, structures.convention, self.columns.add
        counts, owner, numbers = (read(fields, convention) for read in (counts_of, owner_of, numbers_of))
        assert counts is not None and owner is not None
        add("atoms", counts.clone())
        self.origins += [origin._replace(batch=None) for origin in structures.origins]
        if self.loss is not None:
            for values in loss_values(self.loss, structures, outputs):
                add("loss", values)
            outputs = {name: value for name, value in outputs.items() if name in self.targets}
        found = {pair.target: pair for pair in paired(outputs, fields, convention, self.table, self.per_atom)}
        if self.compositions:
            if numbers is None:
                raise KeyError(f"fit_residual needs atomic numbers; the batch has {', '.join(map(repr, fields))}.")
            add("numbers", numbers[owner.argsort(stable=True)].short())
        for target in self.targets:
            pair = found.get(target)
            self.found.setdefault(target, []).append((pair is not None, counts.shape[0]))
            if pair is None:
                continue
            if self.watch is not None:
                self.watch(pair)
            if pair.missing is not None:
                require_e0(pair.missing) if pair.missing.is_cpu else add("missing", pair.missing)
            if target in self.pairs:
                add(f"{target}/prediction", pair.prediction)
                label = pair.unscored_as_nan()
                add(f"{target}/label", label.clone() if label is pair.label else label)  # it may be the loader's
            if self.sums:
                self._sum(pair, len(counts), owner, numbers)

    def _sum(self, pair: Pair, structures: int, owner: Tensor, numbers: Tensor | None) -> None:
        target, prediction, label, keep, _ = pair
        per_atom, vectors = TARGETS[target].per_atom, target in self.vectors
        group = owner if per_atom else torch.arange(structures, device=label.device)
        self.columns.add(f"{target}/sums", error_stats(prediction, label, keep, group, structures, vectors))
        if per_atom and numbers is not None:
            # Numbers outside the periodic table fall into the first and the last group, which are not reported.
            sums = error_stats(prediction, label, keep, numbers.clamp(0, len(SYMBOLS)), len(SYMBOLS) + 1, vectors)
            parts = self.elements.setdefault(target, [])
            parts[:] = [*parts, sums] if len(parts) < 32 else [merged(torch.stack([*parts, sums]))]

    def close(self) -> Share:
        for target, runs in self.found.items():
            found, lengths = zip(*runs, strict=True)
            self.columns.add(f"{target}/found", torch.from_numpy(np.repeat(found, lengths)))
        for target, parts in self.elements.items():
            sums = parts[0] if len(parts) == 1 else merged(torch.stack(parts))
            self.columns.add(f"{target}/elements", sums[None])
        origins = [
            o._replace(groups=o.groups.flatten().tolist()) if isinstance(o.groups, Tensor) else o for o in self.origins
        ]
        return self.columns.close(), origins


class Totals:
    """The shares of all ranks, in the order of a single process."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self.columns = joined(columns for columns, _ in shares)
        origins = [origin for _, some in shares for origin in some]
        if "atoms" not in self.columns:
            raise NoBatches("Validation loader produced only empty batches.")
        if "missing" in self.columns:
            require_e0(self.columns["missing"])
        self.shared = len(shares) > 1
        numbers = np.repeat([o.number for o in origins], [o.size for o in origins])
        self.order = np.argsort(numbers, kind="stable") if self.shared else np.arange(len(numbers))
        self.origins = sorted(origins, key=lambda origin: origin.number)
        self.atoms = self.columns["atoms"].numpy()[self.order]

    def indices(self) -> np.ndarray:
        known = [origin.indices for origin in self.origins if origin.indices is not None]
        return np.concatenate(known) if len(known) == len(self.origins) else np.arange(len(self.order))

    def sums(self, target: str) -> np.ndarray:
        """`(structures, columns)`, zero where the target was absent."""
        found = self.columns[f"{target}/found"].numpy()
        out = self.columns[f"{target}/sums"].numpy() if found.all() else np.zeros((len(found), COLUMNS))
        if found.any() and not found.all():
            out[found] = self.columns[f"{target}/sums"].numpy()
        return out[self.order] if self.shared else out

    def in_order(self, values: Tensor, rows: np.ndarray) -> Tensor:
        """Sort a column that holds `rows[i]` rows for the i-th structure gathered."""
        if not self.shared:
            return values
        return values[torch.from_numpy(np.argsort(np.argsort(self.order).repeat(rows), kind="stable"))]

    def pairs(self, target: str) -> tuple[Tensor, Tensor] | None:
        """`(rows, width)` predictions and labels, the latter NaN where they are not scored."""
        if f"{target}/label" not in self.columns:
            return None
        rows = self.columns[f"{target}/found"].numpy() * (
            self.columns["atoms"].numpy() if TARGETS[target].per_atom else 1
        )
        prediction, label = (self.in_order(self.columns[f"{target}/{side}"], rows) for side in ("prediction", "label"))
        return prediction, label
