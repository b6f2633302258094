"""Records the aten ops of a call whose tensors have no readable memory.

A value can then reach Python only as the result of an op, which is recorded. Every other way raises.
"""

import gc
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..errors import GuardFailure, LazyInit, ModelError, Unsupported, describe
from ..internals import (
    ITEM,
    DispatchMode,
    aten,
    backward_pass,
    direct_call,
    is_ordinary,
    make_readable,
    tree_flatten,
    unreadable,
    without_dispatch_modes,
    without_function_modes,
)
from ..sizes import contiguous
from .schemas import Schema, by_name, is_switched_off, schema_of, written_tensors
from .trace import INPUT, OUTPUT, PAUSE, WEIGHT, Location, Step, TensorKind, Trace, located

# Layers that the passes want as one op. Others that arrive whole are taken apart.
KEPT_WHOLE = {"pad", "instance_norm"}
_SHAPE_CHANGES = {"squeeze_", "unsqueeze_", "transpose_", "t_"}
_MOST_READS = 256  # a call with more is a Python loop over points, whose program would be no faster
_MOST_STEPS = 16_000  # over three times SevenNet's. More are a Python loop too, and take many seconds to compile
# TorchScript's optimizer calls these on its constants, which arrive as Python numbers.
_COMPARISONS_OF_CONSTANTS: dict[Any, Any] = {aten.equal.default: operator.eq, ITEM: lambda number: number}
_TRACED = "_fuseval_traced"  # the attribute of a tensor
_ACTIVE = threading.local()


@dataclass(slots=True)
class Memory:
    """What a tensor shares with its views."""

    varies: bool  # with the values of the inputs
    writable: bool  # the call made it
    weights: frozenset[int] = frozenset()  # by identity, those that it follows from, if it does not vary


class Traced(NamedTuple):
    """What stands behind a traced tensor. In a dry run, the `value` of one that varies is on the meta device."""

    number: int
    value: Tensor
    memory: Memory


def traced(tensor: Any) -> Traced | None:
    """None for anything that no trace made."""
    return getattr(tensor, _TRACED, None)


def is_writable(tensor: Any) -> bool:
    """Whether the traced call made its memory."""
    known = traced(tensor)
    return known is not None and known.memory.writable


def active_recorder() -> "Recorder | None":
    """The one that is recording on this thread."""
    return getattr(_ACTIVE, "recorder", None)


def refuse(reason: str, kind: type[Unsupported] = Unsupported) -> NoReturn:
    """Stop the trace. It stays refused even if the model catches the exception."""
    recorder = active_recorder()
    if recorder is None:
        raise kind(reason)
    recorder.refusal = recorder.refusal or (kind, located(reason, recorder.location))
    raise kind(reason)


def raised(error: Exception, location: Location | None) -> tuple[type[Unsupported], str]:
    """The refusal for an error inside the model."""
    if "not allocated yet" in str(error) or "Cannot access data pointer" in str(error):
        return Unsupported, located("the model reads a tensor's memory on the host", location)
    return ModelError, located(f"the model raised while it was traced ({describe(error)})", location)


def _is_custom_with_indices(op: Any, arguments: Any) -> bool:
    if op.namespace in ("aten", "prim", "prims"):
        return False
    return any(isinstance(leaf, Tensor) and not leaf.is_floating_point() for leaf in tree_flatten(arguments)[0])


class Recorder(DispatchMode):
    """Stops the call before it draws a random number, or writes to a tensor that it did not make.

    With an `expected` trace it is a dry run: what varies with the inputs is not computed, but takes its shape from
    that trace. That shows whether the user's Python does the same at other sizes, at no cost in arithmetic.
    """

    def __init__(self, expected: Trace | None = None) -> None:
        super().__init__()
        self.trace = Trace()
        self.expected = expected
        self.weights: list[Tensor] = []
        self.literals: list[Tensor] = []  # those of the weights that the call made from Python values
        self.made: list[weakref.ref[Tensor]] = []
        self.location: Location | None = None
        self.refusal: tuple[type[Unsupported], str] | None = None
        self.differentiates = False
        self.read_ids: set[int] = set()  # of the weights behind a constant that reached Python, or set a size
        self.trusts_indices = True  # False if the inputs may be made up, so that their indices don't fit together
        self._callers_backward_pass = backward_pass()
        self._count = 0
        self._reads = 0
        self._weight_numbers: dict[int, int] = {}  # by identity

    def __enter__(self) -> "Recorder":
        _ACTIVE.recorder = self
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _ACTIVE.recorder = None
        super().__exit__(*exception)

    def add_input(self, value: Tensor, device: torch.device) -> Tensor:
        self._add_step(INPUT, (), (), [value], device=device)
        return self._wrap(value, device, Memory(varies=True, writable=False), self._count - 1)

    def add_outputs(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        numbers, values = self._encode(outputs, [], [], [])
        self._add_step(OUTPUT, numbers, (), [])
        return values

    def add_pause(self, tensors: Sequence[Tensor], answer: Callable[[Sequence[Tensor]], list[Tensor]]) -> list[Tensor]:
        with without_dispatch_modes(), without_function_modes():
            numbers, values = self._encode(tensors, [], [], [])
            answers = answer(values)
            first = self._count
            device = tensors[0].device
            self._add_step(PAUSE, (numbers,), (), answers, packed=True, device=device)
            memory = Memory(varies=True, writable=False)
            return [self._wrap(value, device, memory, number) for number, value in enumerate(answers, first)]

    def release(self) -> list[bool]:
        """Make ordinary tensors of those that outlive the trace, as in a cache. Returns whether each varies."""
        if any(reference() is not None for reference in self.made):
            gc.collect(0)
        survivors = []
        for tensor in (tensor for reference in self.made if (tensor := reference()) is not None):
            _, value, memory = vars(tensor).pop(_TRACED)
            survivors.append(memory.varies)
            make_readable(tensor, torch.zeros((), dtype=value.dtype).expand(value.shape) if value.is_meta else value)
        return survivors

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(op)
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op in _COMPARISONS_OF_CONSTANTS and not any(isinstance(arg, Tensor) for arg in args):
            return _COMPARISONS_OF_CONSTANTS[op](*args)
        if schema.composite and schema.name not in KEPT_WHOLE:
            DispatchMode.__enter__(self)
            try:
                return op.decompose(*args, **kwargs)
            finally:
                DispatchMode.__exit__(self, None, None, None)
        with without_function_modes():
            if op is aten.lift_fresh.default:  # torch.tensor(...), which the call may write to
                self.literals.append(args[0].clone())
                return self._record(aten.clone.default, schema_of(aten.clone.default), self.literals[-1:], {})
            if schema.reshapes_in_place:
                return self._reshape_in_place(op, schema, args, kwargs)
            return self._record(op, schema, args, kwargs)

    def _record(self, op: Any, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(self.trace.steps) > _MOST_STEPS:
            refuse(f"the model runs over {_MOST_STEPS} ops in one call, which is too long to trace")
        written = self._vet(op, schema, args, kwargs) if schema.draws or schema.written else None
        backward = backward_pass() != self._callers_backward_pass
        self.differentiates |= backward
        integers: list[int] = []
        floats: list[float] = []
        memories: list[Memory] = []
        arguments, values = self._encode(args, integers, floats, memories)
        keywords, options = self._encode(kwargs.values(), integers, floats, memories) if kwargs else ((), [])
        if op is aten.add.Tensor and not kwargs and len(memories) == 2 and backward:
            arguments = tuple(sorted(arguments))  # autograd adds two gradients in either order
        keywords = tuple(zip(kwargs, keywords, strict=True))
        varies = any(memory.varies for memory in memories)
        weights = frozenset() if varies else frozenset().union(*(memory.weights for memory in memories))
        if varies and not self.trusts_indices and _is_custom_with_indices(op, [values, options]):
            refuse(f"it gives indices to a custom operator, which may not check them ({op})")

        device = None
        if not (varies and self.expected):
            result = self._computed(op, values, dict(zip(kwargs, options, strict=True)), varies, weights)
        elif schema.view:  # slices and splits depend on the size in ways that no guess captures
            device = args[0].device
            result = direct_call(op)(_on_meta(values[0]), *values[1:], **kwargs)
        else:
            result, device = self._predict(op, len(integers))
        packed = isinstance(result, list | tuple)
        results = list(result) if packed else [result]
        if not any(isinstance(item, Tensor) for item in results):
            self._reads += 1
            if self._reads > _MOST_READS:
                refuse("the model reads values on the host in a loop, which is too long to trace")
            if not varies:
                self.read_ids |= weights
                return result  # a constant, which shows in the arguments that it leads to
            is_assertion = result is None and op.namespace == "aten"
            if not is_assertion and not all(isinstance(item, int) for item in results):
                refuse(f"the model reads a number on the host that depends on its input ({op})")
        elif schema.name == "_conj":
            results = [results[0].resolve_conj()]

        if schema.dynamic:
            self.read_ids |= weights
        self.trace.integers += integers
        self.trace.floats += floats
        first = self._count
        self._add_step(op, arguments, keywords, results, packed, device)
        if written is not None:
            written.memory.varies |= varies
            written.memory.weights |= weights
            return args[0]
        for position, item in enumerate(results):
            if isinstance(item, Tensor):
                memory = memories[0] if schema.view else Memory(varies, writable=True, weights=weights)
                results[position] = self._wrap(item, device or item.device, memory, first + position)
        return type(result)(results) if packed else results[0]

    def _computed(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], varies: bool, weights: frozenset[int]
    ) -> Any:
        """An error tells of values too, and the model may catch it, as around a Cholesky factorization."""
        try:
            return direct_call(op)(*args, **kwargs)
        except Exception as error:
            self.read_ids |= weights
            if varies and not schema_of(op).view:
                self.refusal = self.refusal or raised(error, self.location)
            raise

    def _vet(self, op: Any, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced | None:
        """What the op writes to, if any."""
        if schema.draws and not is_switched_off(by_name(op, args, kwargs)):
            refuse(f"the model draws random numbers ({op})")
        written = written_tensors(op, args, kwargs)
        if not all(map(is_writable, written)):
            refuse(f"the model writes to a tensor that outlives the call ({op})", LazyInit)
        if written and (len(written) > 1 or written[0] is not args[0]):
            refuse(f"the model uses an op that writes to another argument than its first ({op})")
        return traced(written[0]) if written else None

    def _reshape_in_place(self, op: Any, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        tensor = args[0]
        if schema.name == "detach_":
            return tensor
        if schema.name not in _SHAPE_CHANGES or not is_writable(tensor):
            refuse(f"the model changes a tensor's shape or memory in place ({op})")
        view = getattr(getattr(aten, schema.name[:-1]), op.__name__.partition(".")[2])
        vars(tensor).update(vars(self._record(view, schema_of(view), args, kwargs)))
        with without_dispatch_modes():
            op(*args)
        return tensor

    def _encode(self, items: Any, integers: list[int], floats: list[float], memories: list[Memory]) -> tuple[Any, Any]:
        """The items as a `Step` holds them, and as the real op takes them."""
        encoded: list[Any] = []
        values = list(items)
        for position, item in enumerate(values):
            kind = type(item)
            if kind is Tensor and (known := getattr(item, _TRACED, None)):
                encoded.append(known.number)
                memories.append(known.memory)
                values[position] = known.value
            elif kind is int or kind is float:
                encoded.append(kind)
                (integers if kind is int else floats).append(item)
            elif isinstance(item, list | tuple):
                inner, values[position] = self._encode(item, integers, floats, memories)
                encoded.append(inner)
            elif isinstance(item, Tensor):
                encoded.append(self.weight(item))
                memories.append(Memory(varies=False, writable=False, weights=frozenset([id(item)])))
            else:
                encoded.append(item)
        return tuple(encoded), values

    def weight(self, tensor: Tensor) -> int:
        """The number of a tensor from outside the call."""
        if id(tensor) not in self._weight_numbers:
            if not is_ordinary(tensor):
                refuse(f"the model uses a tensor of the class {type(tensor).__name__}")
            self._weight_numbers[id(tensor)] = self._count
            self.weights.append(tensor)
            self._add_step(WEIGHT, (), (), [tensor])
        return self._weight_numbers[id(tensor)]

    def _add_step(
        self, op: Any, args: Any, kwargs: Any, results: list[Any], packed: bool = False, device: Any = None
    ) -> None:
        trace = self.trace
        first_result = len(trace.integers)
        kinds: list[Any] = []
        for item in results:
            if isinstance(item, Tensor):
                strided = item.layout is torch.strided
                if item.is_nested or not (strided or op is WEIGHT):
                    refuse(f"the model makes a sparse or nested tensor ({op})")
                trace.integers += item.shape
                trace.strides += (*item.stride(), item.storage_offset()) if strided else [0] * (item.dim() + 1)
                kinds.append(TensorKind(item.dtype, device or item.device, item.dim()))
            elif type(item) is int:
                trace.integers.append(item)
                kinds.append(int)
            else:
                kinds.append(item)
        trace.steps.append(Step(op, args, kwargs, tuple(kinds), packed, first_result, len(trace.integers)))
        trace.locations.append(self.location)
        self._count += len(results)

    def _wrap(self, value: Tensor, device: torch.device, memory: Memory, number: int) -> Tensor:
        if torch.is_inference_mode_enabled():  # a view of an ordinary tensor can't be an inference tensor
            with torch.inference_mode(False):
                return self._wrap(value, device, memory, number)
        tensor = unreadable(value, device)
        setattr(tensor, _TRACED, Traced(number, value, memory))
        self.made.append(weakref.ref(tensor))
        return tensor

    def _predict(self, op: Any, arguments: int) -> tuple[Any, torch.device | None]:
        """The next step's result in a dry run, and its device. `arguments` counts the step's integer arguments."""
        assert self.expected is not None
        done = len(self.trace.steps)
        step = self.expected.steps[min(done, len(self.expected.steps) - 1)]
        if step.op is not op or step.first_result != len(self.trace.integers) + arguments:
            refuse("the model takes another path at these sizes", GuardFailure)
        integers = self.expected.integers[step.first_result : step.end]
        at = len(self.trace.strides)
        results = []
        device = None
        for kind in step.results:
            if isinstance(kind, TensorKind):
                shape = [integers.pop(0) for _ in range(kind.axes)]
                strides = self.expected.strides[at : at + kind.axes]
                strides = contiguous(shape) if None in strides else strides
                results.append(torch.empty_strided(shape, strides, dtype=kind.dtype, device="meta"))
                at += kind.axes + 1
                device = kind.device
            else:
                results.append(integers.pop(0) if kind is int else kind)
        return results if step.packed else results[0], device


def _on_meta(value: Tensor) -> Tensor:
    """In a dry run, a tensor that was constant until something was written to it still has a real value."""
    if value.is_meta:
        return value
    memory = torch.empty(value.untyped_storage().nbytes() // value.element_size(), dtype=value.dtype, device="meta")
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())
