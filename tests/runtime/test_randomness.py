"""Loaders and models that draw random numbers, on any thread; and autocast that was wrapped around a model."""

import functools
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from toys import Formula, Net, Replay, fields, scope, towards_condition

from fuseval import AtomisticEvaluator, FlowEvaluator, VelocityField


class Crops:
    """Draws from each global generator, and from one of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 22

    def __getitem__(self, index):
        shift = random.random() + np.random.rand() + self.generator.random()
        return {"input": torch.randn(1, 8) + shift, "target": torch.randn(1, 8)}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("noisy", [False, True])
def test_a_loader_that_draws_gives_the_same_data_in_every_call(every_optimization, options, noisy):
    field = VelocityField(Net(), lambda m, x, c, t: m(x, c, t) + (torch.randn_like(x) if noisy else 0))
    loader = DataLoader(Crops(), 4, shuffle=True, **options)
    tuned, plain = (FlowEvaluator(field, loader, n_steps=3, tune=tune) for tune in (True, False))
    first = tuned()
    assert first == tuned() == tuned() == pytest.approx(plain(), rel=1e-6)
    assert scope(tuned) == ("MODULES" if noisy else "CALL")
    assert loader.dataset.generator.random() == np.random.default_rng(0).random()


def slow_first(index):
    time.sleep(0.3 * (index == 0))
    atom = {"n_atoms": torch.tensor([1]), "atomic_numbers": torch.tensor([1])}
    return atom | {"energy": torch.zeros(1), "predicted_energy": torch.tensor([float(index)])}


class Indexed:
    __getitem__ = staticmethod(slow_first)

    def __len__(self):
        return 4


class Streamed(IterableDataset):
    def __iter__(self):
        return map(slow_first, range(torch.utils.data.get_worker_info().id, 4, 2))


@pytest.mark.parametrize(("dataset", "batch_size"), [(Indexed(), 1), (Indexed(), None), (Streamed(), 1)])
def test_errors_stay_under_their_own_groups(dataset, batch_size):
    collate = (lambda items: items[0]) if batch_size else None
    loader = DataLoader(dataset, batch_size, collate_fn=collate, num_workers=2, in_order=False)
    metrics = AtomisticEvaluator(Replay(), loader, ["energy"], ["mae"], groups=list("abcd"))()
    assert [metrics[f"{group}/energy_mae"] for group in "abcd"] == [0, 1, 2, 3]


DRAWS = [
    torch.randn_like,
    lambda x: torch.rand(x.shape),
    lambda x: torch.randint_like(x, 5),
    lambda x: nn.functional.dropout(x, 0.5),
    lambda x: torch.normal(x, 1.0),
    lambda x: torch.bernoulli(x.sigmoid()),
    lambda x: x[torch.randperm(len(x))],
    torch.inference_mode()(lambda x: nn.functional.dropout(x, 0.5)),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_pass_on_another_thread_has_a_generator_of_its_own(monkeypatch, draw):
    field = VelocityField(Formula(lambda x, c, t: c + draw(x)))
    field.sample_base_distribution = lambda shape, device: 2 * torch.rand(shape)
    evaluator = FlowEvaluator(field, DataLoader(fields(), 4, shuffle=True), n_steps=2)
    for module, name in [(random, "setstate"), (random, "seed"), (np.random, "set_state"), (np.random, "seed")]:
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("a global generator was set"))
    before = torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(evaluator).result() == pool.submit(evaluator).result()
    assert torch.equal(torch.get_rng_state(), before)
    monkeypatch.undo()


def test_the_training_thread_draws_on_undisturbed(every_optimization):
    evaluator = FlowEvaluator(VelocityField(Net()), DataLoader(fields(), 4, shuffle=True), n_steps=20)

    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    seed()
    thread, draws = threading.Thread(target=lambda: [evaluator() for _ in range(3)]), []
    thread.start()
    while thread.is_alive():
        draws.append(draw())
        time.sleep(0.001)
    seed()
    assert draws == [draw() for _ in draws]


def in_bfloat16(function):
    return torch.autocast("cpu", torch.bfloat16)(function)


def then_float(function):
    return functools.wraps(function)(lambda *args: function(*args).float())


class Decorated(nn.Linear):
    forward = in_bfloat16(nn.Linear.forward)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: setattr(layer, "forward", in_bfloat16(layer.forward)),
        lambda layer: setattr(layer, "forward", types.MethodType(then_float(in_bfloat16(nn.Linear.forward)), layer)),
        lambda layer: setattr(layer, "__class__", Decorated),
    ],
)
@pytest.mark.parametrize("tune", [False, True])
def test_full_precision_means_full(every_optimization, wrap, tune):
    layer, u = nn.Linear(8, 8), torch.randn(6, 1, 8)
    loader = [{"input": u, "target": layer(u).detach()}]
    wrap(layer)
    field = VelocityField(nn.Sequential(layer), lambda m, x, c, t: towards_condition(x, m(c), t))
    assert FlowEvaluator(field, loader, n_steps=1, tune=tune)()["rel_l2"] < 1e-6
    assert (layer(u) - loader[0]["target"]).abs().max() > 1e-4
