"""The Python state that a model's call can reach: to see what the call changed, and to undo it."""

import functools
import logging
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .internals import BOOKKEEPING, FORWARD_STATE

ABSENT: Any = object()
_DEPTH = 3  # containers, objects and closures that are followed from a module
_LONG = 256  # the items of a longer container are compared, but not followed
_SCALARS = (int, float, str, bool, type(None))
_OPAQUE = (*_SCALARS, type, types.ModuleType, logging.Logger)


class Snapshot:
    """Covers modules' attributes, their hooks, and the closures and globals of their `forward` methods."""

    def __init__(self, *roots: Any) -> None:
        self._held: list[tuple[Any, Any]] = []  # a mutable thing, and its content
        self._tensors: list[tuple[Tensor, int, Tensor]] = []
        self._seen: set[int] = set()
        for root in roots:
            self._visit(root, _DEPTH + 1)

    def _visit(self, thing: Any, depth: int) -> None:
        if isinstance(thing, _OPAQUE) or id(thing) in self._seen or (depth <= 0 and not isinstance(thing, nn.Module)):
            return
        self._seen.add(id(thing))
        inside: Any = ()
        if isinstance(thing, nn.Module):
            state, depth = vars(thing), _DEPTH + 1
            self._held.append((state, dict(state)))
            inside = [value for name, value in state.items() if name not in BOOKKEEPING and name != "_trainer"]
            inside += [state[name] for name in FORWARD_STATE if isinstance(state.get(name), dict) and state[name]]
            inside += [*thing.children(), vars(type(thing)).get("forward")]
        elif isinstance(thing, Tensor):
            # `.data = ...` is no op that could be watched.
            if type(thing) in (Tensor, nn.Parameter) and thing.layout is torch.strided:
                self._tensors.append((thing, thing.data_ptr(), thing.data))
        elif isinstance(thing, types.FunctionType):
            if not (thing.__module__ or "").startswith("torch."):
                inside = [*(thing.__closure__ or ()), *(thing.__defaults__ or ()), _Globals(thing)]
                depth += 2
        elif isinstance(thing, types.MethodType):
            inside, depth = (thing.__self__, thing.__func__), depth + 1
        elif isinstance(thing, functools.partial):
            inside, depth = (thing.func, *thing.args, *thing.keywords.values()), depth + 1
        elif isinstance(thing, tuple):
            inside = thing[:_LONG]
        elif (content := _content(thing)) is not None:
            self._held.append((thing, content))
            if isinstance(content, dict) and len(content) <= _LONG:
                shallow = isinstance(thing, _Globals)  # a library's functions would lead everywhere
                inside = [v for v in content.values() if not (shallow and callable(v))]
        elif hasattr(thing, "__dict__"):
            inside, depth = (vars(thing),), depth + 1 if depth >= _DEPTH else 0
        for part in inside:
            self._visit(part, depth - 1)

    def _changed(self) -> Iterator[tuple[Any, Any, list[tuple[Any, Any]]]]:
        for thing, before in self._held:
            after = _content(thing)
            if isinstance(before, dict):
                pairs = [
                    (before.get(key, ABSENT), value)
                    for key, value in after.items()
                    if before.get(key, ABSENT) is not value
                ]
                pairs += [(before[key], ABSENT) for key in before.keys() - after.keys()]
                pairs = [(a, b) for a, b in pairs if not (type(a) is type(b) and isinstance(a, _SCALARS) and a == b)]
                if pairs and not isinstance(thing, dict | types.CellType | _Globals):
                    pairs = [(thing if a is ABSENT else a, b) for a, b in pairs]  # a longer list is no first-use cache
            else:
                pairs = [] if repr(before) == repr(after) else [(thing, thing)]
            if pairs:
                yield thing, before, pairs

    def changes(self) -> list[tuple[Any, Any]]:
        """Each value that has been replaced, with its replacement. `ABSENT` stands for a missing entry."""
        moved = [(address, tensor) for tensor, address, _ in self._tensors if tensor.data_ptr() != address]
        return [*moved, *(pair for _, _, pairs in self._changed() for pair in pairs)]

    def restore(self) -> None:
        for thing, before, _ in list(self._changed()):
            _put_back(thing, before)
        for tensor, address, data in self._tensors:
            if tensor.data_ptr() != address:
                tensor.data = data


class _Globals:
    """The globals that a function names."""

    def __init__(self, function: types.FunctionType) -> None:
        self.space = function.__globals__
        self.names = [name for name in function.__code__.co_names if name in self.space]


def _content(thing: Any) -> Any:
    """A mutable thing's items as a dict, or the state of a small array or a generator as a tuple; else None."""
    if isinstance(thing, dict):
        return dict(thing)
    if isinstance(thing, list | deque | set):
        return dict(enumerate(thing))
    if isinstance(thing, _Globals):
        return {name: thing.space.get(name) for name in thing.names}
    if isinstance(thing, types.CellType):
        return {} if thing == types.CellType() else {0: thing.cell_contents}
    if isinstance(thing, np.ndarray) and thing.size <= _LONG and not thing.dtype.hasobject:
        return (thing.tobytes(),)
    if isinstance(thing, np.random.Generator):
        return (thing.bit_generator.state,)
    if isinstance(thing, np.random.RandomState):
        return (thing.get_state(),)
    if isinstance(thing, random.Random):
        return (thing.getstate(),)
    return None


def _put_back(thing: Any, content: Any) -> None:
    if isinstance(thing, dict | set):
        thing.clear()
        thing.update(content if isinstance(thing, dict) else content.values())
    elif isinstance(thing, list | deque):
        thing.clear()
        thing.extend(content.values())
    elif isinstance(thing, _Globals):
        thing.space.update(content)
    elif isinstance(thing, types.CellType):
        thing.cell_contents = content.get(0)
    elif isinstance(thing, np.ndarray):
        thing[...] = np.frombuffer(content[0], thing.dtype).reshape(thing.shape)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = content[0]
    elif isinstance(thing, np.random.RandomState):
        thing.set_state(content[0])
    else:
        thing.setstate(content[0])
