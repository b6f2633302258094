"""A potential's forward pass as the engine sees it."""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..engine.evaluator import placement
from ..engine.job import Blocked, Job, Outputs, Runner, Unfit
from ..engine.windows import concatenated
from .batches import OURS, fields_of, rebuilt
from .conventions import TARGETS
from .pairs import predictions
from .structures import Structures

if TYPE_CHECKING:
    from ..engine.program import Tracer


def _prime_from(least: int) -> int:
    """A size that no feature axis is likely to be a multiple of."""
    return next(n for n in itertools.count(max(least, 131)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


class Prediction(Job[Structures]):
    unit, grad, repeats, regroups_branching, fuses = "atoms and edges", True, 1.0, True, True
    obstacle, most_batches, variant = None, None, None
    poisons = 30.0, 0.1  # atoms far apart, and atoms nearly on top of each other
    brief_is_whole = True
    least_cost = 4  # two atoms and their edges

    def __init__(self, model: Any, device: torch.device | str | None, targets: Sequence[str], recurring: bool) -> None:
        own, self.dtype = placement(model)
        self.device = torch.empty(0, device=device or own or "cpu").device  # "cuda" gets its index
        self.model, self.targets, self.recurring = model, targets, recurring
        self.key, self.halt = (id(model), tuple(targets)), threading.Event()

    def error_scale(self, name: str, magnitude: float) -> float:
        # The forces in a perfect crystal are rounding errors. Most of a large energy is a constant, which
        # earns it a few roundings and no more.
        return max(0.1, min(magnitude, 20 + 0.015 * magnitude) if name == "energy" else magnitude)

    def outputs_of(self, outputs: Outputs, rows: Structures, position: int) -> Outputs:
        assert rows.shape is not None
        first, count = int(rows.shape.atoms[:position].sum()), int(rows.shape.atoms[position])
        spans = slice(position, position + 1), slice(first, first + count)
        return {target: value[spans[TARGETS[target].per_atom]] for target, value in outputs.items()}

    def _call(self, model: Any, structures: Structures) -> Outputs:
        # Models write into their batch, so each call gets its own; the labels are read from the original.
        fields, call = structures.fields, structures.convention.call
        own = {n: v.clone() if isinstance(v, Tensor) else v for n, v in fields.items() if not n.startswith(OURS)}
        batch = rebuilt(structures.template, own)
        out = model(batch) if call is None else call(model, batch, self.targets)
        if hasattr(out, "keys"):
            # A model that returns its batch has not predicted the labels that are still in it.
            given = {id(own.get(key)) for key in map(structures.convention.labels.get, TARGETS, TARGETS)}
            entries = fields_of(out)
            echoes = sum(value is own.get(name) for name, value in entries.items() if id(value) not in given)
            out = {name: value for name, value in entries.items() if not (echoes and id(value) in given)}
        return {
            name: value.clone() for name, value in predictions(out, fields, structures.convention, self.targets).items()
        }

    def runner(self, model: Any) -> Runner[Structures]:
        return lambda structures, brief: self._call(model, structures)

    def traced(self, tracer: "Tracer", chunks: Sequence[Structures], pad: bool) -> Runner[Structures]:
        shapes = [chunk.shape for chunk in chunks if chunk.shape is not None]
        if not pad:
            raise Blocked("it needs structures that can be regrouped")
        each = [(len(shape.atoms), int(shape.atoms.sum()), int(shape.edges.sum())) for shape in shapes]
        structures, atoms, edges = map(max, zip(*each, strict=True))
        structures, edges = structures * 5 // 4 + 2, edges * 65 // 64  # with room for later chunks
        atoms = _prime_from(atoms * 17 // 16 + structures + 1)
        edges = edges and _prime_from(edges + (_prime_from(edges) == atoms) * atoms)
        size, layout = (structures, atoms, edges), chunks[0].layout

        def trimmed(outputs: Outputs, chunk: Structures) -> Outputs:
            lengths = chunk.size
            return {target: value[: lengths[TARGETS[target].per_atom]] for target, value in outputs.items()}

        example = chunks[0].padded(*size)
        if example is None:
            raise Blocked("the first structures have no edges")
        example = example.for_replay(example.tensors())
        names = [name for name, value in example.fields.items() if isinstance(value, Tensor)]
        program = tracer(
            lambda: self._call(self.model, example),
            example.tensors(),
            row_counts=[n for n in (edges, atoms) if n],
            compare=lambda o: trimmed(o, chunks[0]),
        )
        call, needed = program.given(()), {names[position] for position in program.used}

        def run(chunk: Structures, brief: bool) -> Outputs:
            if chunk.layout == layout and (padded := chunk.padded(*size, needed)):
                return trimmed(call([padded.fields[name] for name in names], 0.0), chunk)
            if chunk.layout != layout or (count := chunk.size[0]) == 1:
                raise Unfit("the batches vary too much in their fields or sizes")
            return concatenated([run(chunk.take(0, count // 2), brief), run(chunk.take(count // 2, count), brief)])

        return run
