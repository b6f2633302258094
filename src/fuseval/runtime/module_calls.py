"""The call of one module, compiled for whatever arguments it is given."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import Bound, CompiledCall, GuardFailure, ModelError, Optimizations, Snapshot, Unsupported, Variant
from ..compiler.internals import has_own_gradient_rules, retains_graph
from ..compiler.passes.layouts import in_order
from ..compiler.pausing import pause
from ..compiler.program import Paused, Tensors
from ..compiler.tracing.recorder import active_recorder, traced
from ..compiler.tracing.schemas import schema_of
from ..compiler.tracing.tracer import Function, Recording
from .arguments import device_of, has_narrow_rows, inputs_of, is_graph
from .cache import Entry
from .gradients import Derivative, Differentiable, PausedCall, attached, gradients_of
from .graphs import Graphs
from .modes import Modes, as_written
from .nests import Builder, Flattener, Spec
from .pieces import grown, pieces_of
from .plan import ATTACHMENT_SECONDS, BACKWARD_GAIN, FEW_CALLS, LOOK_SECONDS_PER_STEP, first_not_slower
from .planner import has_symbols, now
from .replaying import ReplayedCall
from .splitting import SplitCall
from .witness import WeightWitness

_FEWEST_OPS = 3  # views aside. Fewer gain less than their call costs
_FEWEST_LAUNCHES = 16  # the same on a GPU, where an op costs the host no more than its launch


class Results(NamedTuple):
    """All that a module's call gives, beside the values of its tensors."""

    arguments: Spec  # afterwards
    result: Spec
    inputs_need_grad: tuple[bool, ...]  # afterwards
    outputs_need_grad: tuple[bool, ...]
    orders: tuple[tuple[int, ...], ...]  # of each output's axes in memory


@dataclass
class Started:
    """A call whose program waits for its backward pass."""

    derivative: Derivative
    paused: Paused
    bound: Bound
    resumed: bool = False
    last: tuple[Tensors, Tensors] | None = None  # copies of a backward pass's cotangents and gradients

    def gradients(self, cotangents: Tensors, keep: bool) -> Tensors:
        """With `keep`, a second pass with equal cotangents is free, as when stress is taken after the forces."""
        self.resumed = True
        if self.last and all(map(torch.equal, self.last[0], cotangents)):
            return _cloned(self.last[1])
        given: Any = dict(zip(self.derivative.present, cotangents, strict=True))
        count = len(self.paused.tensors)
        gradients = _owned(self.paused.resume([given.get(at) for at in range(count)]), self.bound, count)
        self.last = (_cloned(cotangents), _cloned(gradients)) if keep else None
        return gradients


class Signature:
    """A module's call for one kind of arguments, for as long as its attributes and weights stay as they are."""

    def __init__(
        self,
        call: Callable[..., Any],
        spec: Spec,
        flattener: Flattener,
        modes: Modes,
        state: Snapshot,
        optimizations: Optimizations,
        entry: Entry,
        sealed: bool,
        graphs: Graphs | None,
    ) -> None:
        tensors = flattener.tensors
        self.call = call
        self.spec = spec
        self.row_counts = flattener.counted  # the tensors whose number of rows is an argument too
        self.modes = modes
        self.state = state
        self.entry = entry
        self.sealed = sealed
        self.need_grad = [tensor.requires_grad and modes.grad for tensor in tensors]
        self.have_history = not all(tensor.is_leaf for tensor in tensors)
        self.optimizations = optimizations
        self.device = device_of(tensors)
        self.graphs = graphs
        self.calls: dict[Derivative | None, CompiledCall] = {}  # with the backward pass for a derivative, or with none
        self.refused: set[Derivative] = set()
        self._lost_looks = 0
        self.counted = 0  # of its `looks`, as setbacks
        self.witnesses: dict[Bound, WeightWitness] = {}

    def _compiled_call(self, derivative: Derivative | None, tensors: Tensors) -> CompiledCall:
        if derivative in self.calls:
            return self.calls[derivative]
        fuses = self.optimizations.kernels and has_narrow_rows(tensors)
        optimizations = replace(self.optimizations, row_fusion=fuses)
        function: Function = self._function
        kind: Any = SplitCall if self.device.type == "cpu" else functools.partial(ReplayedCall, graphs=self.graphs)
        if derivative:
            function = functools.partial(self._with_gradients, derivative)
            kind = PausedCall
        variants = self.entry.variants[derivative]
        inputs = inputs_of(tensors, self.row_counts)
        call = kind(function, inputs, self.state, optimizations, variants, grown, vet=self._vet)
        if pieces := pieces_of(tensors):
            try:
                call.look(pieces[0], pieces[1:], _serves_real_calls)
            except (GuardFailure, ModelError):  # they show too little, so the whole call is traced
                self._lost_looks += 1
        self.calls[derivative] = call
        return call

    def pays(self, tensors: Tensors, calls: float, sizes_vary: bool) -> bool:
        """Whether a pass of that many such calls, with the trace that it takes, is no slower than a plain one."""
        forward = self._compiled_call(None, tensors)
        bound = forward(*tensors)[1]
        if sizes_vary and not has_symbols(bound.variant) and is_graph(tensors):
            raise Unsupported("its trace holds for one number of atoms and edges only")
        sizes = bound.variant.sizes_of([tensor.shape for tensor in tensors]) or []
        if isinstance(forward, ReplayedCall) and forward.suits_graphs(bound, sizes):
            return calls > FEW_CALLS
        look = LOOK_SECONDS_PER_STEP * len(bound.recording.trace.steps) / calls
        has_backward = any(bound.recording.structure.outputs_need_grad)

        def seconds(compiled: bool) -> float:
            inputs = _cloned(tensors)
            begin = now(self.device)
            try:
                (self._compiled_outputs if compiled else self._function)(*inputs)
            finally:
                self.state.restore()
            took = now(self.device) - begin
            if not compiled:
                return took
            return (took / BACKWARD_GAIN + ATTACHMENT_SECONDS if has_backward else took) + look

        return first_not_slower([True, False], seconds, margin=1)

    @property
    def replays(self) -> bool:
        return any(isinstance(call, ReplayedCall) and call.replays > 0 for call in self.calls.values())

    @property
    def looks(self) -> int:
        """The traces beyond the one that the call, and each derivative, needs in any case."""
        return self._lost_looks + sum(max(0, call.looks - 1) for call in self.calls.values())

    def _function(self, *tensors: Tensor) -> tuple[Tensors, Results]:
        if recorder := active_recorder():
            recorder.trusts_indices = False  # the rows may have been cut off or repeated
        builder = Builder(tensors)
        arguments = builder.build(self.spec)
        with self.modes.entered(), as_written():
            for tensor, flag in zip(tensors, self.need_grad, strict=True):
                if flag:
                    tensor.requires_grad_()
            result = self.call(*arguments[0], **dict(arguments[1]))
        containers = [builder.containers[number] for number in range(len(builder.containers))]
        flattener = Flattener(tensors, containers, self.row_counts)
        arguments = flattener.spec(arguments)
        result = flattener.spec(result)
        outputs = flattener.tensors[len(tensors) :]
        if traced(tensors[0]):
            _require_own_memory(outputs)
        return outputs, Results(
            arguments, result, _need_grad(tensors), _need_grad(outputs), tuple(map(_order, outputs))
        )

    def _with_gradients(self, derivative: Derivative, *tensors: Tensor) -> tuple[Tensors, Results]:
        """The outputs, and then the wanted gradients."""
        outputs, results = self._function(*tensors)
        recorder: Any = active_recorder()
        differentiates = recorder and recorder.differentiates
        cotangents = pause(outputs)
        ends = [[values[at] for at in derivative.present] for values in (outputs, cotangents)]
        gradients = gradients_of(ends[0], [tensors[at] for at in derivative.wanted], ends[1])
        if recorder:
            recorder.differentiates = differentiates  # only the module's own backward passes count
        return [*outputs, *gradients], results

    def _vet(self, recording: Recording) -> None:
        if self.state.unwatched:
            raise Unsupported(f"a change to what it uses would go unnoticed ({self.state.unwatched})")
        if recording.scratch and not self.sealed:
            raise Unsupported(f"it leaves a tensor in an attribute, which its caller may read ({recording.scratch[0]})")
        if recording.differentiates and self.have_history:
            raise Unsupported("it takes a gradient, which may run through its caller's code")
        ops = [step.op for step in recording.trace.steps if not isinstance(step.op, str)]
        if sum(not schema_of(op).view for op in ops) < (_FEWEST_OPS if self.device.type == "cpu" else _FEWEST_LAUNCHES):
            raise TooSmall

    def has_same_weights(self) -> bool:
        return all(witness.is_unchanged() for witness in self.witnesses.values())

    def _run(self, derivative: Derivative | None, tensors: Tensors) -> tuple[Any, Bound]:
        """From its first run on, the weights of a program are watched."""
        result, bound = self._compiled_call(derivative, tensors)(*tensors)
        if bound not in self.witnesses:
            is_live = self.device.type != "cpu" and not bound.recording.read_weights
            values = not is_live or any(bound.recording.structure.outputs_need_grad)
            self.witnesses[bound] = WeightWitness(bound.recording.weights, values)
        return result, bound

    def _compiled_outputs(self, *tensors: Tensor) -> tuple[Tensors, Bound]:
        outputs, bound = self._run(None, tensors)
        return _laid_out(_owned(outputs, bound), bound), bound

    def _started(self, derivative: Derivative | None, tensors: Tensors) -> Started | None:
        """None if no program gives that derivative."""
        if derivative is None or derivative in self.refused:
            return None
        try:
            return Started(derivative, *self._run(derivative, [tensor.detach() for tensor in tensors]))
        except GuardFailure:
            return None
        except Unsupported:
            self.refused.add(derivative)
            return None

    def __call__(self, flattener: Flattener) -> Any:
        tensors = flattener.tensors
        # The backward pass is likely to ask for what the last one did. A graph replays the forward pass alone.
        likely = None if self.graphs else self.entry.derivative
        copies = _copies(tensors) if likely else []
        if started := self._started(likely, copies):
            bound = started.bound
            outputs = _laid_out(_cloned(started.paused.tensors), bound)
        else:
            outputs, bound = self._compiled_outputs(*tensors)
        results: Results = bound.recording.structure
        for tensor, before, after in zip(tensors, self.need_grad, results.inputs_need_grad, strict=True):
            if before != after:
                tensor.requires_grad_(after)
                copies = []
        if any(results.outputs_need_grad):
            outputs = self._attached(outputs, copies or _copies(tensors), bound, started)
        builder = Builder([*tensors, *outputs], flattener.containers)
        if results.arguments != self.spec:
            builder.build(results.arguments)
        return builder.build(results.result)

    def _attached(self, outputs: Tensors, inputs: Tensors, bound: Bound, started: Started | None) -> Tensors:
        parameters = [weight for weight in bound.recording.weights if weight.requires_grad]
        if any(map(has_own_gradient_rules, parameters)):  # computing the call again would run them twice
            raise Unsupported("a tensor that it holds has hooks, or a history in autograd")
        witness = self.witnesses[bound]
        witness.keep_buffers()

        @contextlib.contextmanager
        def as_it_was() -> Iterator[None]:
            with self.state.reinstated(), witness.reinstated():
                yield

        gradients = functools.partial(self._gradients, {started.derivative: started} if started else {})
        call = Differentiable(lambda leaves: self._function(*leaves)[0], parameters, as_it_was, gradients)
        with torch.enable_grad():
            return attached(outputs, bound.recording.structure.outputs_need_grad, inputs, call)

    def _gradients(
        self, waiting: dict[Derivative, Started], derivative: Derivative, tensors: Tensors, cotangents: Tensors
    ) -> Tensors | None:
        """`waiting` holds the one call's paused program, if it has one."""
        if derivative.wanted[-1] >= len(tensors) or not self.has_same_weights():
            self.entry.derivative = None
            return None
        started = waiting.get(derivative)
        if started is None:
            waiting.clear()
            started = self._started(derivative, tensors)
            self.entry.derivative = derivative if started else None
        if started is None:
            return None
        waiting[derivative] = started
        self.entry.repeats |= started.resumed and self.device.type == "cpu"  # a comparison would wait for a device
        try:
            return started.gradients(cotangents, keep=self.entry.repeats and retains_graph())
        except GuardFailure:
            return None


class TooSmall(Unsupported):
    """The module does so little that it is not worth a word in `explain()`."""


def _serves_real_calls(variant: Variant) -> bool:
    """For one traced on a few rows. A value that it found there, and compares with, is unlikely to come again."""
    return has_symbols(variant) and not (variant.compares and variant.mixing)


def _require_own_memory(outputs: Sequence[Any]) -> None:
    """The caller may write to a result, and expect that to reach the tensor that it is a view of."""
    memories = [known.memory for known in map(traced, outputs) if known and known.memory.writable]
    if len(set(map(id, memories))) != len(outputs):
        raise Unsupported("it returns a view of an argument, of a weight or of another result")


def _need_grad(tensors: Tensors) -> tuple[bool, ...]:
    return tuple(tensor.requires_grad for tensor in tensors)


def _order(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))


@torch.enable_grad()
def _copies(tensors: Tensors) -> Tensors:
    """For a backward pass. The caller may write to its own before that, as in `x += model(x)`."""
    return [tensor.clone() for tensor in tensors]


def _cloned(tensors: Tensors) -> Tensors:
    return [tensor.detach().clone() for tensor in tensors]


def _owned(results: Tensors, bound: Bound, first: int = 0) -> Tensors:
    """A program's results from the `first` on, in memory of their own."""
    pairs = zip(results, bound.program.graph.fresh[first:], strict=True)
    return [value if fresh else value.clone() for value, fresh in pairs]


def _laid_out(outputs: Tensors, bound: Bound) -> Tensors:
    """As the module would leave them."""
    return [in_order(value, order) for value, order in zip(outputs, bound.recording.structure.orders, strict=True)]
