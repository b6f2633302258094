"""The Python state that a model's call can reach: to see what has changed, and to undo it."""

import argparse
import contextlib
import copy
import enum
import functools
import inspect
import logging
import operator
import os
import random
import sys
import threading
import types
from collections import UserDict, UserList, defaultdict, deque
from collections.abc import Iterator
from itertools import chain
from numbers import Number
from typing import Any, NamedTuple, TypeAliasType, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..generators import GENERATORS, get_state, same_state, set_state
from ..internals import BOOKKEEPING, FORWARD_STATE, CallOverride, global_hooks, scripted_attributes

ABSENT: Any = object()
_LONG = 256  # the items of a longer container are compared but not followed, and a larger array is left out
_SCALARS = frozenset({int, float, str, bool, type(None)})
_INERT = _SCALARS | {Tensor, nn.Parameter, torch.dtype, torch.device, torch.Size}
_ANNOTATIONS = TypeVar, TypeAliasType, types.UnionType
_IMMUTABLE = Number, np.generic, bytes, range, slice, frozenset, enum.Enum, logging.Logger, torch.memory_format
_NAMESPACES = types.SimpleNamespace, argparse.Namespace
_PLAIN_HOLDERS = UserDict, UserList, threading.local, Distribution  # libraries' classes that only hold their attributes
# Their own state is not the model's. The compilers and the algebra would take seconds to walk through.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fuseval", "triton", "warp", "numba", "sympy", "mpmath"}
_CALLED_UNNAMED = "forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__next__", "__enter__"


class Change(NamedTuple):
    name: str
    old: Any  # `ABSENT` stands for a missing entry
    new: Any
    key: Any = None  # in a dict


class _Entries:
    """Some entries of a namespace, such as the globals that a function names; or a closure's cell."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self.owner = owner
        self.names = names

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.owner, types.CellType):
            return iter([ABSENT if self.owner == types.CellType() else self.owner.cell_contents])
        return map((self.owner if isinstance(self.owner, dict) else vars(self.owner)).get, self.names)

    def set(self, name: str, value: Any) -> None:
        if value is ABSENT:
            return
        if isinstance(self.owner, dict):
            self.owner[name] = value
        else:
            setattr(self.owner, "cell_contents" if isinstance(self.owner, types.CellType) else name, value)


class _Attributes(_Entries):
    """What a TorchScript module holds. C++ makes a number or a list anew each time, so an equal one is reused."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        super().__init__(owner, names)
        self.first = [getattr(owner, name, ABSENT) for name in names]

    def __iter__(self) -> Iterator[Any]:
        for name, old in zip(self.names, self.first, strict=True):
            new = getattr(self.owner, name, ABSENT)
            yield old if type(old) is type(new) and not isinstance(new, Tensor) and old == new else new


class _Slots(_Entries):
    """Reached through their descriptors, since a subclass may hide one behind a property, or forbid assignments."""

    def __init__(self, owner: Any) -> None:
        self.slots = _slots_of(type(owner))
        super().__init__(owner, list(self.slots))

    def __iter__(self) -> Iterator[Any]:
        for slot in self.slots.values():
            try:
                yield slot.__get__(self.owner)
            except AttributeError:
                yield ABSENT

    def set(self, name: str, value: Any) -> None:
        if value is ABSENT:
            self.slots[name].__delete__(self.owner)
        else:
            self.slots[name].__set__(self.owner, value)


def _are_equal_scalars(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in _SCALARS and a == b


def is_literal(value: Any) -> bool:
    """Whether it is a scalar, or lists and tuples of them."""
    return all(map(is_literal, value)) if type(value) in (list, tuple) else type(value) in _SCALARS


class Snapshot:
    """Covers modules' attributes and hooks, and all that their code names, at any depth.

    From each `forward` it follows closures, and the globals, methods, class attributes and attributes whose names
    occur in the code that it has reached.
    """

    def __init__(self, *roots: Any) -> None:
        self.roots = roots
        self.scripted: list[nn.Module] = []
        self.unwatched: str | None = None  # something that the code names, and whose content can't be compared
        self._held: list[tuple[str, Any, list[Any] | None]] = []  # a container's name, itself, and its keys
        self._live: list[Any] = []  # views of their present values
        self._dicts: list[dict[Any, Any]] = []  # those whose keys are data too
        self._states: list[tuple[str, Any, Any]] = []  # of generators and small arrays
        self._named = set(_CALLED_UNNAMED)
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._queue: list[tuple[str, Any]] = [("", root) for root in (*roots, *global_hooks())]
        # A pass itself switches the global generators between streams, and the tracer watches them apart.
        generators = vars(np.random.mtrand).get("_rand"), vars(random).get("_inst"), torch.default_generator
        seen: dict[int, Any] = dict.fromkeys(map(id, generators))
        for name, thing in self._queue:
            if type(thing) not in _INERT and id(thing) not in seen:
                seen[id(thing)] = thing
                self._visit(name, thing)
        del self._queue, self._unnamed
        self._read()

    def _hold(self, name: str, container: Any) -> None:
        mapping = isinstance(container, dict)
        self._held.append((name, container, list(container) if mapping else getattr(container, "names", None)))
        self._live.append(container.values() if mapping else container)

    def _offer(self, attributes: Any) -> None:
        """Follow each attribute once some code names it."""
        for name, value in attributes.items():
            if name in self._named:
                self._queue.append((name, value))
            elif type(value) not in _INERT:
                self._unnamed[name].append(value)

    def _visit(self, name: str, thing: Any) -> None:
        if isinstance(thing, nn.Module):
            self._visit_module(thing)
        elif isinstance(thing, types.FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, tuple):
            self._follow(name, tuple.__getitem__(thing, slice(None)))
        elif isinstance(thing, dict | list | deque | set):
            self._hold(name, thing)
            self._dicts += [thing] if isinstance(thing, dict) else []
            self._follow(name, self._live[-1])
        elif isinstance(thing, _PLAIN_HOLDERS):
            self._queue += [(name, vars(thing)), (name, type(thing))]
        elif isinstance(thing, types.MethodType):
            self._queue += [(name, thing.__self__), (name, thing.__func__)]
        elif isinstance(thing, functools.partial):
            self._queue += [(name, part) for part in (thing.func, thing.args, thing.keywords)]
        elif isinstance(thing, property | staticmethod | classmethod):
            self._queue.append((name, thing.fget if isinstance(thing, property) else thing.__func__))
        elif isinstance(thing, GENERATORS) or (isinstance(thing, np.ndarray) and thing.size <= _LONG):
            self._states.append((name, thing, _state_of(thing)))
        elif isinstance(thing, type | types.ModuleType):
            self._visit_namespace(thing)
        elif isinstance(thing, _NAMESPACES) or (_is_users(type(thing)) and _is_written_in_python(type(thing))):
            self._visit_object(name, thing)
        elif not _is_constant(thing):
            self.unwatched = f"{name}, a {type(thing).__name__}"

    def _visit_object(self, name: str, thing: Any) -> None:
        if hasattr(thing, "__dict__"):
            self._hold(name, vars(thing))
            self._offer(vars(thing))
        if slots := _Slots(thing):
            self._hold(name, slots)
            self._offer(dict(zip(slots.names, slots, strict=True)))
        self._queue.append((name, type(thing)))

    def _follow(self, name: str, items: Any) -> None:
        parts = [item for item in items if type(item) not in _INERT]
        if len(parts) > _LONG:
            self.unwatched = f"{name}, which has {len(parts)} parts"
        else:
            self._queue += [(name, part) for part in parts]

    def _visit_module(self, module: nn.Module) -> None:
        name = type(module).__name__
        state = vars(module)
        if isinstance(module, torch.jit.ScriptModule):
            getattr(module, "forward", None)  # a loaded one notes this in its dict at first use
        self._hold(name, state)
        for key in FORWARD_STATE:
            if isinstance(state.get(key), dict):
                self._hold(name, state[key])
                self._queue += [(name, value) for value in state[key].values() if type(value) not in _INERT]
        if isinstance(module, torch.jit.ScriptModule):
            self.scripted.append(module)
            names = scripted_attributes(module)
            values = {key: getattr(module, key, ABSENT) for key in names or ()}
            plain = [key for key, value in values.items() if isinstance(value, Tensor) or is_literal(value)]
            if plain != names:
                self.unwatched = f"{name}, in TorchScript"
            self._hold(name, _Attributes(module, plain))
            self._queue += [(name, child) for child in module.children()]
            return
        self._queue.append((name, type(module)))
        for key in [key for key, value in state.items() if key not in BOOKKEEPING and type(value) not in _INERT]:
            if callable(state[key]) or isinstance(state[key], dict | list | deque | set):
                self._queue.append((f"{name}.{key}", state[key]))
            else:
                self._offer({key: state[key]})

    def _visit_function(self, function: types.FunctionType) -> None:
        cells = [_Entries(*pair) for pair in zip(function.__closure__ or (), _each(function), strict=True)]
        if not _is_users(function.__globals__):  # a decorator, perhaps
            self._queue += [("", value) for cell in cells for value in cell if callable(value)]
            return
        names = _names_in(function.__code__)
        for name in names - self._named:
            self._queue += [(name, value) for value in self._unnamed.pop(name, ())]
        if not names.isdisjoint({"environ", "getenv"}):
            self._queue.append(("os.environ", vars(os.environ).get("_data")))
        self._named |= names
        for entries in [*cells, _Entries(function.__globals__, sorted(names & function.__globals__.keys()))]:
            self._hold("", entries)
            self._queue += zip(entries.names, entries, strict=True)
        self._queue.append((function.__name__, function.__defaults__))

    def _visit_namespace(self, space: type | types.ModuleType) -> None:
        if not _is_users(space):
            return
        attributes = {k: v for k, v in vars(space).items() if k in _CALLED_UNNAMED or not k.startswith("__")}
        self._hold(space.__name__, _Entries(space, list(attributes)))
        self._offer(attributes)
        self._queue += [("", base) for base in getattr(space, "__bases__", ())]

    def is_unchanged(self) -> bool:
        """Quick, and sure if true. A number that was replaced by an equal one makes it false."""
        return (
            list(map(len, self._live)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._live), self._values))
            and all(map(operator.is_, chain.from_iterable(self._dicts), self._keys))
            and not (self._states and self._moved())
        )

    def retaken(self) -> "Snapshot":
        """A snapshot of the same places, as they are now."""
        new = copy.copy(self)
        new._held = [(name, held, list(held) if isinstance(held, dict) else keys) for name, held, keys in self._held]
        new._states = [(name, thing, _state_of(thing)) for name, thing, _ in self._states]
        new._read()
        return new

    @contextlib.contextmanager
    def reinstated(self) -> Iterator[None]:
        """Inside, all is as it was when the snapshot was taken."""
        with contextlib.ExitStack() as stack:
            if not self.is_unchanged():
                stack.callback(self.retaken().restore)
                self.restore()
            yield

    def _read(self) -> None:
        self._lengths = list(map(len, self._live))
        self._values = list(chain.from_iterable(self._live))
        self._keys = list(chain.from_iterable(self._dicts))

    def outline(self) -> int:
        """Equal while no flag is switched, and no hook or attribute comes or goes."""
        return hash((*self._lengths, *[value for value in self._values if type(value) is bool]))

    def digest(self) -> int:
        """Equal, as a rule, for snapshots of the same state."""
        values = [value for value in (*self._values, *self._keys) if not isinstance(value, CallOverride)]
        return hash(tuple([value if type(value) in _SCALARS else id(value) for value in values]))

    def _moved(self) -> list[tuple[str, Any, Any]]:
        def same(thing: Any, state: Any) -> bool:
            if isinstance(thing, np.ndarray):
                return thing.tobytes() == state.tobytes()
            return same_state(get_state(thing), state)

        return [(name, thing, state) for name, thing, state in self._states if not same(thing, state)]

    def _differences(self) -> Iterator[tuple[Any, dict[Any, Any], list[Change]]]:
        """Each container that has changed, with its former entries."""
        start = 0
        for (name, container, keys), live, length in zip(self._held, self._live, self._lengths, strict=True):
            values = self._values[start : start + length]
            start += length
            same_keys = not isinstance(container, dict) or all(map(operator.is_, container, keys or ()))
            if len(live) == length and same_keys and all(map(operator.is_, live, values)):
                continue
            before = dict(zip(keys or range(length), values, strict=True))
            now = container if isinstance(container, dict) else dict(zip(keys or range(len(live)), live, strict=True))
            pairs = ((key, before.get(key, ABSENT), now.get(key, ABSENT)) for key in {**before, **now})
            changes = [
                Change(".".join(filter(None, (name, key))) if isinstance(key, str) else name, old, new, key)
                for key, old, new in pairs
                if old is not new and not _are_equal_scalars(old, new)
            ]
            yield container, before, changes

    def changes(self) -> list[Change]:
        if self.is_unchanged():
            return []
        moved = [Change(name, state, thing) for name, thing, state in self._moved()]
        return [change for _, _, changes in self._differences() for change in changes] + moved

    def restore(self) -> None:
        if self.is_unchanged():
            return
        for container, before, _ in list(self._differences()):
            _put_back(container, before)
        for _, thing, state in self._moved():
            if isinstance(thing, np.ndarray):
                thing[...] = state
            else:
                set_state(thing, state)


def _is_constant(thing: Any) -> bool:
    """Or a library's function or descriptor. An enum of an extension is no `Enum`, but has its members."""
    kind = type(thing)
    is_formula = any(base.__module__ == "sympy.core.basic" for base in kind.__mro__)
    known = kind is object or is_formula or isinstance(thing, (*_IMMUTABLE, *_ANNOTATIONS))
    return known or callable(thing) or hasattr(kind, "__get__") or hasattr(kind, "__members__")


def _state_of(thing: Any) -> Any:
    return thing.copy() if isinstance(thing, np.ndarray) else get_state(thing)


def _put_back(container: Any, entries: dict[Any, Any]) -> None:
    if isinstance(container, _Entries):
        for (name, value), present in zip(entries.items(), list(container), strict=True):
            if value is not present:
                container.set(name, value)
    elif isinstance(container, dict):
        for key in container.keys() - entries.keys():
            del container[key]
        container.update(entries)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(entries.values())


def _each(function: types.FunctionType) -> list[list[str]]:
    return [[name] for name in function.__code__.co_freevars]


def _slots_of(kind: type) -> dict[str, Any]:
    members = [item for base in reversed(kind.__mro__) if "__slots__" in vars(base) for item in vars(base).items()]
    return {name: slot for name, slot in members if inspect.ismemberdescriptor(slot) and not name.startswith("__")}


def _is_written_in_python(kind: type) -> bool:
    """Whether its instances have a dict or slots. Otherwise their state lies in an extension."""
    return any("__dict__" in vars(base) or "__slots__" in vars(base) for base in kind.__mro__)


def _is_users(space: Any) -> bool:
    """For a class, a Python module, or a function's globals."""
    if isinstance(space, dict):
        name = space.get("__name__") or ""
    else:
        name = space.__module__ if isinstance(space, type) else space.__name__
    return name == "__main__" or name.partition(".")[0] not in _LIBRARIES


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    spelt = [constant for constant in code.co_consts if isinstance(constant, str)]  # as for `getattr`
    return frozenset(code.co_names).union(spelt, *inner)
