"""Metrics and breakdowns against NumPy in float64."""

import numpy as np
import pytest
import torch
from properties import given, st
from torch.utils.data import DataLoader
from toys import Replay, Springs, molecules

import fuseval
from fuseval import AtomisticEvaluator, Convention
from fuseval.atomistic import metrics as registry

ORACLES = {
    "mae": lambda p, y: abs(p - y).mean(),
    "rmse": lambda p, y: np.sqrt(((p - y) ** 2).mean()),
    "bias": lambda p, y: (p - y).mean(),
    "max": lambda p, y: abs(p - y).max(),
    "p95": lambda p, y: np.percentile(abs(p - y), 95),
    "r2": lambda p, y: 1 - ((p - y) ** 2).mean() / y.var(),
    "rel_rmse": lambda p, y: np.linalg.norm(p - y) / np.linalg.norm(y),
    "norm_mae": lambda p, y: np.linalg.norm(p - y, axis=1).mean(),
    "norm_rmse": lambda p, y: np.sqrt(((p - y) ** 2).sum(1).mean()),
    "cosine_error": lambda p, y: 1 - ((p * y).sum(1) / np.linalg.norm(p, axis=1) / np.linalg.norm(y, axis=1)).mean(),
}


def dataset(count=12):
    """Single structures, with total energies far from zero."""
    torch.manual_seed(0)
    items = [molecules([size]) for size in torch.randint(2, 7, (count,)).tolist()]
    for item in items:
        item["energy"] = item["energy"] / 100 - 1e5 * item["n_atoms"]
        item["predicted_energy"] = item["energy"] + torch.randn(1) / 500
        item["predicted_forces"] = item["forces"] + torch.randn_like(item["forces"])
    return items


def collate(items):
    return {key: torch.cat([item[key] for item in items]) for key in items[0] if key not in ("batch", "edge_index")}


def expected(items, names=tuple(ORACLES)):
    whole = {key: value.double().numpy() for key, value in collate(items).items()}
    energies = whole["predicted_energy"] / whole["n_atoms"], whole["energy"] / whole["n_atoms"]
    values = {f"energy_{name}": ORACLES[name](*energies) for name in names if name not in registry.OF_VECTORS}
    return values | {f"forces_{name}": ORACLES[name](whole["predicted_forces"], whole["forces"]) for name in names}


def test_every_metric(device):
    loader, values = (DataLoader(dataset(), 5, collate_fn=collate), pytest.approx(expected(dataset()), rel=1e-6))
    assert AtomisticEvaluator(Replay(), loader, metrics=list(ORACLES), device=device)() == values
    assert (
        fuseval.score(fuseval.collect_predictions(Replay(), loader, device, ["energy", "forces"]), list(ORACLES))
        == values
    )


@given(st.integers(1, 13), st.booleans())
def test_groups_whatever_the_batches(batch_size, shuffle):
    items, labels = dataset(), ["bulk", "surface", None] * 4
    loader = DataLoader(items, batch_size, shuffle, collate_fn=collate)
    evaluator, values = (AtomisticEvaluator(Replay(), loader, metrics=list(ORACLES), groups=labels), expected(items))
    for start, name in enumerate(labels[:2]):
        values |= {f"{name}/{key}": value for key, value in expected(items[start::3]).items()}
    assert evaluator() == pytest.approx(values, rel=1e-6)
    each = [expected([item], ["mae"])["forces_mae"] for item in items]
    assert evaluator.report().worst(1, "forces_mae") == [(np.argmax(each), pytest.approx(max(each)))]


def test_groups_from_a_batch_key_and_elements(device):
    items = [item | {"head": torch.tensor([number % 2])} for number, item in enumerate(dataset())]
    evaluator = AtomisticEvaluator(
        Replay(), DataLoader(items, 5, collate_fn=collate), metrics=["max"], groups="head", device=device
    )
    assert evaluator()["1/forces_max"] == pytest.approx(expected(items[1::2], ["max"])["forces_max"])
    whole = collate(items)
    errors = (whole["predicted_forces"] - whole["forces"]).abs()
    assert evaluator.report().breakdowns["element"] == {
        symbol: {"forces_max": pytest.approx(float(errors[whole["atomic_numbers"] == z].max()))}
        for symbol, z in (("H", 1), ("C", 6), ("O", 8))
    }


def test_the_residual_of_another_level_of_theory(device):
    items, shift = dataset(), torch.tensor([0, 0.5, 0, 0, 0, 0, -2, 0, 3], dtype=torch.float64)
    for item in items:
        item["predicted_energy"] = item["energy"] + shift[item["atomic_numbers"]].sum()
    evaluator = AtomisticEvaluator(
        Replay(), DataLoader(items, 5, collate_fn=collate), ["energy"], ["max", "p95"], fit_residual=True, device=device
    )
    assert evaluator() == pytest.approx({"energy_max": 0, "energy_p95": 0}, abs=1e-9)
    assert evaluator.report().residual_energies == pytest.approx({"H": 0.5, "C": -2, "O": 3})


def test_virials_follow_from_stress(device):
    left_handed = torch.diag(torch.tensor([2.0, -3, 1]))[None]
    batch = molecules([2], cell=left_handed, virials=torch.zeros(1, 3, 3), predicted_stress=torch.ones(1, 3, 3))
    assert AtomisticEvaluator(Replay(), [batch], ["virials"], ["bias"], device=device)() == {"virials_bias": -6}


def test_a_registered_metric_sees_all_pairs_at_once(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))
    median = fuseval.register_metric("Max")(lambda p, y: float((p - y).abs().median()))
    whole, loader = collate(dataset()), DataLoader(dataset(), 5, collate_fn=collate)
    got = AtomisticEvaluator(Replay(), loader, metrics={"forces": ["max"]})()
    assert got == {"forces_max": median(whole["predicted_forces"], whole["forces"])}
    assert fuseval.get_metric("MAX") is median and fuseval.get_metric("MAE")(torch.ones(2), torch.zeros(2)) == 1
    with pytest.raises(KeyError, match="already registered"):
        fuseval.register_metric("mae")(median)


def test_a_convention_of_ones_own():
    convention = Convention(
        labels={"stress": "sigma"},
        outputs={"stress": "s"},
        weights={"stress": ("has_sigma",)},
        voigt=("xx", "xy", "xz", "yy", "yz", "zz"),
        stress_sign=-1,
        counts="sizes",
        call=lambda model, batch, targets: {"s": model(batch["sigma"])},
    )
    batch = {"sizes": torch.tensor([2, 2]), "sigma": torch.arange(12.0).view(2, 6), "has_sigma": torch.tensor([1, 0])}
    prediction, label = fuseval.collect_predictions(torch.neg, [batch], "cpu", ["stress"], convention=convention)[
        "stress"
    ]
    assert prediction.tolist() == (-label).tolist() == [0, 1, 2, 1, 3, 4, 2, 4, 5]


def test_the_loader_is_read_afresh_unless_cached(device):
    model, loader = Springs().to(device), [molecules([3, 2])]
    fresh, cached = AtomisticEvaluator(model, loader), AtomisticEvaluator(model, loader, cache=True)
    before = pytest.approx(fresh())
    assert cached() == before
    loader[0]["energy"] += 1
    assert fresh() != before and cached() == before
    cached.release()
    assert cached() == pytest.approx(fresh())
