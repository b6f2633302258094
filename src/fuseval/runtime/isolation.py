"""Keeps a validation pass from changing anything that training can see."""

import contextlib
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..compiler.internals import own_parameters, switch_autocast
from .randomness import RandomStream

# Random generators and thread counts belong to the process, so passes take turns.
_TURN = threading.RLock()


def _restore_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    # Parents come first. `train` is called, not just the flag set, because modules override it.
    for module, training in modes:
        if module.training != training:
            module.train(training)
    for module, training in modes:
        if module.training != training:
            module.training = training


def _set_gradients(gradients: Sequence[tuple[nn.Parameter, Any]]) -> None:
    for parameter, gradient in gradients:
        if parameter.grad is not gradient:
            parameter.grad = gradient


def roots_of(model: Any) -> list[nn.Module]:
    """The model itself; or, if it is no module, those that it holds."""
    held = [model] if isinstance(model, nn.Module) else getattr(model, "__dict__", {}).values()
    return [module for module in held if isinstance(module, nn.Module)]


def modules_of(model: Any) -> list[nn.Module]:
    """Parents first."""
    return list({id(module): module for root in roots_of(model) for module in root.modules()}.values())


@contextlib.contextmanager
def isolated_eval(model: Any, device: torch.device, stream: RandomStream, grad: bool) -> Iterator[None]:
    """Inside, the model is in eval mode and draws from `stream`. The caller's grad mode and autocast are off, and so
    are `DistributedDataParallel` and any autocast that is wrapped around a `forward`. All of it is put back afterwards.
    """
    with _TURN, stream(), contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(grad))
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                undo.enter_context(torch.autocast(kind, enabled=False))

        modules = modules_of(model)
        # A frozen TorchScript module has no mode.
        modes = [(module, module.training) for module in modules if hasattr(module, "training")]
        undo.callback(_restore_modes, modes)
        if not isinstance(model, nn.Module) and getattr(model, "training", False):
            model.eval()
            undo.callback(model.train)
        for module, _ in modes:
            if module.training:
                module.eval()
        for module in modules:
            if (inner := _wrapped_module(module)) is not None and "forward" not in vars(module):
                vars(module)["forward"] = inner
                undo.callback(vars(module).pop, "forward")
        for context in _autocasts_around_forward(modules):
            undo.callback(switch_autocast, context, switch_autocast(context, False))
        # A model that calls backward() must not add to the gradients that training has gathered.
        gradients = [(p, p.grad) for p in own_parameters(modules) if p.is_leaf]
        undo.callback(_set_gradients, gradients)
        _set_gradients([(parameter, None) for parameter, _ in gradients])
        yield


def _wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper for training.

    `DistributedDataParallel` broadcasts buffers, and hangs unless all ranks call it equally often. Lightning Fabric's
    wrapper casts the inputs and enables autocast.
    """
    wraps = isinstance(module, nn.parallel.DistributedDataParallel) or type(module).__name__ == "_FabricModule"
    return module.module if wraps else None  # type: ignore[return-value]


def _autocasts_around_forward(modules: Sequence[nn.Module]) -> list[torch.autocast]:
    """Those that decorate a class's `forward`, or were wrapped around a module's, as Accelerate's `prepare` does."""
    own = [vars(module)["forward"] for module in modules if "forward" in vars(module)]
    functions = own + [vars(base).get("forward") for kind in set(map(type, modules)) for base in kind.__mro__]
    found = {}
    seen = set()
    for function in functions:
        if not callable(function) or isinstance(function, nn.Module) or id(function) in seen:
            continue
        seen.add(id(function))
        if isinstance(function, torch.autocast):
            found[id(function)] = function
        functions += [getattr(function, name, None) for name in ("__wrapped__", "__func__", "func")]
        functions += [cell.cell_contents for cell in getattr(function, "__closure__", None) or () if _is_filled(cell)]
    return list(found.values())


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()
