"""A potential's forward pass as the runtime sees it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler import Bound, Input, Role
from ..compiler.agreement import ErrorScale
from ..compiler.internals import unwrap
from ..compiler.program import Sizes
from ..compiler.tracing.tracer import Function
from ..runtime.evaluator import placement
from ..runtime.workload import Outputs, Watch
from .batches import OURS, fields_of, rebuilt
from .conventions import CONVENTIONS, TARGETS
from .padding import can_pad, padded, unpadded
from .pairs import predictions
from .structures import Structures
from .tracing import for_tracing, recount, rows_of

# The two pieces that are traced first: their structures, and the edges of each. The ratios of their sizes all differ.
_CROPS = (slice(0, 2), 3), (slice(2, 5), 7)
# The structures that are timed end with the one that passes either.
_TRIAL_EDGES = 600
_TRIAL_ATOMS = 24
RAW = OURS + "raw/"


class Prediction:
    unit = "atoms and edges"
    grad = True
    copies_batch = True
    row_fusion = True
    winograd = False
    calls_per_batch = 1
    obstacle: str | None = None
    most_batches: int | None = None
    schedule: Any = None

    def __init__(
        self, model: Any, device: torch.device | str | None, targets: Sequence[str], recurring: bool, raw: bool = False
    ) -> None:
        """With `raw`, the outputs also hold each target as the model gave it, under `RAW + target`."""
        own, self.dtype = placement(model)
        self.device = torch.empty(0, device=device or own or "cpu").device  # "cuda" gets its index
        self.model = self.network = model
        self.owner = unwrap(model)
        self.targets = targets
        self.recurring = recurring
        self.raw = raw
        self.key: Any = tuple(targets), raw

    def roots(self, like: Structures) -> Sequence[Any]:
        return [self.model, like.convention.call]

    def is_sealed(self, structures: Structures) -> bool:
        return any(structures.convention.call is row.call for row in CONVENTIONS.values())

    def plain(self, structures: Structures, watch: Watch | None = None) -> Outputs:
        # Models write into their batch, so each call gets its own; the labels are read from the original.
        fields = structures.fields
        call = structures.convention.call
        own = structures.own_fields()
        batch = rebuilt(structures.template, own)
        if structures.regrouped:
            recount(batch, structures.size[0])
        out = self.model(batch) if call is None else call(self.model, batch, self.targets)
        if hasattr(out, "keys"):
            # A model that returns its batch has not predicted the labels that are still in it.
            given = {id(own.get(key)) for key in map(structures.convention.labels.get, TARGETS, TARGETS)}
            entries = fields_of(out)
            echoes = sum(value is own.get(name) for name, value in entries.items() if id(value) not in given)
            out = {name: value for name, value in entries.items() if not (echoes and id(value) in given)}
        outputs = predictions(out, fields, structures.convention, self.targets)
        if self.raw:
            raw = {target: out.get(structures.convention.outputs.get(target, target)) for target in outputs}
            outputs |= {RAW + target: value.detach() for target, value in raw.items() if isinstance(value, Tensor)}
        return {name: value.clone() for name, value in outputs.items()}

    def function(self, like: Structures) -> tuple[Function, Sequence[Input]]:
        def predict(*tensors: Tensor) -> tuple[list[Tensor], tuple[str, ...]]:
            outputs = self.plain(for_tracing(like, tensors))
            return list(outputs.values()), tuple(outputs)

        kinds = rows_of(like)
        return predict, [Input(Role.STATE, rows, ranged=rows.space != "structures") for rows in kinds.values()]

    def arguments(self, structures: Structures, like: Structures, turn: int = 0) -> Sequence[Tensor]:
        return [structures.fields[name] for name in like.tensor_names]

    def pieces(self, structures: Structures, level: int, turn: int) -> Sequence[Structures] | None:
        """A few edges of a few structures; then those structures whole, if the model's path follows its input."""
        assert structures.shape is not None
        with_edges = np.flatnonzero(structures.shape.edges)
        rows = with_edges if len(with_edges) else np.arange(len(structures.shape.atoms))
        if level > 1 or (level and len(rows) < 5):
            return None
        host = structures.on_host
        picks = [host.take(row, row + 1) for row in rows.take(np.arange(5) + 2 * turn, mode="wrap").tolist()]
        parts = [[one if level else one.cropped(edges) for one in picks[span]] for span, edges in _CROPS]
        # Small counts that depend on values often agree by chance. The batch itself tells them apart.
        return [*map(self._merged, parts), *[structures] * level]

    def _merged(self, parts: Sequence[Structures]) -> Structures:
        merged = parts[0].merge(parts[1:])
        return merged if self.device.type == "cpu" else merged.to(self.device)

    def shrunk(self, structures: Structures) -> Sequence[Structures]:
        rows = [structures.on_host.take(row, row + 1) for row in range(len(structures.costs))]
        parts = [[one.cropped(edges) for one in rows] for _, edges in _CROPS]
        return list(map(self._merged, parts))

    def trial(self, structures: Structures) -> Structures:
        assert structures.shape is not None
        count = int(structures.shape.edges.cumsum().searchsorted(_TRIAL_EDGES)) + 1
        count = min(count, max(2, int(structures.shape.atoms.cumsum().searchsorted(_TRIAL_ATOMS)) + 1))
        if count > 1:
            return structures.take(0, min(count, len(structures.costs)))
        half = structures.take(0, 1).cropped(_TRIAL_EDGES // 2)
        return half.merge([half])

    def compiled(
        self, bound: Bound, structures: Structures, like: Structures, halt: threading.Event | None
    ) -> tuple[Outputs, Sequence[Sizes]]:
        tensors = self.arguments(structures, like)
        sizes = bound.variant.sizes_of([value.shape for value in tensors])
        assert sizes is not None
        return dict(zip(bound.recording.structure, bound.program(tensors, sizes), strict=True)), [sizes]

    def bucketed(self, bound: Bound, structures: Structures) -> tuple[Structures, Callable[[Outputs], Outputs]]:
        if not can_pad(bound):
            return structures, dict
        whole = padded(structures)
        return whole, lambda outputs: unpadded(outputs, bound, structures, whole)

    def error_scale(self) -> ErrorScale:
        def scale(names: Sequence[str], position: int, magnitude: float) -> float:
            # The forces in a perfect crystal are rounding errors. Most of a large energy is a constant, which
            # earns it a few roundings and no more.
            is_energy = names[position].removeprefix(RAW) == "energy"
            return max(0.1, min(magnitude, 20 + 0.015 * magnitude) if is_energy else magnitude)

        return scale

    def tolerates(self, structures: Structures, outputs: Outputs, deviation: float) -> bool:
        return False
