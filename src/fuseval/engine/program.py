"""Replays a recorded call, with the work that does not change hoisted out of the loop.

A call is recorded anew in every pass, so a program always holds the model's present weights,
attributes and hooks. Only the code generated for it is reused, while the recording stays the same.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from . import rewrite
from .internals import inductor
from .job import Blocked, Outputs, discrepancy
from .source import delivered
from .tape import Role, Slot, Tape
from .watch import tensors_in

_TIME_TABLE_BYTES = 4 << 20


class Stage:
    """The nodes of one role, as a function of the values that they take from outside."""

    def __init__(self, nodes: list[fx.Node], results: list[fx.Node]) -> None:
        own, graph = set(nodes), fx.Graph()
        needed = [source for node in nodes for source in node.all_input_nodes] + results
        self.sources = sorted(dict.fromkeys(n for n in needed if n not in own), key=lambda n: -rewrite.stage(n))
        self.results = results
        copies = {source: graph.placeholder(source.name) for source in self.sources}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))
        self.module = fx.GraphModule(torch.nn.Module(), graph)
        self.function: Callable[..., Any] = self.module.forward

    def extend(self, values: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
        return values | dict(zip(self.results, self.function(*(values[n] for n in self.sources)), strict=True))


class Code:
    """A tape as an FX graph, rewritten and cut into a stage per role."""

    def __init__(self, tape: Tape, outputs: list[Slot], kernels: bool, compiled: bool) -> None:
        self.steps, self.outputs, self.compiled = tape.steps, outputs, compiled
        graph = fx.Graph()
        self.nodes: dict[Slot, fx.Node] = {}

        def name(slot: Any, node: fx.Node) -> None:
            if isinstance(slot, Slot):
                # A value that is overwritten later has to be made afresh in every call.
                volatile = slot.number <= tape.last_write.get(slot.base, 0)
                node.meta.update(slot=slot, volatile=volatile, role=Role.STATE if volatile else Role.WEIGHTS)
                self.nodes.setdefault(slot, node)

        def resolve(value: Any) -> Any:
            return self.nodes[value] if isinstance(value, Slot) else value

        for slot in [*tape.inputs, *tape.weights]:
            name(slot, graph.placeholder(f"input_{slot.number}"))
            self.nodes[slot].meta["role"] = slot.role
        for step in tape.steps:
            node = graph.call_function(step.op, *fx.node.map_aggregate((tuple(step.args), step.kwargs), resolve))
            name(step.result, node)
            for position, slot in enumerate(step.result if isinstance(step.result, list) else ()):
                name(slot, graph.call_function(operator.getitem, (node, position)))
                node.meta["role"] = node.meta.get("role", 0) | node.next.meta.get("role", 0)
        output = graph.output([self.nodes[slot] for slot in outputs])
        rewrite.optimise(graph, kernels, compiled)

        self.stages = {}
        for role in (Role.WEIGHTS, Role.CONTEXT, Role.TIME, Role.STATE):
            nodes = [n for n in graph.nodes if n.op == "call_function" and rewrite.stage(n) == role]
            results = [n for n in nodes if any(user is output or rewrite.stage(user) != role for user in n.users)]
            self.stages[role] = Stage(nodes, list(output.args[0]) if role == Role.STATE else results)  # type: ignore[arg-type]


class Program:
    """`Code` with one pass's weights. `given` may be called from several threads."""

    def __init__(self, code: Code, tape: Tape, names: list[str], times: Sequence[float], device: torch.device) -> None:
        self.code, self.names, self.device = code, names, device
        self.inputs = {role: [code.nodes[slot] for slot in tape.inputs if slot.role == role] for role in code.stages}
        self.step = code.stages[Role.STATE]
        self.by_role = {role: [n for n in self.step.sources if rewrite.stage(n) == role] for role in code.stages}
        self.weights = code.stages[Role.WEIGHTS].extend({code.nodes[s]: w.detach() for s, w in tape.weights.items()})
        self.table = self._tabulate(sorted(set(times))) if self.by_role[Role.TIME] else {}

    def _at(self, times: Sequence[float]) -> list[Tensor]:
        """What the step takes from the time stage, with these times in the rows; the last fills the rest."""
        (node,) = self.inputs[Role.TIME]
        slot = node.meta["slot"]
        t = torch.full(slot.shape, times[-1], dtype=slot.dtype, device=self.device)
        if len(times) > 1:
            t.view(-1)[: len(times)] = delivered(torch.tensor(times, dtype=slot.dtype), self.device)
        values = self.code.stages[Role.TIME].extend(self.weights | {node: t})
        return [values[n] for n in self.by_role[Role.TIME]]

    def _tabulate(self, times: list[float]) -> dict[float, list[Tensor]]:
        """Compute the time stage for all times at once, a time per row. Empty if it doesn't work row by row."""
        rows, last = self.inputs[Role.TIME][0].meta["slot"].shape[0], self._at(times[-1:])
        if any(v.shape[:1] != (rows,) for v in last) or len(times) * sum(v[0].nbytes for v in last) > _TIME_TABLE_BYTES:
            return {}
        table, times = {}, times[::-1]
        for first in range(0, len(times), rows):
            some = times[first : first + rows]
            columns = [v[: len(some), None].clone().expand(len(some), *v.shape).unbind() for v in self._at(some)]
            table.update(zip(some, map(list, zip(*columns, strict=True)), strict=True))
        for time, expected in ((times[0], last), (times[:rows][-1], self._at(times[:rows][-1:]))):
            if discrepancy(*({str(i): v for i, v in enumerate(vs)} for vs in (table[time], expected))) > 1e-6:
                return {}
        return table

    def given(self, context: Sequence[Tensor]) -> Callable[[Sequence[Tensor], float], Outputs]:
        """The call as a function of its state and its time."""
        values = self.code.stages[Role.CONTEXT].extend(self.weights | dict(zip(self.inputs[Role.CONTEXT], context, strict=True)))
        fixed = [values[n] for role in (Role.CONTEXT, Role.WEIGHTS) for n in self.by_role[role]]
        used = [self.inputs[Role.STATE].index(n) for n in self.by_role[Role.STATE]]
        timed = bool(self.by_role[Role.TIME])

        def call(state: Sequence[Tensor], time: float) -> Outputs:
            hoisted = self.table.get(time) or self._at([time]) if timed else ()
            return dict(zip(self.names, self.step.function(*[state[i] for i in used], *hoisted, *fixed), strict=True))

        return call


@dataclass
class Tracer:
    """Turns a call into a `Program` that has been seen to give the call's result."""

    device: torch.device
    around: Callable[[], Any]  # the context of the model's own calls
    kernels: bool
    compile_threads: int  # 0: don't compile
    tolerance: float
    floor: float
    codes: dict[Any, Code] = field(default_factory=dict)  # kept by the engine between passes

    def __call__(
        self,
        function: Callable[[], Outputs],
        state: Sequence[Tensor],
        context: Sequence[Tensor] = (),
        t: Tensor | None = None,
        times: Sequence[float] = (0.0,),
        compare: Callable[[Outputs], Outputs] = dict,
    ) -> Program:
        """Record `function()`, which reads these inputs. `t` holds `times[0]` for each row.

        `compare` picks the part of the outputs that has to agree.
        """
        inputs = [(v, Role.STATE) for v in state] + [(v, Role.CONTEXT) for v in context]
        tape = Tape(inputs if t is None else [*inputs, (t, Role.TIME)])
        with self.around(), tape.recording():
            expected = function()
        outputs = [tape.slot(value) for value in expected.values()]
        if tape.objection or tape.untraceable:
            raise Blocked(tape.objection or tape.untraceable)

        key = self.kernels, self.compile_threads, tuple(tape.inputs)
        code = self.codes.get(key)
        fresh = code is None or code.steps != tape.steps or code.outputs != outputs
        if code is None or fresh:
            code = Code(tape, outputs, self.kernels, bool(self.compile_threads))
        with torch.no_grad():
            program = Program(code, tape, list(expected), times, self.device)
            if fresh and code.compiled:
                step = program.step

                def compile_first(*example: Any) -> Any:
                    step.function = inductor(step.module, list(tensors_in(example)), self.compile_threads)
                    return step.function(*example)

                step.function = compile_first
            got = program.given(context)(state, times[0])
        if (gap := discrepancy(compare(got), compare(expected), self.floor)) > self.tolerance:
            raise Blocked(f"the traced call differs from the model's by {gap:.1e}")
        self.codes[key] = code
        return program
