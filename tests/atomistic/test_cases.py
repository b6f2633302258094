"""Faults that evaluators of potentials are known for, each with its right value."""

import gc
import math
import weakref

import pytest
import torch
from torch import tensor
from toys import Replay, Springs, molecules

import fuseval
from fuseval import AtomisticEvaluator, build_e0_lookup, collect_predictions


def mae(device, batch, target="energy", **options):
    """By the evaluator, by `collect_predictions` and by `prediction_pairs`, which have to agree."""
    value = AtomisticEvaluator(Replay(), [batch], [target], ["mae"], device=device, **options)()[f"{target}_mae"]
    batch = {key: values.to(device) for key, values in batch.items()}
    collected = collect_predictions(Replay(), [batch], device, [target], **options)
    for pairs in (collected, fuseval.prediction_pairs(Replay()(batch), batch, [target], **options)):
        assert fuseval.score(pairs, ["mae"])[f"{target}_mae"] == pytest.approx(value, rel=1e-12, nan_ok=True)
    return value


def test_a_float64_label_keeps_its_digits(device):
    batch = molecules([1], energy=tensor([-171993.753], dtype=torch.float64), predicted_energy=tensor([-171993.75]))
    assert mae(device, batch) == pytest.approx(0.003, rel=1e-6)


@pytest.mark.parametrize(
    ("number", "name"), [(8, r"O \(Z = 8\)"), (200, "atomic number 200"), (-1, "atomic number -1")]
)
def test_an_element_without_e0(device, number, name):
    batch = molecules([3], atomic_numbers=tensor([1, 1, number]), predicted_energy=torch.zeros(1))
    with pytest.raises(ValueError, match=name):
        mae(device, batch, atomic_energies=build_e0_lookup({"H": -1}))
    with pytest.raises(ValueError, match=name):
        fuseval.prediction_pairs({"energy": torch.zeros(1)}, batch, ["energy"], {"H": -1})


def test_an_unlabelled_structure_needs_no_e0(device):
    batch = molecules(
        [1, 1], atomic_numbers=tensor([1, 8]), energy=tensor([1, math.nan]), predicted_energy=torch.zeros(2)
    )
    assert mae(device, batch, atomic_energies={"H": -1}) == 1


def test_dependent_compositions_fit_the_same_every_time():
    data = [([11, 17], -6), ([11, 11, 17, 17], -12), ([29], -4), ([29], math.nan)]
    for _ in range(200):
        fit = fuseval.fit_atomic_energies([{"atomic_numbers": z, "energy": energy} for z, energy in data])
        assert fit == ([11, 17, 29], pytest.approx([-3, -3, -4]))


def test_a_nan_label_is_skipped_and_a_nan_prediction_shows(device):
    batch = molecules([2, 3], energy=tensor([-2, math.nan]), predicted_energy=tensor([-1.8, 5]))
    assert mae(device, batch) == pytest.approx(0.1)
    evaluator = AtomisticEvaluator(Replay(), [batch], ["energy"], fuseval.available_metrics(), device=device)
    evaluator()
    assert evaluator.report().counts == {"energy": {"scored": 1, "skipped": 1}}
    batch["predicted_energy"][0] = math.nan
    assert all(map(math.isnan, evaluator().values()))


@pytest.mark.parametrize("column", ["energy", "predicted_energy"])
def test_energies_in_a_column_are_not_broadcast(device, column):
    batch = molecules([1, 2], energy=torch.zeros(2), predicted_energy=tensor([1.0, 4]))
    assert mae(device, batch | {column: batch[column][:, None]}) == 1.5


def test_voigt_stress(device):
    label = tensor([[[1.0, 6, 5], [6, 2, 4], [5, 4, 3]]])
    batch = molecules([4], stress=label, predicted_stress=tensor([[1.0, 2, 3, 4, 5, 6]]))
    assert mae(device, batch, "stress") == 0
    batch["predicted_stress"][0, 3] += 9
    assert mae(device, batch, "stress") == 2  # two of nine components, and not per atom


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forces_under_no_grad(device, mode):
    model, batch = Springs().to(device), molecules([3, 4])
    expected = collect_predictions(model, [batch], device, ["forces"])["forces"]
    with mode():
        got = collect_predictions(model, [{key: value.clone() for key, value in batch.items()}], device, ["forces"])
    assert expected[0].any()
    torch.testing.assert_close(got["forces"], expected)


def test_the_model_and_the_batches_are_left_as_they_were(every_optimization):
    class Untidy(Springs):
        def atomic(self, features, batch):
            batch["energy"].zero_(), batch.pop("forces")
            return super().atomic(features, batch)

    model, loader = Untidy(), [molecules([3, 4]) for _ in range(3)]
    model.embed.requires_grad_(False), model.filter.eval()
    model.out.weight.grad = torch.ones(1, 16)

    def state():
        grads = [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()]
        return grads, [m.training for m in model.modules()], repr(loader)

    before = state()
    pairs = collect_predictions(model, loader, "cpu", ["energy", "forces"])
    assert state() == before and pairs["energy"][1].all()
    assert not any(side.requires_grad or side.is_inference() for pair in pairs.values() for side in pair)


@pytest.mark.parametrize("tune", [False, True])
def test_a_model_that_calls_backward_leaves_no_gradient(every_optimization, tune):
    class Backward(torch.nn.Linear):
        def forward(self, batch):
            super().forward(batch["pos"].requires_grad_()).square().sum().backward()
            return {"forces": -batch["pos"].grad}

    model = Backward(3, 1)
    model.weight.grad = torch.ones(1, 3)
    AtomisticEvaluator(model, [molecules([3, 4])] * 3, ["forces"], tune=tune)()
    assert model.weight.grad.tolist() == [[1, 1, 1]] and model.bias.grad is None


def test_plans_do_not_keep_a_model_alive(every_optimization):
    model = Springs()
    for _ in range(2):
        collect_predictions(model, [molecules([3, 4])] * 3, "cpu", ["forces"])
    alive = weakref.ref(model), weakref.ref(model.out.weight)
    del model
    gc.collect()
    assert alive[0]() is alive[1]() is None


def test_labels_that_pass_through_the_model_are_not_predictions():
    batch = molecules([2])
    assert list(
        collect_predictions(lambda b: b | {"energy": torch.zeros(1)}, [batch], "cpu", ["energy", "forces"])
    ) == ["energy"]


def test_atoms_in_any_order(device):
    batch = molecules([2, 1], batch=tensor([0, 1, 0]), atomic_numbers=tensor([1, 8, 1]), energy=torch.zeros(2))
    pairs = collect_predictions(
        Replay(), [batch | {"predicted_energy": torch.ones(2)}], device, ["energy"], {1: -1, 8: -5}
    )
    assert pairs["energy"][1].tolist() == [1, 5]


BATCH = molecules([2, 3], predicted_energy=torch.zeros(2), predicted_forces=torch.zeros(5, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["force"]}, "unknown target 'force'; choose from energy, forces"),
        ({"targets": ["stress"]}, "stress was never scored"),
        ({"metrics": ["l1"]}, "unknown metric 'l1'"),
        ({"metrics": {"energy": ["cosine_error"]}}, "compares vectors"),
        ({"convention": "allegro"}, "unknown convention"),
        ({"groups": "config_type"}, "no key 'config_type'"),
        ({"groups": ["a"] * 3}, "3 labels for 2 structures"),
        ({"loader": []}, "no batches"),
        ({"loader": [(1, 2)]}, "a batch is a tuple"),
        ({"loader": [{"energy": torch.zeros(2)}]}, "which atoms form a structure"),
        ({"loader": [BATCH | {"predicted_forces": torch.zeros(3, 5)}]}, r"predicted forces has shape \(3, 5\)"),
        ({"loader": [BATCH | {"predicted_energy": torch.zeros(1)}]}, r"predicted energy has shape \(1,\)"),
        ({"loader": [BATCH | {"weight": torch.ones(1)}]}, r"weight has shape \(1,\)"),
        ({"model": lambda batch: batch["energy"]}, "expected a dict"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        AtomisticEvaluator(**{"model": Replay(), "loader": [BATCH]} | options)()
