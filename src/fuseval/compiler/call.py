"""A compiled call: the programs for a function, each checked against that function and known to hold for some sizes."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .agreement import ErrorScale, distances
from .errors import GuardFailure, Unsupported, describe, strict
from .internals import uncompiled, without_autocast
from .nodes import Role
from .noise import is_noise, makes_integers, may_be_noise
from .passes import Optimizations
from .program import Program, Sizes, Tensors
from .tracing.snapshot import Snapshot
from .tracing.trace import Trace, generalized
from .tracing.tracer import Function, Recording, dry_run, record, same_constants, without_collections
from .variants import Input, Variant

MOST_VARIANTS = 8  # of one call. A model with more takes a path of its own for nearly every batch
_MOST_OBSERVED = 6  # traces behind one guess
_MOST_READ_BYTES = 1 << 20  # of the weights that are copied to see whether a trace still holds
_WIDER = 4  # a range grows by this factor at a time, so that few batches leave it
# A program that fails its check is built again without these, one after another.
_RISKIEST_FIRST = "bfloat16", "winograd", "inductor", "triton", "row_fusion", "kernels"


@dataclass(eq=False)
class Bound:
    """A variant with the present weights, which has been seen to agree with the function."""

    variant: Variant
    recording: Recording
    state: Hashable  # all that the function's Python may depend on, beside the sizes
    program: Program
    deviation: float  # from the function, on the recorded inputs
    rejected: set[tuple[int, ...]] = field(default_factory=set)  # sizes at which the function does something else

    @property
    def tolerance(self) -> float:
        return self.program.tolerance(self.variant.tolerance)


class Look(NamedTuple):
    """A `Bound` without its program."""

    variant: Variant
    recording: Recording
    state: Hashable
    layouts: list[Any]  # of the weights
    read_values: list[Tensor]  # copies of the weights that the call reads on the host

    def has_same_weights(self) -> bool:
        """As far as they decide the trace."""
        same_layouts = self.layouts == _layouts(self.recording.weights)
        return same_layouts and all(map(torch.equal, self.read_values, self.recording.read_weights))


class CompiledCall:
    """`function(*tensors)`, for as long as the weights and the attributes stay as they are.

    Args:
        inputs: what is known of each tensor.
        state: a snapshot of all that the function can reach.
        variants: what earlier calls of the same function have learnt. It is added to.
        resize: from some inputs, similar ones with other numbers of rows; or None.
        vet: raises `Unsupported` for a recording that the caller can't use.
    """

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Input],
        state: Snapshot,
        optimizations: Optimizations,
        variants: list[Variant] | None = None,
        resize: Callable[[Tensors], Tensors | None] = lambda tensors: None,
        error_scale: ErrorScale | None = None,
        vet: Callable[[Recording], None] = lambda recording: None,
    ) -> None:
        self.function = function
        self.inputs = inputs
        self.state = state
        self.optimizations = optimizations
        self.variants = [] if variants is None else variants
        self.resize = resize
        self.error_scale = error_scale
        self.vet = vet
        self.bound: list[Bound] = []
        self.looks = 0  # that have bound a program
        self._timed = any(given.role == Role.TIME for given in inputs)

    def __call__(self, *tensors: Tensor) -> tuple[Any, Bound]:
        """What `execute` gives, and the program that ran. Inputs that take a new path are traced."""
        for bound, sizes in self._fitting(tensors):
            with contextlib.suppress(GuardFailure):
                outputs = self.execute(bound, tensors, sizes)
                self.confirm(bound, sizes)
                return outputs, bound
        bound = self.look(tensors)
        return self.execute(bound, tensors, bound.variant.sizes_of(_shapes(tensors)) or []), bound

    def execute(self, bound: Bound, tensors: Tensors, sizes: Sizes) -> Any:
        """The function's tensors. A subclass may share the rows out, or stop at a pause."""
        return self.run(bound.program, tensors, sizes)

    def run(self, program: Program, tensors: Tensors, sizes: Sizes) -> Tensors:
        """One call of a program, with no check of the sizes."""
        with torch.no_grad(), without_autocast():
            if not self._timed:
                return program(tensors, sizes)
            state, time, *context = tensors
            return [program.solver(context, time.flatten()[:1].tolist(), sizes)(state, 0)]

    def select(self, tensors: Tensors) -> tuple[Bound, Sizes]:
        """The program for inputs of these shapes. If there is none yet, they are traced."""
        if found := self.find(tensors):
            return found
        bound = self.look(tensors)
        return bound, bound.variant.sizes_of(_shapes(tensors)) or []

    def find(self, tensors: Tensors) -> tuple[Bound, Sizes] | None:
        return next(self._fitting(tensors), None)

    def _fitting(self, tensors: Tensors) -> Iterator[tuple[Bound, Sizes]]:
        shapes = _shapes(tensors)
        for bound in self.bound:
            sizes = bound.variant.sizes_of(shapes)
            if sizes is not None and (bound.variant.dynamic or self.holds(bound, sizes)):
                yield bound, sizes

    def confirm(self, bound: Bound, sizes: Sizes) -> None:
        """After a run, and before its results are used: see that the program holds for the sizes that it found."""
        if bound.variant.dynamic and not self.holds(bound, sizes):
            raise GuardFailure("the model takes another path at these sizes")

    @without_collections()
    def look(
        self, tensors: Tensors, others: Iterable[Tensors] | None = None, accept: Callable[[Variant], bool] | None = None
    ) -> Bound:
        """Trace the function on these inputs, and bind the program for that trace.

        A new trace is compiled, together with traces on the `others`, which have other sizes; by default on
        `resize(tensors)`. One that `accept` rejects is not compiled, and raises `GuardFailure`.
        """
        recording = self._record(tensors)
        state = self.state.digest(), recording.constants
        for bound in self.bound:
            if same_constants(bound.recording, recording):
                sizes = bound.variant.trace.sizes_of(recording.trace) or bound.variant.computes(recording.trace)
                if sizes:
                    bound.variant.add_verified(bound.state, sizes, bound.rejected)
                    return bound
        if len(self.bound) >= MOST_VARIANTS:
            raise Unsupported("the model takes another path for nearly every batch")
        known = self.variants.copy()
        variant = self._variant(recording, filter(None, map(self.resize, [tensors])) if others is None else others)
        if accept and not accept(variant) and not (variant in known and variant.trace.symbols):
            self.variants[:] = known
            raise GuardFailure("the trace depends on the inputs that it was made from")
        variant.follow_floats(recording.trace.floats)
        variant.add_verified(state, variant.trace.sizes_of(recording.trace) or [])
        bound = Bound(variant, recording, state, *self._checked_program(variant, recording, tensors))
        self.bound = [*(other for other in self.bound if other.variant in self.variants), bound]
        self.looks += 1
        recording.outputs = []
        return bound

    def look_again(self, earlier: Look, tensors: Tensors) -> bool:
        """Bind an earlier recording to the present values of its weights, without tracing. Returns whether it holds.

        It does if nothing that the function can reach has changed, and it agrees with a plain call on these inputs.
        """
        variant, recording, state, *_ = earlier
        sizes = variant.sizes_of(_shapes(tensors))
        if sizes is None or variant not in self.variants or not earlier.has_same_weights():
            return False
        try:
            program = self._program(variant, recording)
            outputs = self.run(program, tensors, sizes)  # first, since its guards vouch for the plain call's path
            with uncompiled():
                expected, structure = self.function(*(tensor.clone() for tensor in tensors))
        except Exception:
            return False
        finally:
            self.state.restore()
        gaps = self._distances(structure, outputs, expected)
        if structure == recording.structure and self._is_rounding(gaps, program, variant, recording, tensors):
            self.bound.append(Bound(variant, recording, state, program, max(gaps)))
        return bool(self.bound)

    def bind_unchecked(self, earlier: Look) -> bool:
        """As `look_again`, for a caller who compares the program's results with the function's before it uses any."""
        variant, recording, state, *_ = earlier
        if variant in self.variants and earlier.has_same_weights():
            self.bound.append(Bound(variant, recording, state, self._program(variant, recording), 0.0))
        return bool(self.bound)

    def first_look(self) -> Look | None:
        """What `look_again` needs, if the first trace can only change with the snapshot or with a few small weights."""
        first = self.bound[0]
        read = first.recording.read_weights
        dense = all(weight.layout is torch.strided for weight in read)
        if self.state.unwatched or not dense or sum(weight.nbytes for weight in read) > _MOST_READ_BYTES:
            return None
        copies = [weight.detach().clone() for weight in read]
        return Look(first.variant, first.recording, first.state, _layouts(first.recording.weights), copies)

    def _record(self, tensors: Tensors) -> Recording:
        recording = record(self.function, tensors, self.state)
        self.vet(recording)
        return recording

    def _variant(self, recording: Recording, others: Iterable[Tensors]) -> Variant:
        """The known one that fits; or a known one made more general, which it replaces; or a new one."""
        trace = recording.trace
        alike = [known for known in self.variants if known.trace.steps == trace.steps and known.inputs == self.inputs]
        for variant in alike:
            if variant.trace.sizes_of(trace) is not None:
                return variant
        if narrower := next((variant for variant in alike if _can_join(variant, trace)), None):
            self.variants.remove(narrower)
        traces = [trace, *(narrower.observed if narrower else self._at_other_sizes(recording, others))]
        self.variants.insert(0, Variant(generalized(traces) or trace, traces, self.inputs))
        del self.variants[MOST_VARIANTS:]
        return self.variants[0]

    def _at_other_sizes(self, recording: Recording, others: Iterable[Tensors]) -> list[Trace]:
        """Nothing, unless they all take the same path."""
        traces = []
        with contextlib.suppress(Unsupported):
            for other in map(self._record, others):
                if other.trace.steps != recording.trace.steps or not same_constants(other, recording):
                    return []
                traces.append(other.trace)
            return traces
        return []

    def _allowed(self, variant: Variant) -> Optimizations:
        return replace(self.optimizations, **dict.fromkeys(variant.dropped, False))

    def _program(self, variant: Variant, recording: Recording) -> Program:
        with torch.no_grad(), without_autocast():
            return Program(variant.staged(self._allowed(variant)), recording)

    def _distances(self, structure: Any, got: Tensors, expected: Tensors) -> list[float]:
        return distances(got, expected, self.error_scale and partial(self.error_scale, structure)) or [0.0]

    def _is_rounding(
        self, gaps: list[float], program: Program, variant: Variant, recording: Recording, tensors: Tensors
    ) -> bool:
        """Whether the program's distances from the function are within the tolerance, or the function's own noise."""
        tolerance = program.tolerance(variant.tolerance)
        if max(gaps) <= tolerance:
            return True
        if not may_be_noise(gaps, tolerance):
            return False
        with torch.no_grad(), without_autocast(), contextlib.suppress(Exception):  # nudged inputs may be invalid
            plain = Program(variant.staged(Optimizations()), recording)

            def run(inputs: Tensors) -> Tensors:
                return self.run(plain, inputs, variant.sizes_of(_shapes(tensors)) or [])

            between = partial(self._distances, recording.structure)
            return not makes_integers(plain.graph) and is_noise(gaps, tolerance, run, tensors, between)
        return False

    def _checked_program(self, variant: Variant, recording: Recording, tensors: Tensors) -> tuple[Program, float]:
        """An optimization that fails or disagrees is dropped for good."""
        while True:
            try:
                program = self._program(variant, recording)
                outputs = self.run(program, tensors, variant.sizes_of(_shapes(tensors)) or [])
                if [value.dtype for value in outputs] != [value.dtype for value in recording.outputs]:
                    raise Unsupported("the compiled call gives another dtype than the model's")
                gaps = self._distances(recording.structure, outputs, recording.outputs)
                if self._is_rounding(gaps, program, variant, recording, tensors):
                    return program, max(gaps)
                raise Unsupported(f"the compiled call differs from the model's by {max(gaps):.1e}")
            except Exception as error:
                if strict():
                    raise AssertionError(describe(error)) from error
                cause = next((name for name in _RISKIEST_FIRST if getattr(self._allowed(variant), name)), None)
                if cause is None:
                    raise Unsupported(describe(error)) from error
                variant.dropped[cause] = describe(error)

    def holds(self, bound: Bound, sizes: Sequence[int]) -> bool:
        """Whether the function gives the program's trace at these sizes. Python can branch on a size unseen.

        A range counts as verified once both its ends are.
        """
        variant = bound.variant
        if variant.is_verified(bound.state, sizes):
            return True
        if not sizes or tuple(sizes) in bound.rejected:
            return False
        if known := variant.verified_range(bound.state, sizes):
            factors = [_WIDER if ranged else 1 for ranged in variant.ranged]
            low = [min(a, math.ceil(n / f)) for a, n, f in zip(known.low, sizes, factors, strict=True)]
            high = [max(b, n * f) for b, n, f in zip(known.high, sizes, factors, strict=True)]
            if any(map(int.__lt__, sizes, known.low)):
                self._verify(bound, variant.trace.with_differences(low))
            if any(map(int.__gt__, sizes, known.high)):
                self._verify(bound, variant.trace.with_differences(high))
        return variant.is_verified(bound.state, sizes) or self._verify(bound, sizes)

    def _verify(self, bound: Bound, sizes: Sequence[int]) -> bool:
        holds = dry_run(self.function, bound.variant.trace.at(sizes), bound.recording, self.state)
        if holds:
            bound.variant.add_verified(bound.state, sizes, bound.rejected)
        else:
            bound.rejected.add(tuple(sizes))
        return holds


def _shapes(tensors: Tensors) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def _layouts(tensors: Tensors) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def _can_join(variant: Variant, trace: Trace) -> bool:
    room = len(variant.observed) < _MOST_OBSERVED
    return room and variant.trace.floats == trace.floats and generalized([trace, *variant.observed]) is not None
