"""Records one model call as a list of aten ops."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .internals import tree_flatten
from .job import Blocked
from .watch import Watch, aten, memory, tensors_in

_HOST_READS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__repr__", "__format__"}
_WHOLE = {"pad", "instance_norm"}  # recorded as one op each, for the layer kernels
# These mostly give a value per structure or per atom, in which case a replay only has to check their length.
COUNTING = aten.bincount.default, aten.repeat_interleave.Tensor


class Role(enum.IntFlag):
    """What a value depends on, beside the weights."""

    WEIGHTS = 0
    CONTEXT = 1  # inputs that stay the same over a row's calls
    TIME = 2
    STATE = 4  # inputs that change with every call


@dataclass(frozen=True, slots=True)
class Slot:
    """A tensor of the call. Those from one `base` share memory."""

    number: int
    base: int
    role: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] = field(compare=False)


class Step(NamedTuple):
    op: Any
    args: Any  # with a slot in place of each tensor, as in the other two
    kwargs: Any
    result: Any


class Tape(Watch):
    """Two calls with equal `steps` compute the same function of their inputs and `weights`."""

    def __init__(self, inputs: Sequence[tuple[Tensor, Role]]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.weights: dict[Slot, Tensor] = {}  # every other tensor that the call reads and does not make
        self.last_write: dict[int, int] = {}  # a base, and the number of slots when it was last written
        self.constants: set[Slot] = set()  # those of `weights` that the call made from Python values
        self.host_reads = 0  # the roles of the single values that were read on the host; a replay checks them
        self._awkward: set[int] = set()  # bases written by an op that returns something else
        self._count, self._mark = 0, object()
        self._roles: dict[int, int] = {}  # by base; a write may widen it
        self._outside: dict[int, Slot] = {id(tensor): self._new(tensor, role) for tensor, role in inputs}
        self._input_memory = {memory(tensor) for tensor, _ in inputs}
        self.inputs = [self._outside[id(tensor)] for tensor, _ in inputs]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _Functions(self), super().watching():
            yield

    def _new(self, tensor: Tensor, role: int, base: int | None = None) -> Slot:
        self._count += 1
        strides = tensor.stride() if tensor.layout is torch.strided else ()
        slot = Slot(self._count, base or self._count, role, tuple(tensor.shape), tensor.dtype, tensor.device, strides)
        self._roles.setdefault(slot.base, role)
        return slot

    def slot(self, tensor: Tensor) -> Slot:
        # Values are marked rather than held, so that recording needs no more memory than the call.
        mark, slot = vars(tensor).get("_fuseval_slot", (None, None))
        if mark is self._mark:
            return slot
        if id(tensor) not in self._outside:
            if memory(tensor) and (memory(tensor) in self.made or memory(tensor) in self._input_memory):
                self.object("the model makes a view that torch's dispatcher does not see")
            self._outside[id(tensor)] = self._new(tensor, Role.WEIGHTS)
            self.weights[self._outside[id(tensor)]] = tensor
        return self._outside[id(tensor)]

    def role(self, values: Any) -> int:
        role = 0
        for tensor in tensors_in(values):
            slot = self.slot(tensor)
            role |= slot.role | self._roles[slot.base]
        return role

    def _slots(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.slot(value)
        return [self._slots(item) for item in value] if isinstance(value, list | tuple) else value

    def saw(self, op: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor]) -> None:
        if op is aten.lift_fresh.default:  # torch.tensor(...): a constant, copied in case it is written to
            constant = self._new(result, Role.WEIGHTS)
            self.weights[constant] = result.clone()
            self.constants.add(constant)
            vars(result)["_fuseval_slot"] = self._mark, self._new(result, Role.WEIGHTS)
            self.steps.append(Step(aten.clone.default, [constant], {}, self.slot(result)))
            return
        sources = list(tensors_in([*args, *kwargs.values()]))
        step = op, self._slots(args), {name: self._slots(value) for name, value in kwargs.items()}
        role = 0 if "::new_" in op.name() else self.role(sources)
        if role and _reads_values(op, args):
            self.host_reads |= role
            counts_rows = op in COUNTING and any(slot.shape[:1] == result.shape for slot in self.inputs)
            if not (counts_rows or isinstance(result, int | float)):
                self.object(f"the model makes a tensor whose size depends on values ({op})")
        bases = {memory(tensor): self.slot(tensor).base for tensor in sources if tensor.numel()}
        for tensor in written:
            self.last_write[self.slot(tensor).base] = self._count
            if tensor is not result:
                self._awkward.add(self.slot(tensor).base)
            self._roles[self.slot(tensor).base] |= role
        for tensor in tensors_in(result):
            if id(tensor) not in self._outside:
                vars(tensor)["_fuseval_slot"] = self._mark, self._new(tensor, role, bases.get(memory(tensor)))
        self.steps.append(Step(*step, self._slots(result)))

    def without_simple_writes(self) -> tuple[list[Step], dict[int, int]]:
        """The steps, with `x.op_()` as `x = x.op()` wherever `x` has no view; and what remains of `last_write`."""
        simple = set(self.last_write) - self._awkward - {slot.base for slot in self.inputs}
        for op, args, kwargs, result in self.steps:
            slots = [slot for slot in tree_flatten((args, kwargs))[0] if isinstance(slot, Slot)]
            for slot in tree_flatten(result)[0]:
                if isinstance(slot, Slot) and slot.base < slot.number <= self.last_write.get(slot.base, 0) + 1:
                    same_type = all(
                        s.dtype == slot.dtype for s in slots if s.dtype.is_floating_point or s.dtype.is_complex
                    )
                    if not (_out_of_place(op) and same_type and slots[0].base == slot.base):
                        simple.discard(slot.base)
        steps = [
            step._replace(op=_out_of_place(step.op) or step.op)
            if getattr(step.result, "base", None) in simple
            else step
            for step in self.steps
        ]
        return steps, {base: when for base, when in self.last_write.items() if base not in simple}


def without_host_reads(run: Callable[[], Any], inputs: Sequence[Tensor]) -> Tape:
    """Record `run`, and raise `Blocked` if a value that depends on these inputs reaches Python."""
    tape = Tape([(value, Role.STATE) for value in inputs])
    with tape.watching():
        run()
    if tape.host_reads:
        raise Blocked("the model reads its input on the host, and may branch on it")
    return tape


_SIMPLE_WRITES = {
    *("add", "sub", "mul", "div", "neg", "exp", "relu", "leaky_relu", "silu", "sigmoid", "tanh", "clamp"),
    *("masked_fill", "index_add", "index_put", "scatter_add", "scatter_reduce"),
}


def _out_of_place(op: Any) -> Any:
    name, _, overload = op.__name__.partition("_.")
    return getattr(getattr(aten, name), overload, None) if name in _SIMPLE_WRITES else None


def _reads_values(op: Any, args: Any) -> bool:
    """Whether the op hands a value, or a shape that depends on values, to Python."""
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


class _Functions(TorchFunctionMode):
    """Sees the reads that bypass the dispatcher, and has a few functions recorded in a better form."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _HOST_READS and self.tape.role(args[0]):
            self.tape.object(f"the model reads a value on the host ({name})")
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            listed = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, list | tuple)]
            if self.tape.role(tree_flatten(listed)[0]):
                self.tape.object(f"the model reads a value on the host ({name})")
        if name in _WHOLE and not torch.is_grad_enabled():
            with torch.inference_mode():  # in which torch does not take them apart
                result = function(*args, **kwargs or {})
            return result.clone()
        if name == "one_hot":
            return _one_hot(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own checks the range of the classes on the host."""
    if not 0 < num_classes <= 1024:
        return torch.nn.functional.one_hot(tensor, num_classes)
    table = torch.eye(num_classes, dtype=torch.int64, device=tensor.device)
    return table.index_select(0, tensor.reshape(-1)).view(*tensor.shape, num_classes)
