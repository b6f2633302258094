"""How the batches of one layout are run in one pass."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..compiler import Bound, CompiledCall, GuardFailure, LazyInit, ModelError, Unsupported
from ..compiler.agreement import discrepancy
from ..compiler.analyses.rows import MOST_ROWS
from ..compiler.program import Program, Sizes, Tensors
from ..ops.devices import spare_memory
from .cache import Entry
from .explanation import Section, optimizations_of
from .graphs import REPLAYED, SMALL_TENSOR_BYTES, Graphs, mean_tensor_bytes, why_no_graphs
from .options import Options
from .plan import CALLS_PER_TRACE, SPARE_FAILURES, Plan, Scope, chunk_cost, device_budget, is_short
from .planner import Earlier, Planner, has_symbols, serves_real_batches, without
from .witness import WeightWitness
from .workload import Batch, Outputs, Watch, Workload


class _SetUp(Exception):
    """The model has filled its caches, and the rest of its first batch can be left to the plan."""


class _TooManyTraces(Exception):
    """The pass is too short to repay the trace of another whole batch."""


class Route[B: Batch]:
    """`call` is the compiled call, for as long as the plan is to use it."""

    def __init__(
        self, workload: Workload[B], options: Options, entry: Entry, first: B, earlier: Earlier | None
    ) -> None:
        self.workload = workload
        self.options = options
        self.entry = entry
        self.earlier = earlier  # replaced by this pass's, once it has looked
        self.first = first.calls()[0]
        self.plan = entry.plan or Plan(Scope.NOTHING, bf16=options.bf16)
        self.call: CompiledCall | None = None
        self.before_the_loader: CompiledCall | None = None  # it serves the batches read before the model changed
        self.section = Section(Scope.NOTHING)
        self._unchecked: tuple[Bound, Outputs] | None = None  # and what it has to give for the first batch
        self._witness: WeightWitness | None = None
        self._costs: dict[Bound, int] = {}
        self._graphs: Graphs | None = None  # of the first program
        self._most_replayed = math.inf  # the cost of a call, past which its kernels outlast their launches
        self._shrunk: set[int] = set()
        self._affordable_traces = math.inf  # of whole batches
        self._successes = 0
        self._failures = 0
        if entry.budget is None and workload.device.type != "cpu":
            entry.budget = device_budget(spare_memory(workload.device))

    def open(self, batches: float, plain: Callable[[Watch | None], Outputs]) -> Outputs | None:
        """Take up the plan, or make one. If that takes a plain run of the first batch, its results may be returned."""
        if self.entry.plan is None and self._is_short(batches):
            self.plan = replace(self.plan, reason="the pass is too short to repay the checks")
            return None
        self._affordable_traces = max(1, batches * self.workload.calls_per_batch / CALLS_PER_TRACE)
        try:
            self._look()
        except LazyInit:
            with contextlib.suppress(_SetUp):
                return self._after_a_real_batch(plain(None if self.options.bf16 else self._after_a_real_call))
        except Unsupported as refusal:
            self.step_down(str(refusal), for_good=not isinstance(refusal, ModelError))
        return None

    def _is_short(self, batches: float) -> bool:
        if (
            self.options.compile
            or self.options.graphs
            or self.options.bf16
            or torch.are_deterministic_algorithms_enabled()
        ):
            return False
        values = sum(tensor.numel() for tensor in self.first.tensors())
        return is_short(batches * self.workload.calls_per_batch, values)

    def _look(self) -> None:
        if self.entry.plan is not None and self.entry.plan.scope is not Scope.CALL:
            return
        planner = Planner(self.workload, self.first, self.entry, self.earlier)
        self.earlier = None
        if not self.options.tune:
            self.plan = self.entry.settle(
                Plan(Scope.NOTHING, "tune=False", bf16=True, deviation=planner.deviation_of_bf16())
            )
        elif self.entry.plan is None:
            plan, self.call = planner.first_plan(self.options.bf16, self.options.compile)
            self.plan = self.entry.settle(plan)
        elif found := planner.look_by_first_batch(self.entry.plan):
            self.call, expected = found
            self._unchecked = self.call.bound[0], expected
        else:
            self.plan, self.call = planner.look(self.entry.plan)
        if self.call and not has_symbols(self.call.bound[0].variant):
            self._affordable_traces -= 1
        if self.call and (look := self.call.first_look()):
            self.earlier = Earlier(planner.state, look)
        self.entry.turn += 1

    def _after_a_real_call(self, tensors: Tensors, expected: Tensors) -> None:
        """Stop a plain solve if its first step has set the model up, and the program gives that step's result too."""
        with contextlib.suppress(Unsupported):
            self._look()
            if self.call is not None:
                got, bound = self.call(*tensors)
                if discrepancy(got, expected) <= bound.tolerance:
                    raise _SetUp
        self.call = None

    def _after_a_real_batch(self, outputs: Outputs) -> Outputs | None:
        """A model that sets itself up on its first batch may then be stateless.

        If that batch comes out the same when it is run again, it is left to the plan, so that this pass gives the same
        bits as the next.
        """
        try:
            self._look()
            if self.call is None:
                return outputs
            again = self.workload.compiled(self.call.select(self.tensors(self.first))[0], self.first, self.first, None)[
                0
            ]
        except Unsupported as refusal:
            self.step_down(str(refusal))
            return outputs
        shared = [outputs[name][: len(value)] for name, value in again.items()]
        agrees = discrepancy(list(again.values()), shared) <= self.call.bound[0].tolerance
        return None if agrees else outputs

    def accepts(self, bound: Bound | None, outputs: Outputs | None) -> bool:
        """Whether a group's results may be used. If not, the user's code has changed, and is looked at anew."""
        if self._unchecked is None:
            return True
        unchecked, expected = self._unchecked
        self._unchecked = None
        if bound is unchecked and outputs is not None and outputs.keys() == expected.keys():
            got = [outputs[name][: len(value)] for name, value in expected.items()]
            scale = self.workload.error_scale()
            gap = discrepancy(got, list(expected.values()), scale and functools.partial(scale, tuple(expected)))
            if gap <= unchecked.tolerance:
                return True
        self.earlier = None
        self._witness = None
        self.section.used.clear()
        try:
            if self.call is not None:
                self._look()
        except Unsupported as refusal:
            self.step_down(str(refusal), for_good=False)
        return False

    def tensors(self, batch: B) -> Any:
        return self.workload.arguments(batch, self.first)

    def bound_for(self, batch: B) -> Bound | None:
        """The program for one of the loader's batches; None if it has to run as written."""
        if self.call is None:
            return None
        if change := self._change(self.call):
            self.before_the_loader = self.call
            self.step_down(f"the model changes as batches are loaded ({change})", for_good=False)
            return None
        try:
            bound, sizes = self._select(self.call, batch.calls()[0])
        except _TooManyTraces:  # for good, since the next pass would know more variants, and stop at another batch
            self.step_down("nearly every batch needs a trace of its own")
            return None
        except Unsupported as refusal:
            self.failed(str(refusal))
            return None
        if bound not in self._costs:
            cost = int(batch.calls()[0].costs.sum())
            self._costs[bound] = self._chunk_cost(bound, sizes, cost)
            if bound is self.call.bound[0]:
                self._prepare_graphs(bound, sizes, cost)
        return bound

    def _select(self, call: CompiledCall, batch: B) -> tuple[Bound, Sizes]:
        """If the model takes another path for this number of rows, small stand-ins are traced first."""
        tensors = self.tensors(batch)
        if found := call.find(tensors):
            return found
        if len(batch.costs) not in self._shrunk and (pieces := self.workload.shrunk(batch)):
            self._shrunk.add(len(batch.costs))
            with contextlib.suppress(GuardFailure, ModelError):
                call.look(self.tensors(pieces[0]), [self.tensors(pieces[1])], serves_real_batches)
            if found := call.find(tensors):
                return found
        if self._affordable_traces < 1:
            raise _TooManyTraces
        self._affordable_traces -= 1
        return call.select(tensors)

    def _chunk_cost(self, bound: Bound, sizes: Sizes, cost: int) -> int:
        """0 if the model has to see the loader's batches."""
        self.section.used.update(optimizations_of(bound))
        self.section.unused.update(bound.variant.dropped)
        if bound.variant.mixing:
            self.section.unused["regrouping"] = bound.variant.mixing
            return 0
        chosen = chunk_cost(bound.program.graph, sizes, cost, self.entry.budget)
        chosen = max(1, min(int(chosen * self.plan.memory), MOST_ROWS))
        if self.workload.most_batches is not None:
            chosen = min(chosen, cost * self.workload.most_batches)
        self.section.used["regrouping"] = f"rows are independent, so a call takes up to {chosen} {self.workload.unit}"
        return chosen

    def _prepare_graphs(self, bound: Bound, sizes: Sizes, cost: int) -> None:
        workload = self.workload
        asked = self.options.graphs
        self._graphs = None
        if asked is False or (asked is None and workload.device.type == "cpu"):
            return
        once = None if workload.recurring else "there is no second pass to repay their capture"
        if reason := why_no_graphs(bound, workload.device, workload.calls_per_batch) or once:
            self.section.unused["graphs"] = reason
            return
        self._most_replayed = cost * SMALL_TENSOR_BYTES / max(1, mean_tensor_bytes(bound, sizes))
        if asked:
            self._graphs = self.entry.graphs_on(workload.device)
        elif cost < self._most_replayed:
            self.section.unused["graphs"] = "the kernels are small, so graphs=True is likely to be faster"

    def replayed(self, bound: Bound, batch: B) -> Outputs | None:
        """The results of a call from a CUDA graph, if there can be one and it pays."""
        graphs = self._graphs
        if graphs is None or bound is not (self.call and self.call.bound[0]):
            return None
        if graphs.refusal or batch.costs.sum() > self._most_replayed:
            self.section.unused["graphs"] = graphs.refusal or "the kernels take longer than their launches"
            return None
        padded, unpadded = self.workload.bucketed(bound, batch)

        def run(program: Program, tensors: Sequence[torch.Tensor]) -> Outputs:
            inputs = padded.with_tensors(tensors)
            return self.workload.compiled(replace(bound, program=program), inputs, self.first, None)[0]

        if outputs := graphs.run(run, bound, padded.tensors(), self.workload.schedule):
            self.section.used["graphs"] = REPLAYED
            return unpadded(outputs)
        self.section.unused["graphs"] = graphs.refusal or graphs.delay or ""
        # Padded all the same, since the bits may depend on the sizes.
        return unpadded(run(bound.program, padded.tensors()))

    def cost_per_call(self, bound: Bound) -> int:
        return self._costs[bound]

    def before_users_code(self) -> None:
        """Note the weights, as code that was not traced is about to run."""
        if self.call is not None and self._witness is None:
            self._witness = WeightWitness([weight for bound in self.call.bound for weight in bound.recording.weights])

    def after_users_code(self) -> None:
        if self.call is None:
            return
        change = self._change(self.call) or (self._witness and not self._witness.is_unchanged() and "a weight")
        if change:
            self.step_down(f"the model changes during the pass ({change})", for_good=False)

    def _change(self, call: CompiledCall) -> str | None:
        """The name of an attribute that has changed, and that the model may read."""
        if call.state.is_unchanged():
            return None
        scratch = {name for bound in call.bound for name in bound.recording.scratch}
        changed = [change.name or "a value" for change in call.state.changes() if change.name not in scratch]
        if not changed:
            call.state = call.state.retaken()
        return next(iter(changed), None)

    def succeeded(self) -> None:
        self._successes += 1

    def failed(self, reason: str, whole_group: bool = False) -> None:
        """A plan that fails before it has been of use is given up for good.

        Otherwise each pass gives it up anew, at the same batch, and so gives the same bits.
        """
        self._failures += 1
        self.section.notes = [f"Some batches ran as written: {reason}."]
        if self._failures > SPARE_FAILURES + self._successes // 2 or (whole_group and not self._successes):
            self.section.notes = []
            self.step_down(reason, for_good=not self._successes)

    def step_down(self, reason: str, for_good: bool = True) -> None:
        """Leave the whole call to the user's Python, and compile the modules that it calls."""
        self.call = None
        scope = Scope.MODULES if self.options.tune else Scope.NOTHING
        self.plan = replace(self.plan, scope=scope, reason=reason)
        if not self._successes:
            self.section.used.clear()
        if for_good:
            self.entry.settle(self.plan)

    def drop_winograd(self) -> None:
        """The other kernels go with it. They round up to twice as much as torch's, which such a metric shows too."""
        for name in ("winograd", "kernels"):
            self.plan = self.entry.settle(without(self.plan, name, "their rounding would move a metric by 0.1%"))
            self.section.used.pop(name, None)
        if self.call is not None:
            self._look()

    def halve_memory(self) -> None:
        self.entry.settle(replace(self.plan, memory=self.plan.memory / 2))

    @functools.cached_property
    def skipped_module(self) -> Any:
        """The module whose call is the function, and so need not be tried again."""
        return None if self.workload.obstacle or self.first.layout is None else self.workload.network
