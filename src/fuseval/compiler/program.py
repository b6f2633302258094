"""A graph as Python functions, one for each stage, and those functions with one pass's weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..ops.nn.row_program import saved_registers
from . import guards
from .agreement import TOLERANCES
from .fusion.regions import RowProgram
from .internals import aten, direct_call
from .nodes import Role, allocates, is_tensor, meta_of, name_of, shape_of, stage
from .passes import Optimizations
from .passes.hoisting import STEP
from .pausing import stand_ins
from .sizes import Size, evaluate, is_static
from .tracing.tracer import Recording
from .triton import SIZE, START

_VIEWS = {"reshape", "permute", "expand", "slice", "select"}
_TIME_TABLE_BYTES = 4 << 20  # of its largest column
_FLOATS_APART = 4  # of the step sizes in memory. Triton compiles a kernel anew for an address of another alignment
# Methods are called in a third of an op's time.
_METHODS = {
    aten.reshape.default: Tensor.reshape,
    aten.permute.default: Tensor.permute,
    aten.expand.default: Tensor.expand,
    aten.select.int: Tensor.select,
    aten.index_select.default: Tensor.index_select,
    aten.add.Tensor: Tensor.add,
    aten.mul.Tensor: Tensor.mul,
    aten.cat.default: torch.cat,
}

Sizes = list[Any]  # a value for each symbol; None for one that the running call has yet to tell
Tensors = Sequence[Tensor]


class Paused(NamedTuple):
    """A run that has reached its pause. It may still read its inputs and its `tensors`."""

    tensors: Tensors
    resume: Callable[[Tensors], Tensors]  # from the answers to the call's results, any number of times


class Stage:
    """The nodes of one role, as `function(sizes, *sources)`."""

    def __init__(self, nodes: Sequence[fx.Node], results: Sequence[fx.Node], inductor: bool = False) -> None:
        self.nodes = nodes
        self.results = results
        own = set(nodes)
        needed = [source for node in nodes for source in node.all_input_nodes] + list(results)
        self.sources = sorted(dict.fromkeys(n for n in needed if n not in own), key=lambda n: -stage(n))
        self.function = _generated(self.sources, nodes, results, traceable=inductor)
        if inductor:
            self.function = torch.compile(self.function, options={"freezing": False})

    def run(self, values: dict[fx.Node, Any], sizes: Sizes) -> Sequence[Any]:
        return self.function(sizes, *map(values.__getitem__, self.sources))

    def extend(self, values: dict[fx.Node, Any], sizes: Sizes) -> dict[fx.Node, Any]:
        return values | dict(zip(self.results, self.run(values, sizes), strict=True))


def _generated(
    sources: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node], traceable: bool
) -> Callable[..., Any]:
    constants: dict[str, Any] = {}

    def code(value: Any) -> str:
        if isinstance(value, fx.Node):
            return f"v_{value.name}"
        if isinstance(value, list | tuple):
            return f"({''.join(f'{code(item)}, ' for item in value)})"
        if value is None or value is guards.SIZES or type(value) in (int, bool, Size):
            return repr(value)
        constants[f"c{len(constants)}"] = value
        return f"c{len(constants) - 1}"

    last_use = {source: node for node in nodes for source in node.all_input_nodes if source not in results}
    lines = [f"def stage(n, {', '.join(map(code, sources))}):"]
    for node in nodes:
        target = node.target if traceable else _METHODS.get(node.target) or direct_call(node.target)
        arguments = [*map(code, node.args), *(f"{name}={code(value)}" for name, value in node.kwargs.items())]
        lines.append(f"    {code(node)} = {code(target)}({', '.join(arguments)})")
        if done := [source for source in node.all_input_nodes if last_use.get(source) is node]:
            lines.append(f"    del {', '.join(map(code, done))}")
    lines.append(f"    return {code(results)}")
    exec(compile("\n".join(lines), "<fuseval stage>", "exec"), constants)
    return constants["stage"]


class StagedGraph:
    """An optimized graph, cut into a stage for each role. It holds no weights."""

    def __init__(self, graph: fx.Graph, optimizations: Optimizations) -> None:
        self.optimizations = optimizations
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self.inputs = [node for node in placeholders if node.name.startswith("input")]
        self.weights = [node for node in placeholders if node.name.startswith("weight")]
        self.floats = {node: int(node.name.partition("_")[2]) for node in placeholders if node.name.startswith("float")}
        self.step = next((node for node in placeholders if node.name == STEP), None)
        self.takes_steps = [node for name in (START, SIZE) for node in placeholders if node.name == name]
        calls = [node for node in graph.nodes if node.op == "call_function"]
        (output,) = (node for node in graph.nodes if node.op == "output")
        self.stages: dict[Role, Stage] = {}
        for role in (Role.WEIGHTS, Role.CONTEXT, Role.TIME):
            nodes = [node for node in calls if stage(node) == role]
            self.stages[role] = Stage(nodes, [n for n in nodes if any(stage(user) != role for user in n.users)])
        nodes = [node for node in calls if stage(node) == Role.STATE]
        self.stages[Role.STATE] = Stage(nodes, list(output.args[0]), optimizations.inductor)
        self.step_nodes = nodes  # what runs in each call
        self.names = list(map(name_of, nodes))
        self.winograd = any(node.meta.get("winograd") for node in calls)
        self.fresh = _fresh(self.stages[Role.STATE].results)
        self.custom = any(getattr(node.target, "namespace", "aten") != "aten" for node in calls)
        self.uses_host = any(_is_on_the_host(node) for node in (*self.inputs, *calls) if node.users)
        self.pools_rows = any(map(_pools_rows, calls))

    @functools.cached_property
    def halves(self) -> tuple[Stage, fx.Node, Stage]:
        """The step before its pause, that node, and the step after it."""
        nodes = self.step_nodes
        at = next(at for at, node in enumerate(nodes) if node.target is stand_ins)
        after = Stage(nodes[at + 1 :], self.stages[Role.STATE].results)
        needed = {*after.sources, *nodes[at].all_input_nodes}
        return Stage(nodes[:at], [node for node in nodes[:at] if node in needed]), nodes[at], after

    def tensor_bytes(self, role: Role, sizes: Sequence[int]) -> list[int]:
        """The size of each tensor that a stage makes, views aside."""
        nodes = [node for node in self.stages[role].nodes if is_tensor(node) and name_of(node) not in _VIEWS]
        return [math.prod(evaluate(size, sizes) for size in shape_of(n)) * meta_of(n).dtype.itemsize for n in nodes]

    def saved_rows(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """For each size that row programs run over: the rows, and the bytes that the programs pass on for each."""
        saved: list[Any] = [node.args for node in self.step_nodes if node.target is saved_registers]
        return [(evaluate(rows, sizes), slots * dtype.itemsize) for rows, slots, dtype in saved]


def _is_on_the_host(node: fx.Node) -> bool:
    """Or reads a tensor there. A GPU's kernel takes a scalar that follows from the weights as a plain number."""
    tensors = [value for value in (node, *node.all_input_nodes) if is_tensor(value)]
    return any(meta_of(x).device.type == "cpu" and (shape_of(x) or stage(x) != Role.WEIGHTS) for x in tensors)


def _pools_rows(node: fx.Node) -> bool:
    """Whether it sums up computed rows. `h.sum() * 0` leaves rows independent, but spreads a NaN among them."""
    computed = [source for source in node.all_input_nodes if source.op != "placeholder" and is_tensor(source)]
    return is_tensor(node) and is_static(shape_of(node)) and not all(is_static(shape_of(x)) for x in computed)


def _fresh(results: Sequence[fx.Node]) -> list[bool]:
    """For each result, whether the step is sure to make it anew, with memory that no other result has."""
    owners = []
    for node in results:
        while name_of(node) in ("reshape", "permute"):
            node = node.args[0]  # type: ignore[assignment]
        owners.append(node)
    return [stage(n) == Role.STATE and _allocates(n) and owners.count(n) == 1 for n in owners]


def _allocates(node: Any) -> bool:
    if name_of(node) == "getitem":
        return isinstance(node.args[0].target, RowProgram)
    return allocates(node)


class Program:
    """A staged graph with one pass's weights. It may be called from several threads."""

    def __init__(self, graph: StagedGraph, recording: Recording) -> None:
        self.graph = graph
        values: dict[fx.Node, Any] = {node: recording.trace.floats[at] for node, at in graph.floats.items()}
        values |= {node: weight.detach() for node, weight in zip(graph.weights, recording.weights, strict=True)}
        self._weights = graph.stages[Role.WEIGHTS].extend(values, [])
        self._step = graph.stages[Role.STATE]
        self.columns: dict[Any, Tensor] = {}  # of times and step sizes, which a CUDA graph goes on reading
        self._first_table: tuple[Sequence[float], dict[fx.Node, Any]] | None = None

    def __call__(self, inputs: Sequence[Tensor], sizes: Sizes) -> Sequence[Tensor]:
        """For a call with no time. It fills in the `sizes` that depend on values."""
        return self._step.run(self._context(inputs, sizes), sizes)

    def _context(self, inputs: Tensors, sizes: Sizes) -> dict[fx.Node, Any]:
        values = self._weights | dict(zip(self.graph.inputs, inputs, strict=True))
        return self.graph.stages[Role.CONTEXT].extend(values, sizes)

    def until_the_pause(self, inputs: Tensors, sizes: Sizes) -> Paused:
        before, pause, after = self.graph.halves
        values = before.extend(self._context(inputs, sizes), sizes)
        handed: Any = pause.args[0]
        return Paused([values[node] for node in handed], lambda answers: after.run(values | {pause: answers}, sizes))

    def tolerance(self, of_the_trace: float) -> float:
        """How far it may be from the call that was traced."""
        return TOLERANCES[torch.bfloat16] if self.graph.optimizations.bfloat16 else of_the_trace

    def solver(
        self, context: Sequence[Tensor], times: Sequence[float], sizes: Sizes, step_sizes: Sequence[float] = ()
    ) -> Callable[..., Tensor]:
        """For a call on a state, a time and a context: that call as a function of the state and a step's number.

        If the graph `takes_steps`, `advance=True` makes it return the state plus that step's size times the result.
        """
        graph = self.graph
        state, time, *others = graph.inputs
        values = self._weights | dict(zip(others, context, strict=True))
        values = graph.stages[Role.CONTEXT].extend(values, sizes)
        sources = self._step.sources
        varying = [(at, source) for at, source in enumerate(sources) if source in (state, time, graph.step)]
        stepping = self._stepping(step_sizes) if graph.takes_steps else None
        block = self._times_per_table(len(times))
        arguments: list[Any] = []
        start = -block

        def call(x: Tensor, step: int, advance: bool = False) -> Tensor:
            nonlocal arguments, start
            if not start <= step < start + block:
                start = step - step % block
                arguments = list(map((values | self._table(times, start, block)).get, sources))
            for at, source in varying:
                if source is time:
                    arguments[at] = x.new_full([len(x), *shape_of(time)[1:]], times[step])
                else:
                    arguments[at] = x if source is state else step - start
            if stepping:
                stepping(arguments, x, step if advance else None)
            return self._step.function(sizes, *arguments)[0]

        return call

    def _stepping(self, step_sizes: Sequence[float]) -> Callable[[list[Any], Tensor, int | None], None]:
        """A function that fills in `start + size * velocity` for a step; without one, as `0 + 1 * velocity`."""
        start, size = map(self._step.sources.index, self.graph.takes_steps)
        meta = meta_of(self.graph.takes_steps[0])
        spaced = tuple(value for value in (*step_sizes, 1.0) for _ in range(_FLOATS_APART))
        column = self.columns[SIZE] = _column(spaced, meta.dtype, meta.device)
        zeros: list[Tensor] = []

        def fill(arguments: list[Any], x: Tensor, step: int | None) -> None:
            if step is None and not zeros:
                zeros.append(x.new_zeros(x.shape))
            arguments[start] = zeros[0] if step is None else x
            arguments[size] = column[_FLOATS_APART * (len(step_sizes) if step is None else step)]

        return fill

    def _times_per_table(self, times: int) -> int:
        if self.graph.step is None:
            return times
        return max(1, _TIME_TABLE_BYTES // max(self.graph.tensor_bytes(Role.TIME, [1]), default=1))

    def _table(self, times: Sequence[float], start: int, block: int) -> dict[fx.Node, Any]:
        """The time stage for a block of steps. The first, which is usually all, is kept."""
        if self.graph.step is None:
            return {}
        if not start and self._first_table and self._first_table[0] is times:
            return self._first_table[1]
        node = self.graph.inputs[1]
        meta = meta_of(node)
        column = _column(tuple(times[start : start + block]), meta.dtype, meta.device).view(-1, *meta.shape[1:])
        self.columns[start] = column
        table = self.graph.stages[Role.TIME].extend(self._weights | {node: column}, [len(column)])
        if not start:
            self._first_table = times, table
        return table


def _column(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if len(set(values)) == 1:  # a copy would make the host wait
        return torch.full((len(values),), values[0], dtype=dtype, device=device)
    return _copied(values, dtype, device)


@functools.lru_cache(64)
def _copied(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, so that a CUDA graph's capture needs no copy from the host."""
    return torch.tensor(values, dtype=dtype, device=device)
