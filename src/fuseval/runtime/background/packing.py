"""The trainer's side of pickling: it freezes an evaluator as it is now."""

import copy
import copyreg
import io
import itertools
import pickle
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ...compiler.internals import BOOKKEEPING, private_loader
from ..loading import _whole
from ..ranks import Ranks
from . import replica
from .replica import RawParcel, RawTensor

_NUMBERS = itertools.count()
_IDENTITIES: dict[int, int] = {}  # by `id`, a number that, unlike it, no later object gets


@dataclass
class Parcel:
    """A pickle, and copies on the host of the tensors that it refers to."""

    pickled: bytes
    tensors: list[Tensor]

    def raw(self) -> RawParcel:
        return RawParcel(self.pickled, list(map(RawTensor.of, self.tensors)))


@dataclass
class Data:
    """A loader or a data set. It is sent once, and after that pickles name it by its number."""

    original: Any
    parcel: Parcel | None  # None once the worker has it
    number: int = field(default_factory=lambda: next(_NUMBERS))

    def __reduce__(self) -> tuple[Any, ...]:
        return replica.data, (self.number,)


class Packer(cloudpickle.Pickler):
    """Pickles one value, with closures and the classes of a script or notebook by value.

    Args:
        ranks: the group among which the loader would be shared.
        stand_ins: by an object's `id`, what is sent in its place.
        known: by their `id`, the loaders and data sets of the last submission. None pickles them like anything else.
    """

    def __init__(self, ranks: Ranks, stand_ins: Mapping[int, Any], known: Mapping[int, Data] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.ranks = ranks
        self.stand_ins = dict(stand_ins)
        self.known = known
        self.data: dict[int, Data] = {}
        self._copies: dict[int, Tensor] = {}  # by the `id` of the original, which the pickler's memo keeps alive
        self._reducers: dict[type, Callable[[Any, Any], Any]] = {}

    def pack(self, value: Any) -> Parcel:
        try:
            self.dump(value)
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the evaluator can't be sent to a worker: {error}. Its model, loader and functions must be picklable, "
                "along with the globals that they name. Leave that object out in a __getstate__, or call the evaluator."
            ) from error
        return Parcel(self._file.getvalue(), list(self._copies.values()))

    def once(self, source: Any) -> Data:
        """Mark a loader or a data set as one to send only once."""
        assert self.known is not None
        if id(source) not in self.data:
            earlier = self.known.get(id(source))
            self.data[id(source)] = earlier or Data(source, Packer(self.ranks, self.stand_ins).pack(source))
        return self.data[id(source)]

    def weights(self, model: nn.Module) -> dict[str, Any]:
        """A copy of the state dict. It shares the tensors that were packed."""
        state = model.state_dict(keep_vars=True)
        for name, value in state.items():
            if id(value) in self._copies:
                state[name] = self._copies[id(value)]
            else:
                state[name] = _on_host(value) if isinstance(value, Tensor) else copy.deepcopy(value)
        return state

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.stand_ins:
            return replica.same, (self.stand_ins[id(value)],)
        kind = type(value)
        if kind not in self._reducers:
            self._reducers[kind] = next(reducer for kinds, reducer in _REDUCERS if issubclass(kind, kinds))
        return self._reducers[kind](self, value)

    def _tensor(self, tensor: Tensor) -> Any:
        kind = type(tensor)
        if (
            kind not in (Tensor, nn.Parameter)
            or tensor.layout != torch.strided
            or tensor.is_quantized
            or tensor.is_meta
        ):
            return NotImplemented
        arguments = len(self._copies), str(tensor.device), kind is nn.Parameter, tensor.requires_grad
        self._copies[id(tensor)] = _on_host(tensor)
        return replica.tensor, arguments, vars(tensor) or None, None, None, replica.set_attributes

    def _device(self, device: torch.device) -> Any:
        return replica.device, (str(device),)

    def _code(self, code: types.CodeType) -> Any:
        _, arguments = self.dispatch_table[types.CodeType](code)
        return replica.code, (arguments,)

    def _module(self, module: nn.Module) -> Any:
        if "parametrizations" in vars(module)["_modules"]:  # torch refuses, because plain pickle can't name the class
            state = nn.Module.__getstate__(module)
        else:
            reduced: Any = module.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if reduced[:2] != (copyreg.__newobj__, (type(module),)) or any(reduced[3:]):  # type: ignore[attr-defined]
                return reduced
            state = reduced[2]
        if not isinstance(state, dict) or not state.keys() >= replica.HOOKS:
            return _kept(module, state, replica.set_state)
        state = {name: value for name, value in state.items() if name not in replica.HOOKS or value}
        if not self.stand_ins.keys().isdisjoint(map(id, vars(module).values())):  # even what `__getstate__` leaves out
            state |= {name: value for name, value in vars(module).items() if id(value) in self.stand_ins}
        return _kept(module, state, replica.set_state_and_hooks)

    def _script_module(self, module: torch.jit.ScriptModule) -> Any:
        """A scripted function, such as e3nn's spherical harmonics, arrives as a module that calls it."""
        saved = io.BytesIO()
        torch.jit.save(module, saved)
        return replica.script_module, (saved.getvalue(),)

    def _distributed_module(self, wrapper: nn.Module) -> Any:
        """Only the shell, which a pass bypasses. The rest needs a process group."""
        state = {name: value for name, value in vars(wrapper).items() if name in BOOKKEEPING}
        return _kept(wrapper, state, replica.set_attributes)

    def _data(self, source: Any) -> Any:
        if self.known is not None:
            return self.once(source).__reduce__()
        if not isinstance(source, DataLoader):
            return NotImplemented
        samplers = {name: _whole(getattr(source, name), self.ranks) for name in ("sampler", "batch_sampler")}
        return private_loader(source, **samplers).__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    def _other(self, value: Any) -> Any:
        """A frozen record that is compared by identity, such as a `Convention`, may be in the key of a plan."""
        record = getattr(type(value), "__dataclass_params__", None)
        if record and record.frozen and not record.eq and hasattr(value, "__dict__"):
            return _kept(value, vars(value), replica.set_attributes)
        return super().reducer_override(value)


# The first that matches applies.
_REDUCERS: list[tuple[Any, Callable[[Any, Any], Any]]] = [
    (Tensor, Packer._tensor),
    (torch.device, Packer._device),
    (types.CodeType, Packer._code),
    ((torch.jit.ScriptModule, torch.jit.ScriptFunction), Packer._script_module),
    (nn.parallel.DistributedDataParallel, Packer._distributed_module),
    (nn.Module, Packer._module),
    ((DataLoader, Dataset), Packer._data),
    (object, Packer._other),
]


def _kept(original: Any, state: Any, setter: Callable[[Any, Any], None]) -> tuple[Any, ...]:
    """The reduction of an object whose replica keeps its identity from one submission to the next."""
    if id(original) not in _IDENTITIES:
        _IDENTITIES[id(original)] = next(_NUMBERS)
        weakref.finalize(original, _IDENTITIES.pop, id(original)).atexit = False
    return replica.kept, (_IDENTITIES[id(original)], type(original)), state, None, None, setter


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
