"""What happens around the calls inside `accelerated`: changes in odd places, and autograd's rarer features."""

import collections
import contextlib
import dataclasses
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fuseval import accelerated


class Block(nn.Module):
    """Two layers, whose result is multiplied by `gain(self)`."""

    def __init__(self, gain=lambda model: 2, extra=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.gain = gain
        self.extra = extra

    def forward(self, x):
        return self.layers(x.relu()) * self.gain(self)


def assert_same_inside(run):
    results = []
    for around in (accelerated, contextlib.nullcontext):
        torch.manual_seed(0)
        results.append(run(around))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0


def rekeyed(extra):
    extra[3] = extra.pop(1)


# How to make something that the model holds, how the model reads it, and how it is then changed.
CHANGES = {
    "slots": (Settings, lambda m: m.extra.gain, lambda extra: setattr(extra, "gain", 3.0)),
    "UserDict": (lambda: collections.UserDict(a=1), lambda m: m.extra["a"], lambda extra: extra.update(a=3)),
    "getattr": (lambda: SimpleNamespace(a=1), lambda m: getattr(m, "extra", None).a, lambda e: setattr(e, "a", 3)),
    "keys": (lambda: {1: None}, lambda m: sum(m.extra), rekeyed),
    "large array": (lambda: np.ones(999), lambda m: float(m.extra[7]), lambda extra: extra.fill(3)),
    "tolist": (lambda: torch.ones(1), lambda m: m.extra.tolist()[0], lambda extra: extra.fill_(3)),
    "sparse": (lambda: torch.ones(8).to_sparse(), lambda m: m.extra.to_dense(), lambda extra: extra.mul_(3)),
    "environment": (
        lambda: os.environ.update(GAIN="1"),
        lambda m: float(os.environ["GAIN"]),
        lambda _: os.environ.update(GAIN="3"),
    ),
    "distribution": (
        lambda: torch.distributions.Normal(0.0, 1.0),
        lambda m: m.extra.scale,
        lambda extra: setattr(extra, "scale", torch.tensor(3.0)),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(every_optimization, monkeypatch, name):
    monkeypatch.setenv("GAIN", "1")
    make, read, change = CHANGES[name]

    def run(around):
        model = Block(read, make())
        x = torch.randn(5, 8)
        with around(model), torch.no_grad():
            before = [model(x), model(x)]
            change(model.extra)
            return [*before, model(x), model(x)]

    assert_same_inside(run)


def refilling_a_buffer(model, x, step):
    model.extra.fill_(step + 1)
    return x + model(x)


@pytest.mark.parametrize(
    "advance",
    [
        refilling_a_buffer,
        lambda model, x, step: x.add_(model(x)),
        lambda model, x, step: x + checkpoint(model, x, use_reentrant=False),
    ],
)
def test_a_gradient_through_several_steps(every_optimization, advance):
    def run(around):
        model = Block(lambda model: model.extra + 1, torch.ones(()))
        start = torch.randn(5, 8, requires_grad=True)
        x = start.clone()
        with around(model):
            for step in range(3):
                x = advance(model, x, step)
            return torch.autograd.grad(x.square().sum(), start)

    assert_same_inside(run)


@pytest.mark.parametrize("case", ["unused", "hook", "history", "frozen"])
def test_parameters_get_the_gradients_that_they_would(every_optimization, case):
    def run(around):
        model = Block(lambda model: model.extra.detach() if case == "unused" else model.extra)
        model.extra = model.layers[2].bias * 2 if case == "history" else nn.Parameter(torch.ones(8))
        if case == "hook":
            model.extra.register_hook(lambda gradient: gradient / 10)
        with around(model):
            loss = model(torch.randn(5, 8)).square().sum()
            model.layers[0].requires_grad_(case != "frozen")
            loss.backward()
        return [(parameter.requires_grad, parameter.grad) for parameter in model.parameters()]

    assert_same_inside(run)


def test_a_vectorized_hessian(every_optimization):
    def run(around):
        model = Block()
        with around(model):
            return torch.autograd.functional.hessian(
                lambda x: model(x).square().sum(), torch.randn(2, 8), vectorize=True
            )

    assert_same_inside(run)
