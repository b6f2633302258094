"""Replays a recorded call, with the work that does not change hoisted out of the loop.

A recording is reused only while the model's fingerprint stays the same, and takes its weights from
that fingerprint in every pass. So a program always follows the present weights, attributes and hooks.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from . import rewrite
from .fusion import fused
from .internals import inductor
from .job import Blocked, Outputs, Unfit, discrepancy
from .plan import Plan
from .source import delivered
from .tape import COUNTING, Role, Slot, Tape
from .watch import Fingerprint, tensors_in

_TIME_TABLE_BYTES = 4 << 20


@fx.node.has_side_effect
def _expect(value: float, recorded: float) -> None:
    """The recording holds only for rows that give the host the same value."""
    if value != recorded:
        raise Unfit("the model reads a value on the host, and it varies")


class Stage:
    """The nodes of one role, as a function of the values that they take from outside."""

    def __init__(self, nodes: list[fx.Node], results: list[fx.Node], row_counts: Sequence[int] = ()) -> None:
        own, graph = set(nodes), fx.Graph()
        needed = [source for node in nodes for source in node.all_input_nodes] + results
        self.sources = sorted(dict.fromkeys(n for n in needed if n not in own), key=lambda n: -rewrite.stage(n))
        self.nodes, self.results = nodes, results
        copies = {source: graph.placeholder(source.name) for source in self.sources}
        for source, placeholder in copies.items():
            placeholder.meta.update(source.meta)
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))
        self.module = fx.GraphModule(torch.nn.Module(), fused(graph, row_counts) if row_counts else graph)
        self.function: Callable[..., Any] = self.module.forward

    def extend(self, values: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
        return values | dict(zip(self.results, self.function(*(values[n] for n in self.sources)), strict=True))


class Code:
    """A tape as an FX graph, rewritten and cut into a stage per role."""

    def __init__(self, tape: Tape, outputs: dict[str, Slot], plan: Plan, row_counts: Sequence[int]) -> None:
        self.steps, self.outputs, self.inputs = tape.steps, outputs, tape.inputs
        self.witness: Any = None  # the fingerprint of the model that was last recorded
        self.weights: dict[Slot, Tensor | int] = {}  # a constant, or a position among that fingerprint's tensors
        graph, (steps, last_write) = fx.Graph(), tape.without_simple_writes()
        self.nodes: dict[Slot, fx.Node] = {}

        def name(slot: Any, node: fx.Node) -> None:
            if isinstance(slot, Slot):
                # A value that is overwritten later has to be made afresh in every call.
                volatile = slot.number <= last_write.get(slot.base, 0)
                node.meta.update(slot=slot, volatile=volatile, role=Role.STATE if volatile else Role.WEIGHTS)
                self.nodes.setdefault(slot, node)

        def resolve(value: Any) -> Any:
            return self.nodes[value] if isinstance(value, Slot) else value

        for slot in [*tape.inputs, *tape.weights]:
            name(slot, graph.placeholder(f"input_{slot.number}"))
            self.nodes[slot].meta["role"] = slot.role
        for step in steps:
            node = graph.call_function(step.op, *fx.node.map_aggregate((tuple(step.args), step.kwargs), resolve))
            name(step.result, node)
            if torch.Tag.data_dependent_output in step.op.tags:
                graph.call_function(_expect, (node, step.result)).meta["role"] = Role.STATE
            if step.op in COUNTING:
                length = graph.call_function(len, (node,))
                graph.call_function(_expect, (length, step.result.shape[0])).meta["role"] = Role.STATE
            for position, slot in enumerate(step.result if isinstance(step.result, list) else ()):
                name(slot, graph.call_function(operator.getitem, (node, position)))
                node.meta["role"] = node.meta.get("role", 0) | node.next.meta.get("role", 0)
        output = graph.output([self.nodes[slot] for slot in outputs.values()])
        rewrite.optimise(graph, plan)

        self.stages: dict[Role, Stage] = {}
        for role in (Role.WEIGHTS, Role.CONTEXT, Role.TIME, Role.STATE):
            nodes = [n for n in graph.nodes if n.op == "call_function" and rewrite.stage(n) == role]
            results = [n for n in nodes if any(user is output or rewrite.stage(user) != role for user in n.users)]
            if role == Role.STATE:
                self.stages[role] = Stage(nodes, [*output.args[0]], row_counts if plan.fused else ())
            else:
                self.stages[role] = Stage(nodes, results)


class Program:
    """`Code` with one pass's weights. `given` may be called from several threads."""

    def __init__(self, code: Code, weights: dict[Slot, Tensor], times: Sequence[float], device: torch.device) -> None:
        self.code, self.names, self.device = code, list(code.outputs), device
        self.inputs = {role: [code.nodes[slot] for slot in code.inputs if slot.role == role] for role in code.stages}
        self.step = code.stages[Role.STATE]
        self.by_role = {role: [n for n in self.step.sources if rewrite.stage(n) == role] for role in code.stages}
        self.used = [self.inputs[Role.STATE].index(n) for n in self.by_role[Role.STATE]]  # the other state is not read
        self.weights = code.stages[Role.WEIGHTS].extend({code.nodes[s]: w.detach() for s, w in weights.items()})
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
        shapes = [node.meta["slot"].shape for node in self.code.stages[Role.TIME].nodes if "slot" in node.meta]
        if any(shape[:1] != (rows,) for shape in shapes) or not all(isinstance(value, Tensor) for value in last):
            return {}
        if len(times) * sum(value[0].nbytes for value in last) > _TIME_TABLE_BYTES:
            return {}
        table: dict[float, list[Tensor]] = {}
        times = times[::-1]
        for first in range(0, len(times), rows):
            some = times[first : first + rows]
            columns = [v[: len(some), None].clone().expand(len(some), *v.shape).unbind() for v in self._at(some)]
            table.update(zip(some, map(list, zip(*columns, strict=True)), strict=True))
        for time, expected in ((times[0], last), (times[:rows][-1], self._at(times[:rows][-1:]))):
            if any(discrepancy({"": a}, {"": b}) > 1e-6 for a, b in zip(table[time], expected, strict=True)):
                return {}
        return table

    def given(self, context: Sequence[Tensor]) -> Callable[[Sequence[Tensor], float], Outputs]:
        """The call as a function of its state and its time."""
        values = self.code.stages[Role.CONTEXT].extend(
            self.weights | dict(zip(self.inputs[Role.CONTEXT], context, strict=True))
        )
        fixed = [values[n] for role in (Role.CONTEXT, Role.WEIGHTS) for n in self.by_role[role]]
        used, timed = self.used, bool(self.by_role[Role.TIME])

        def call(state: Sequence[Tensor], time: float) -> Outputs:
            hoisted = self.table.get(time) or self._at([time]) if timed else ()
            return dict(zip(self.names, self.step.function(*[state[i] for i in used], *hoisted, *fixed), strict=True))

        return call


@dataclass
class Tracer:
    """Turns a call into a `Program` that has been seen to give the call's result."""

    device: torch.device
    around: Callable[[], Any]  # the context of the model's own calls
    plan: Plan
    threads: int  # for compiled code
    tolerance: float
    error_scale: Callable[[str, float], float]  # as the job's
    seen: Fingerprint  # of the model in this pass
    codes: dict[Any, Code]  # kept by the engine between passes

    def __call__(
        self,
        function: Callable[[], Outputs],
        state: Sequence[Tensor],
        context: Sequence[Tensor] = (),
        t: Tensor | None = None,
        times: Sequence[float] = (0.0,),
        row_counts: Sequence[int] = (),
        compare: Callable[[Outputs], Outputs] = dict,
    ) -> Program:
        """Record `function()`, which reads these inputs. `t` holds `times[0]` for each row.

        `row_counts` are the sizes along which work can be fused. `compare` picks the outputs that must agree.
        """
        by_role = {Role.STATE: state, Role.CONTEXT: context, Role.TIME: () if t is None else [t]}
        tape, plan = Tape([(value, role) for role, values in by_role.items() for value in values]), self.plan
        key = plan.kernels, plan.fused, plan.bf16, plan.compiled and self.threads, tuple(tape.inputs)
        code, witness = self.codes.get(key), (self.seen.ops, self.seen.details)
        if code is not None and code.witness == witness:
            outside = list(self.seen.outside.values())
            weights = {slot: outside[w] if isinstance(w, int) else w for slot, w in code.weights.items()}
            with torch.no_grad():
                return Program(code, weights, times, self.device)

        with self.around(), tape.watching():
            expected = function()
        outputs = {name: tape.slot(value) for name, value in expected.items()}
        if code is None or code.steps != tape.steps or code.outputs != outputs:
            code = Code(tape, outputs, plan, row_counts)
            if plan.compiled:
                _compile_at_first_call(code.stages[Role.STATE], self.threads)
        with torch.no_grad():
            program = Program(code, tape.weights, times, self.device)
            got = program.given(context)(state, times[0])
        if (gap := discrepancy(compare(got), compare(expected), self.error_scale)) > self.tolerance:
            raise Blocked(f"the traced call differs from the model's by {gap:.1e}")

        position = {identity: number for number, identity in enumerate(self.seen.outside)}
        sources = {s: w if s in tape.constants else position.get(id(w)) for s, w in tape.weights.items()}
        code.weights = {slot: source for slot, source in sources.items() if source is not None}
        code.witness, self.codes[key] = witness if len(code.weights) == len(sources) else None, code
        return program


def _compile_at_first_call(step: Stage, threads: int) -> None:
    def first_call(*example: Any) -> Any:
        step.function = inductor(step.module, list(tensors_in(example)), threads)
        return step.function(*example)

    step.function = first_call
