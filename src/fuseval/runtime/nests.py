"""Takes a module's arguments and results apart into tensors and a spec, and puts them together again.

Unlike a pytree, it goes into any plain object, keeps what is shared shared, and can update containers in place, as
modules do that add their results to the batch.
"""

import enum
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler import Unsupported
from .arguments import has_many_rows, row_count

_CONSTANTS = type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, enum.Enum, type
_MOST_PARTS = 2048

Spec = tuple[Any, ...]  # its kind, and then what that kind needs


class Flattener:
    """Numbers the tensors and the mutable containers in the order in which it meets them, after those it is given.

    An integer that is the number of rows of one of the `counted` tensors, as `num_nodes` is, is noted as that.
    """

    def __init__(
        self, tensors: Sequence[Tensor] = (), containers: Sequence[Any] = (), counted: Sequence[int] = ()
    ) -> None:
        self.counted = counted
        self.integers: set[int] = set()  # the other ones that it has met
        self._counts = {row_count(tensors[number]): number for number in reversed(counted)}
        self.tensors = list(tensors)
        self.containers = list(containers)
        self._numbers = {id(thing): number for known in (tensors, containers) for number, thing in enumerate(known)}
        self._entered: set[int] = set()

    def _number(self, thing: Any, known: list[Any]) -> int:
        if id(thing) not in self._numbers:
            self._numbers[id(thing)] = len(known)
            known.append(thing)
            if len(known) > _MOST_PARTS:
                raise Unsupported(f"its arguments or results have more than {_MOST_PARTS} parts")
        return self._numbers[id(thing)]

    def spec(self, value: Any) -> Spec:
        kind = type(value)
        if isinstance(value, Tensor):
            return "tensor", self._number(value, self.tensors)
        if kind is int:
            if value in self._counts:
                return "count", self._counts[value]
            self.integers.add(value)
        if isinstance(value, _CONSTANTS):
            return "constant", kind, value
        if kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            return "tuple", kind, tuple(map(self.spec, value))
        if kind is weakref.ref:  # a torch_geometric graph's storage points back to it
            return "weak", self.spec(value())
        if id(value) in self._entered:
            return "seen", self._numbers[id(value)]
        if _builtin_base(kind) is None or isinstance(value, nn.Module):
            raise Unsupported(f"it takes or returns a {kind.__name__}")
        self._entered.add(id(value))
        number = self._number(value, self.containers)
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        parts = [tuple((key, self.spec(part)) for key, part in pairs) for pairs in (items, _attributes(value).items())]
        return "container", kind, number, *parts


def flattened(arguments: Any) -> tuple[Spec, Flattener]:
    """With the integers that count atoms or edges tied to a tensor, so that one spec serves all batches."""
    first = Flattener()
    spec = first.spec(arguments)
    counted = [n for n, x in enumerate(first.tensors) if has_many_rows(x) and row_count(x) in first.integers]
    if not counted:
        return spec, first
    second = Flattener(first.tensors, counted=counted)
    return second.spec(arguments), second


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _builtin_base(kind: type) -> Any:
    """The built-in class that holds all of an object's state beside its `__dict__`; None if there is none."""
    if any(vars(base).get("__slots__") for base in kind.__mro__):
        return None
    base = next(base for base in kind.__mro__ if base is object or "__new__" in vars(base) or base is OrderedDict)
    return base if base in (object, list, dict, OrderedDict) and kind is not object else None


class Builder:
    """The reverse. It fills the `containers` that it is given anew, and makes the others."""

    def __init__(self, tensors: Sequence[Tensor], containers: Sequence[Any] = ()) -> None:
        self.tensors = tensors
        self.containers = dict(enumerate(containers))

    def build(self, spec: Spec) -> Any:
        match spec:
            case "tensor", number:
                return self.tensors[number]
            case "count", number:
                return row_count(self.tensors[number])
            case "constant", _, value:
                return value
            case "tuple", kind, parts:
                return tuple.__new__(kind, map(self.build, parts))
            case "weak", target:
                return weakref.ref(self.build(target))
            case "seen", number:
                return self.containers[number]
        return self._container(*spec[1:])

    def _container(self, kind: Any, number: int, items: Any, attributes: Any) -> Any:
        base = _builtin_base(kind)
        if number not in self.containers:
            self.containers[number] = base.__new__(kind)
        container = self.containers[number]
        if base is not object:
            base.clear(container)
        for key, part in items:
            if base is list:
                list.append(container, self.build(part))
            else:
                base.__setitem__(container, key, self.build(part))
        _attributes(container).clear()
        _attributes(container).update({name: self.build(part) for name, part in attributes})
        return container
