"""The part of tracing that happens above the dispatcher, where torch's Python functions are called."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import LazyInit
from ..internals import without_dispatch_modes
from .recorder import KEPT_WHOLE, Recorder, active_recorder, refuse, traced
from .trace import Location

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), contextlib.__file__
_MOST_CLASSES = 1024  # of a one-hot encoding that is looked up in an identity matrix


class Functions(TorchFunctionMode):
    """Notes the user's line, lets constants be read, and has a few functions recorded in a better form.

    No trace depends on it for being complete: a read that it does not know raises all the same.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.touched: set[int] = set()  # the identities of the tensors from outside whose methods were called

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and not traced(args[0]):
            self.touched.add(id(args[0]))
        name = getattr(function, "__name__", "")
        if name != "__get__":
            self.recorder.location = _users_line(sys._getframe(1)) or self.recorder.location
            self.recorder.differentiates |= name == "grad"
            if name in _RULES:
                return _RULES[name](function, *args, **kwargs or {})
        return function(*args, **kwargs or {})


def _users_line(frame: FrameType | None) -> Location | None:
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return Location(frame.f_code, frame.f_lineno)
        if frame.f_code.co_name == "_run_recorded":
            break
        frame = frame.f_back
    return None


def _read(function: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    known = traced(tensor)
    recorder = active_recorder()
    if recorder and isinstance(tensor, Tensor):
        recorder.read_ids |= known.memory.weights if known else {id(tensor)}
    if known is None:
        if recorder and isinstance(tensor, Tensor):
            recorder.weight(tensor)  # so that a change to it is noticed
        return function(tensor, *args, **kwargs)
    if known.memory.varies:
        refuse(f"the model reads a tensor on the host that depends on its input ({function.__name__})")
    known.memory.writable = False  # an array would share it
    with without_dispatch_modes():
        return function(known.value.clone(), *args, **kwargs)


def _set(function: Any, tensor: Tensor, value: Any) -> None:
    name = function.__self__.__name__
    # torch itself clears the hooks after an op in place, which shows here if the op is in TorchScript.
    clears_hooks = name == "_backward_hooks" and value is None and traced(tensor)
    if name != "requires_grad" and not clears_hooks:
        refuse(f"the model assigns to a tensor's {name}", LazyInit)
    function(tensor, value)


def _on_backward(function: Callable[..., Any], *_: Any, **__: Any) -> None:
    refuse(f"the model asks for work in a later backward pass ({function.__name__})")


def _backward(*_: Any, **__: Any) -> None:
    refuse("the model calls backward(), which adds to its parameters' gradients")


def _whole(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if torch.is_grad_enabled() and any(isinstance(v, Tensor) and v.requires_grad for v in (*args, *kwargs.values())):
        return function(*args, **kwargs)
    with torch.inference_mode():  # in which torch does not take it apart
        return function(*args, **kwargs)


def _one_hot(function: Callable[..., Tensor], tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own checks the range of the classes on the host."""
    if not 0 < num_classes <= _MOST_CLASSES:
        return function(tensor, num_classes)
    return torch.nn.functional.embedding(tensor, torch.eye(num_classes, dtype=torch.int64, device=tensor.device))


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["tolist", "numpy", "__array__"], _read),
    **dict.fromkeys(["register_hook", "retain_grad"], _on_backward),
    **dict.fromkeys(KEPT_WHOLE, _whole),
    "backward": _backward,
    "__set__": _set,
    "one_hot": _one_hot,
}
