"""Watches the aten ops of a model call for behaviour that rules levers out."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .internals import UNSAFE_VIEW, DispatchMode, schema_arguments
from .job import Blocked

aten = torch.ops.aten
_QUANTIZES = re.compile("copy|bucketize|searchsorted")


def tensors_in(values: Any) -> Iterator[Tensor]:
    """The tensors among an op's arguments or results."""
    for value in values if isinstance(values, list | tuple) else (values,):
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


def memory(tensor: Tensor) -> int:
    """Equal for tensors that are views of each other; 0 for those that own none."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


@functools.cache
def _traits(op: Any) -> tuple[bool, bool, list[tuple[str, Any, bool]] | None]:
    """Whether the op allocates its result, whether it may draw, and its arguments if it may draw or write."""
    arguments, draws = schema_arguments(op), torch.Tag.nondeterministic_seeded in op.tags
    writes = any(written for _, _, written in arguments)
    allocates = op is aten.lift_fresh.default or not (op.is_view or writes or op is UNSAFE_VIEW)
    return allocates, draws, arguments if draws or writes or "batch_norm" in op.name() else None


class Watch(DispatchMode):
    """Stops the call before it draws a random number or writes to a tensor that it did not make."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int] = {0}  # memory allocated during the call
        self._objection: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Raises `Blocked` for an objection, even if the model has swallowed or rewrapped it."""
        try:
            with self:
                yield
        finally:
            if self._objection:
                raise Blocked(self._objection) from None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        allocates, draws, arguments = _traits(op)
        written = [] if arguments is None else self._vet(op, draws, arguments, args, kwargs)
        result = op(*args, **kwargs)
        if allocates:
            self.made.update((memory(result),) if isinstance(result, Tensor) else map(memory, tensors_in(result)))
        self.saw(op, args, kwargs, result, written)
        return result

    def saw(self, op: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor]) -> None:
        raise NotImplementedError

    def object(self, reason: str) -> None:
        self._objection = self._objection or reason
        raise Blocked(reason)

    def _vet(
        self, op: Any, draws: bool, arguments: list[tuple[str, Any, bool]], args: Any, kwargs: Any
    ) -> list[Tensor]:
        given = {
            name: args[i] if i < len(args) else kwargs.get(name, default)
            for i, (name, default, _) in enumerate(arguments)
        }
        switches = (given.get(name) for name in ("train", "training", "dropout", "dropout_p"))
        active = not any(switch is not None and not switch for switch in switches)
        if draws and active:
            self.object(f"the model draws random numbers ({op})")
        # Batch norm updates its running statistics, though its schema does not say so.
        names = [name for name, _, written in arguments if written or name.startswith("running_")]
        written = list(tensors_in([given[name] for name in names])) if active else []
        if any(memory(tensor) not in self.made for tensor in written):
            self.object(f"the model writes to a tensor that outlives the call ({op})")
        return written


class Fingerprint(Watch):
    """Notes the ops, where their arguments come from, and the tensors that come from outside.

    It costs a third of a full recording, and tells whether an earlier one still holds.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []
        self.details: list[Any] = []
        self.outside: dict[int, Tensor] = {}  # by identity, in the order of their first use
        self.sizes: list[int] = []  # of the results, in bytes; 0 for a view of a weight
        self._results: dict[int, int] = {}  # by identity: their position in the call

    def saw(self, op: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor]) -> None:
        self.ops.append(op)
        if op is aten.lift_fresh.default:  # torch.tensor(...)
            self.details.append(repr(result.tolist()))
        else:
            self._note(args)
            self._note(kwargs.values())
        for value in (result,) if isinstance(result, Tensor) else tensors_in(result):
            self._results[id(value)] = len(self.sizes)
            self.sizes.append(value.numel() * value.element_size() if memory(value) in self.made else 0)

    def _note(self, values: Any) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._note(value)
            elif not isinstance(value, Tensor):
                self.details.append(value if value == value else "nan")
            elif id(value) in self._results:
                self.details.append(self._results[id(value)])
            elif memory(value) not in self.made:
                self.details.append((value.shape, value.dtype))
                self.outside[id(value)], self._results[id(value)] = value, -len(self.outside) - 1


def _all_nan(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and bool(tensor.isnan().all())


class Poison(Watch):
    """For a call in which some rows of `inputs` hold extreme values.

    A value that is NaN throughout has been reduced over all rows. If it goes into anything but further single
    numbers, as a regularisation loss does, rows are mixed: whether or not that reaches the output at these weights
    and this time.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._tainted = {memory(value) for value in inputs if value.is_floating_point()}
        self._reduced: dict[int, tuple[Tensor, Any]] = {}  # by memory: such a value, and the op that made it

    def saw(self, op: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor]) -> None:
        sources, name = list(tensors_in(args)), op.name()
        if op.is_view:
            return
        if name.endswith("_like") or "::new_" in name or self._tainted.isdisjoint(map(memory, sources)):
            self._tainted -= set(map(memory, tensors_in(result)))  # freed memory is handed out again
            return
        if name.startswith("aten::mul") and isinstance(args[1], int | float) and args[1] == 0:
            result.zero_()  # `x.sum() * 0` ties a value into autograd's graph; for finite rows it is zero
            return
        origin = next((self._reduced[memory(s)][1] for s in sources if memory(s) in self._reduced), None)
        if origin and not (isinstance(result, Tensor) and result.is_floating_point() and result.numel() == 1):
            self.object(f"the model mixes rows ({origin})")
        for tensor in tensors_in(result):
            if tensor.is_floating_point() or tensor.is_complex():
                self._tainted.add(memory(tensor))
                if origin or (_all_nan(tensor) and not any(map(_all_nan, sources))):
                    self._reduced[memory(tensor)] = tensor, origin or op
            elif not tensor.is_cpu and tensor.dtype != torch.bool and _QUANTIZES.search(name):
                # An index out of range trips an assertion on the device, from which no process recovers.
                self.object("the model turns its input into indices, so it can't be probed on a GPU")
            else:
                self._tainted.discard(memory(tensor))
