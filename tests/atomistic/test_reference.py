"""The same pairs and numbers as xnn."""

import numpy as np
import pytest
import torch
import xnn.common.benchmark as reference
from torch.utils.data import DataLoader, Subset
from toys import used
from workloads import structures, xnn_model
from xnn.common.data import AtomicDataset, collate

import fuseval

THREE = ["mae", "mse", "rmse"]
TARGETS = ["energy", "forces", "stress"]


def agree(model, loader, targets, *options):
    expected = reference.collect_predictions(model, loader, "cpu", targets, *options)
    got = fuseval.collect_predictions(model, loader, "cpu", targets, *options)
    assert list(got) == list(expected)
    for target, (prediction, label) in expected.items():
        torch.testing.assert_close(got[target][1], label, rtol=1e-12, atol=1e-9)
        torch.testing.assert_close(got[target][0], prediction, rtol=0, atol=3e-5 * float(prediction.abs().max()))
    scores, evaluator = (
        reference.score(expected, THREE),
        fuseval.AtomisticEvaluator(model, loader, list(got), THREE, *options),
    )
    for ours in (fuseval.score(got, THREE), evaluator()):
        assert list(ours) == list(scores) and ours == pytest.approx(scores, rel=1e-5)
    return evaluator


@pytest.mark.parametrize(
    ("name", "file", "frames"),
    [
        ("mace", "ethanol_methanol.xyz", "::80"),
        ("schnet", "mlearn_test.xyz", "::24"),
        ("painn", "mlearn_test.xyz", "::40"),
    ],
)
def test_real_structures(cpu_backend, data, name, file, frames):
    dataset = AtomicDataset.from_file(str(data / file), 5.0, frames)
    model = xnn_model(name, (1, 3, 6, 8, 14, 28, 29, 32, 42), stress=True)
    table = fuseval.build_e0_lookup("average", dataset=dataset)
    agree(model, DataLoader(dataset, 4, collate_fn=collate), TARGETS, table)


@pytest.mark.parametrize(
    ("name", "periodic", "regrouped"),
    [
        ("schnet", False, True),
        ("painn", True, True),
        ("mace", True, True),
        ("nequip", False, True),
        ("ani", False, False),
    ],
)
def test_models_under_every_optimization(every_optimization, name, periodic, regrouped):
    loader = DataLoader(AtomicDataset(list(structures(14, periodic, (1, 9))), 3.0), 3, collate_fn=collate)
    evaluator = agree(xnn_model(name, stress=periodic), loader, TARGETS)
    assert used(evaluator) >= {"row_fusion", *["workers", "regrouping"] * regrouped}, evaluator.explain()
    assert ("regrouping" in used(evaluator)) == regrouped
    assert evaluator() == evaluator() and "tracing" in evaluator.explain().optimizations


@pytest.mark.parametrize("per_atom", [True, False])
def test_masks_weights_and_further_targets(every_optimization, per_atom):
    rng, data = np.random.default_rng(0), list(structures(24, True, (2, 6)))
    for number, structure in enumerate(data):
        atoms = len(structure["pos"])
        structure |= {
            "dipole": rng.normal(size=3),
            "polarizability": rng.normal(size=(3, 3)),
            "charges": rng.normal(size=atoms),
        }
        structure |= {
            key: rng.choice([0, 2, 2, 2]) for key in ("weight", "energy_weight", "force_weight", "stress_weight")
        }
        structure["atom_force_weight"] = rng.choice([0, 1], atoms)
        for key in ("energy", "forces", "stress", "dipole", "polarizability", "charges"):
            if rng.random() < 0.3 or (key == "stress" and number < 8):
                del structure[key]
    model = xnn_model("painn", stress=True, dipole=True, polarizability=True)
    targets = ["charges", "dipole", *TARGETS, "polarizability", "les_dipole"]
    loader, table = (DataLoader(AtomicDataset(data, 3.0), 4, collate_fn=collate), torch.randn(119, dtype=torch.float64))
    agree(model, loader, targets, table, per_atom)

    batch = list(loader)[3]
    out = model(batch.to("cpu"))
    out |= {"les_dipole": 2 * out["dipole"], "les_charges": 2 * out["charges"]}
    pairs = [m.prediction_pairs(out, batch, [*targets, "les_charges"], table, per_atom) for m in (fuseval, reference)]
    torch.testing.assert_close(*pairs)


DATASET = AtomicDataset(list(structures(20, False)), 1.0)


@pytest.mark.parametrize(
    "arguments",
    [
        ({"H": -1.5, 8: -3},),
        ("{'H': -1.5, 8: -3}",),
        ([-1.5, -3], ["H", 8]),
        ("[-1.5, -3]", "['H', 'O']"),
        (-2, [1, 6]),
        ("-2.5", [1]),
        ("average", None, DATASET),
        ("Mean", None, Subset(DATASET, range(3, 15))),
    ],
)
def test_spellings_of_e0(arguments):
    ours, theirs = fuseval.build_e0_lookup(*arguments), reference.build_e0_lookup(*arguments)
    torch.testing.assert_close(ours, theirs.where(theirs != 0, torch.nan), equal_nan=True)


@pytest.mark.parametrize(
    "arguments", [("average",), ([1, 2],), ([1, 2], [1]), ({"Xx": 1},), ("average", None, AtomicDataset([], 1))]
)
def test_bad_spellings_of_e0(arguments):
    for module in (fuseval, reference):
        with pytest.raises(ValueError):
            module.build_e0_lookup(*arguments)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("mlearn_test.xyz", {3: -1.802166, 14: -5.069591, 28: -5.611566, 29: -3.944638, 32: -4.236148, 42: -10.441747}),
        ("carbon.xyz", {6: -158.080711}),
        ("ethanol_methanol.xyz", {1: -698.29412, 6: 329.28967, 8: -678.43673}),
    ],
)
def test_known_fits(data, file, expected):
    fit = fuseval.fit_atomic_energies(AtomicDataset.from_file(str(data / file), 1.0).structures)
    assert dict(zip(*fit, strict=True)) == pytest.approx(expected, abs=1e-5)
