"""The worker's side of pickling: it makes a replica from a parcel.

Every submission rebuilds the replica, so nothing that one pass leaves in a model reaches the next. Only the identities
of modules, frozen records and code are kept, because plans are cached by them.
"""

import io
import pickle
import types
import weakref
from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# A module's dicts of hooks. Empty ones are left out of pickles, where they would take most of the time.
HOOKS = frozenset(name for name, value in vars(nn.Module()).items() if "hook" in name and type(value) is OrderedDict)


class RawTensor(NamedTuple):
    """A dense tensor on the host, in a form that pickle writes without another copy."""

    memory: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "RawTensor":
        memory = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
        return cls(memory, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def on(self, device: torch.device) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).copy_(torch.from_numpy(self.memory))
        return tensor


class RawParcel(NamedTuple):
    pickled: bytes
    tensors: list[RawTensor]


@dataclass
class Unpacker:
    """Holds what lasts from one submission to the next."""

    device: torch.device | None
    data: dict[int, Any] = field(default_factory=dict)  # loaders and data sets, by their numbers
    kept: weakref.WeakValueDictionary[Any, Any] = field(default_factory=weakref.WeakValueDictionary)
    codes: dict[Any, types.CodeType] = field(default_factory=dict)
    tensors: list[RawTensor] = field(default_factory=list)  # of the parcel that is being unpacked

    def unpack(self, parcel: RawParcel) -> Any:
        self.tensors = parcel.tensors
        _UNPACKER.set(self)
        value = pickle.loads(parcel.pickled)
        self.tensors = []
        if self.device is not None and self.device.type != "cpu":  # training may be on the CPU
            for module in [thing for thing in self.kept.values() if isinstance(thing, nn.Module)]:
                module.to(self.device)
        return value


_UNPACKER: ContextVar[Unpacker] = ContextVar("unpacker")

# Pickles call the functions below.


def device(name: str) -> torch.device:
    """What stands for the trainer's device of that name."""
    chosen = _UNPACKER.get().device
    return torch.device(name) if chosen is None or name in ("cpu", "meta") else chosen


def tensor(number: int, place: str, is_parameter: bool, requires_grad: bool) -> Tensor:
    value = _UNPACKER.get().tensors[number].on(device(place))
    return nn.Parameter(value, requires_grad) if is_parameter else value.requires_grad_(requires_grad)


def kept(identity: int, kind: Any) -> Any:
    """The same object as in the last submission, if the original was in that too. A setter below then refills it."""
    return _UNPACKER.get().kept.setdefault((identity, kind), kind.__new__(kind))


def script_module(saved: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(saved), map_location=_UNPACKER.get().device)


def code(arguments: tuple[Any, ...]) -> types.CodeType:
    made = types.CodeType(*arguments)
    return _UNPACKER.get().codes.setdefault((made, made.co_filename), made)


def data(number: int) -> Any:
    return _UNPACKER.get().data[number]


def same(value: Any) -> Any:
    return value


def set_state(module: nn.Module, state: Any) -> None:
    vars(module).clear()
    module.__setstate__(state)


def set_state_and_hooks(module: nn.Module, state: dict[str, Any]) -> None:
    set_state(module, {name: OrderedDict() for name in HOOKS} | state)


def set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    vars(owner).clear()
    vars(owner).update(attributes)
