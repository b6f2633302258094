"""Keeps a validation pass from changing anything that training can see."""

import contextlib
import random
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from .internals import own_parameters

# Random generators and thread counts belong to the process, so passes take turns.
_TURN = threading.RLock()


def derived_seed(seed: int) -> int:
    """A seed for the loader and the model that no batch of noise uses."""
    return (seed * 0x9E3779B1 + 0x7F4A7C15) % 2**32


def generator_states(device: torch.device) -> tuple[Any, ...]:
    """The states of the global generators of Python, NumPy, torch and `device`."""
    own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), own


def same_states(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    arrays = zip((a[1][1], *a[2:]), (b[1][1], *b[2:]), strict=True)
    return a[0] == b[0] and a[1][2:] == b[1][2:] and all(x is y or np.array_equal(x, y) for x, y in arrays)


def set_generator_states(states: tuple[Any, ...], device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if states[3] is not None:
        torch.get_device_module(device).set_rng_state(states[3], device)


def _seed(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach every GPU
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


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


class Guard:
    """Inside `with guard():` the model is in eval mode, the generators are seeded, and the caller's autocast,
    grad mode and `DistributedDataParallel` are off. All of it is put back afterwards. After a `resumable` use,
    the next takes the generators up where it left them.
    """

    def __init__(self, model: Any, device: torch.device, seed: int, grad: bool) -> None:
        self.model, self.device, self.seed, self.grad = model, device, seed, grad
        self.inner: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def __call__(self, resumable: bool = False) -> Iterator[None]:
        with _TURN, contextlib.ExitStack() as undo:
            undo.callback(set_generator_states, generator_states(self.device), self.device)
            if self.inner is None:
                _seed(derived_seed(self.seed), self.device)
            else:
                set_generator_states(self.inner, self.device)
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.set_grad_enabled(self.grad))
            for kind in {"cpu", self.device.type}:
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    undo.enter_context(torch.autocast(kind, enabled=False))

            modules = modules_of(self.model)
            undo.callback(_restore_modes, [(module, module.training) for module in modules])
            if not isinstance(self.model, nn.Module) and getattr(self.model, "training", False):
                self.model.eval()
                undo.callback(self.model.train)
            for module in modules:
                if module.training:
                    module.eval()
                if isinstance(module, nn.parallel.DistributedDataParallel) and "forward" not in vars(module):
                    # Its own forward broadcasts buffers, and hangs unless all ranks call it equally often.
                    vars(module)["forward"] = module.module
                    undo.callback(vars(module).pop, "forward")
            # A model that calls backward() must not add to the gradients that training has gathered.
            gradients = [(p, p.grad) for p in own_parameters(modules) if p.is_leaf]
            undo.callback(_set_gradients, gradients)
            _set_gradients([(parameter, None) for parameter, _ in gradients])
            yield
            if resumable:
                self.inner = generator_states(self.device)


@contextlib.contextmanager
def frozen(model: Any) -> Iterator[None]:
    """Keep autograd from tracking the model's parameters."""
    parameters = [p for p in own_parameters(modules_of(model)) if p.requires_grad]
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)
