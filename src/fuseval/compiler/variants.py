"""What is known of one path through a model's Python. It lasts between passes, and holds no weights."""

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from . import guards
from .agreement import tolerance
from .analyses.rows import Rows, mixing
from .graph import build_graph
from .nodes import Role, meta_of
from .passes import Optimizations, optimize
from .program import Sizes, StagedGraph
from .sizes import Shape, Size, evaluate
from .tracing.trace import INPUT, TensorMeta, Trace

_MOST_RANGES = 1024


class Input(NamedTuple):
    """What the compiler is told of one of a call's tensors."""

    role: Role = Role.STATE
    rows: Rows | None = None
    # Whether its rows take many different counts, as atoms do. Those are verified by range, and others one by one.
    ranged: bool = False


class Range(NamedTuple):
    low: list[int]
    high: list[int]

    def covers(self, sizes: Sequence[int]) -> bool:
        return all(a <= n <= b for a, n, b in zip(self.low, sizes, self.high, strict=True))


@dataclass(eq=False)
class Variant:
    trace: Trace  # for any size, if it has symbols
    observed: list[Trace]  # the traces that it was guessed from
    inputs: Sequence[Input]
    lifted: frozenset[int] = frozenset()  # the floats that have been seen to change, which programs take as arguments
    dropped: dict[str, str] = field(default_factory=dict)  # the optimizations that failed, and why
    _staged: dict[Optimizations, StagedGraph] = field(default_factory=dict)
    _verified: dict[Hashable, Range] = field(default_factory=dict)

    def __post_init__(self) -> None:
        calls = self.trace.calls(self.trace.floats)
        metas = [(step.op, result) for step, _, _, results in calls for result in results]
        self._shapes: list[Shape] = [meta.shape for op, meta in metas if op is INPUT]
        lengths = {size for _, meta in metas if isinstance(meta, TensorMeta) for size in meta.shape}
        self.ranged = [self._is_ranged(number, lengths) for number in range(len(self.trace.symbols))]
        self.dynamic = any(symbol.step >= len(self.inputs) for symbol in self.trace.symbols)
        self.tolerance = tolerance(self.trace)
        self.mixing: str | None = None  # why rows can't be regrouped
        graph = self._analysed()
        checks = graph.find_nodes(op="call_function", target=guards.check)
        self.guarded = self.dynamic or bool(checks or graph.find_nodes(op="call_function", target=guards.check_slice))
        self.compares = any(not isinstance(node.args[1], Size) for node in checks)  # a value with a constant
        # Whether its path follows values, beyond those that only say how many rows there are.
        self.branches = self.dynamic or self.compares
        self._graph: fx.Graph | None = graph

    def _is_ranged(self, number: int, lengths: set[Any]) -> bool:
        """An integer read on the host may be a label, and a factory's length follows from its arguments."""
        _, step, difference = self.trace.symbols[number]
        if step < len(self.inputs):
            return self.inputs[step].ranged
        if difference:
            return any(self._is_ranged(operand, lengths) for operand in difference)
        takes_tensors = any(type(argument) in (int, tuple) for argument in self.trace.steps[step].args)
        return takes_tensors and Size(1, (number,)) in lengths

    def _analysed(self) -> fx.Graph:
        graph = build_graph(self.trace, [given.role for given in self.inputs], self.lifted)
        self.mixing = mixing(graph, [given.rows for given in self.inputs])
        (output,) = graph.find_nodes(op="output")
        self.output_rows: list[Rows | None] = [result.meta.get("rows") for result in output.args[0]]
        return graph

    def follow_floats(self, floats: Sequence[float]) -> None:
        """Take those that differ as arguments from now on, so that a value read from a weight costs no compilation."""
        pairs = enumerate(zip(self.trace.floats, floats, strict=True))
        changed = {at for at, (old, new) in pairs if old != new and (old == old or new == new)} - self.lifted
        if changed:
            self.lifted |= changed
            self._staged.clear()
            self._graph = self._analysed()

    def staged(self, optimizations: Optimizations) -> StagedGraph:
        if optimizations not in self._staged:
            graph = self._graph or self._analysed()
            self._graph = None  # the passes change it
            self._staged[optimizations] = StagedGraph(optimize(graph, optimizations), optimizations)
        return self._staged[optimizations]

    def sizes_of(self, shapes: Sequence[Sequence[int]]) -> Sizes | None:
        """The symbols' values for inputs of these shapes; None if they don't fit."""
        sizes: Sizes = [None] * len(self.trace.symbols)
        for shape, expected in zip(shapes, self._shapes, strict=True):
            if shape == expected:
                continue
            for length, size in zip(shape, expected, strict=True):
                if isinstance(size, Size) and sizes[size.symbols[0]] is None:
                    sizes[size.symbols[0]] = length
                if length != evaluate(size, sizes):
                    return None
        return sizes

    def _key(self, state: Hashable, sizes: Sequence[int]) -> Hashable:
        """A range holds for one order of the sizes, since Python may compare two of them."""
        order = [(a > b) - (a < b) for a, b in itertools.combinations(itertools.compress(sizes, self.ranged), 2)]
        return state, *order, *(size for size, ranged in zip(sizes, self.ranged, strict=True) if not ranged)

    def verified_range(self, state: Hashable, sizes: Sequence[int]) -> Range | None:
        """Where the user's Python has been seen to give this trace, with the model in that state."""
        return self._verified.get(self._key(state, sizes))

    def is_verified(self, state: Hashable, sizes: Sequence[int]) -> bool:
        known = self._verified.get(self._key(state, sizes))
        return known is not None and known.covers(sizes)

    def add_verified(self, state: Hashable, sizes: Sequence[int], rejected: Collection[Sequence[int]] = ()) -> None:
        """The range grows to take them in; or starts anew, if it would then cover `rejected` sizes."""
        key = self._key(state, sizes)
        alone = Range(list(sizes), list(sizes))
        known = self._verified.pop(key, alone)
        grown = Range(list(map(min, known.low, sizes)), list(map(max, known.high, sizes)))
        sound = not any(grown.covers(other) and self._key(state, other) == key for other in rejected)
        self._verified[key] = grown if sound else alone
        if len(self._verified) > _MOST_RANGES:
            del self._verified[next(iter(self._verified))]

    def computes(self, other: Trace) -> Sizes | None:
        """The sizes at which this is `other` but for views and copies, as torch takes others for a single row."""
        shapes = [results[0].shape for step, _, _, results in other.calls(other.floats) if step.op is INPUT]
        sizes = self.sizes_of(shapes)
        if sizes is None or self.dynamic or self.lifted or not sizes:
            return None
        roles = [given.role for given in self.inputs]
        return (
            sizes if _outline(build_graph(self.trace.at(sizes), roles)) == _outline(build_graph(other, roles)) else None
        )


def _outline(graph: fx.Graph) -> list[Any]:
    numbers = {node: (number,) for number, node in enumerate(graph.nodes)}
    return [
        meta_of(node)[:3]
        if node.op == "placeholder"
        else (node.target, fx.map_arg((node.args, node.kwargs), numbers.get))
        for node in graph.nodes
    ]
