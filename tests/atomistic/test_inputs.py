"""Batches that hold lists and arrays, and functions as metrics."""

import pytest
import torch
from toys import Replay, Springs, molecules, used

import fuseval
from fuseval import AtomisticEvaluator

TARGETS = ["energy", "forces", "virials"]
E0 = {"H": -1.0, "C": -2.0, "O": -3.0}


def labelled(sizes):
    batch = molecules(sizes)
    structures = len(sizes)
    batch |= {
        "ptr": torch.tensor([0, *sizes]).cumsum(0),
        "stress": torch.randn(structures, 3, 3),
        "cell": torch.randn(structures, 3, 3),
        "energy_weight": torch.arange(structures) != 1,
        "force_weight": torch.arange(structures).double(),
        "atom_force_weight": torch.arange(sum(sizes)) % 3,
    }
    return batch | {f"predicted_{name}": torch.randn_like(batch[name]) for name in ("energy", "forces", "stress")}


def by_structure(values, batch):
    return values.split(batch["n_atoms"].tolist()) if len(values) == len(batch["pos"]) else values.unbind()


FORMS = {
    "list": lambda values, batch: values.tolist(),
    "tuple": lambda values, batch: tuple(values.tolist()),
    "array": lambda values, batch: values.flip(0).numpy()[::-1],
    "tensors": lambda values, batch: list(by_structure(values, batch)),
    "arrays": lambda values, batch: [part.numpy() for part in by_structure(values, batch)],
}
LABELS = ["energy", "forces", "stress", "cell", "energy_weight", "force_weight", "atom_force_weight"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("converted", "absent"),
    [
        (["n_atoms"], []),
        (["n_atoms", "atomic_numbers"], ["batch", "ptr"]),
        (["batch", "energy"], ["n_atoms", "ptr"]),
        (["ptr"], ["n_atoms", "batch"]),
        (LABELS, []),
    ],
    ids=lambda keys: "+".join(keys[:2]),
)
def test_lists_and_arrays_are_scored_like_tensors(device, form, converted, absent):
    tensors = [labelled(sizes) for sizes in ([2, 5, 3], [4, 4], [3, 2, 6], [5, 2])]
    loader = [
        {key: FORMS[form](v, batch) if key in converted else v for key, v in batch.items() if key not in absent}
        for batch in tensors
    ]
    expected = AtomisticEvaluator(Replay(), tensors, TARGETS, atomic_energies=E0, tune=False)()
    evaluator = AtomisticEvaluator(Replay(), loader, TARGETS, atomic_energies=E0, device=device)
    assert evaluator() == pytest.approx(expected, 1e-5)
    pairs = [fuseval.prediction_pairs(Replay()(b), b, TARGETS, E0) for b in (loader[0], tensors[0])]
    torch.testing.assert_close(*pairs, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_the_model_gets_its_counts_as_a_list():
    def model(batch):
        return {"energy": torch.stack([part.sum() for part in torch.split(batch["pos"], batch["n_atoms"])])}

    loader = [molecules(sizes, n_atoms=sizes) for sizes in ([2, 5, 3], [4, 4], [3, 2])]
    for batch in loader:
        batch["energy"] = model(batch)["energy"] + torch.tensor(batch["n_atoms"])
    assert AtomisticEvaluator(model, loader, ["energy"], ["mae"])() == {"energy_mae": pytest.approx(1)}


def test_single_structures_with_plain_numbers():
    loader = [molecules([2], n_atoms=2, energy=1.0, predicted_energy=torch.tensor([e])) for e in (3.0, 5.0, 7.0)]
    assert AtomisticEvaluator(Replay(), loader, ["energy"], ["mae"])() == {"energy_mae": pytest.approx(2)}


def test_none_in_a_list_is_no_label_and_text_is_an_error():
    batch = molecules([1, 1], energy=[None, 1.0], predicted_energy=torch.tensor([9.0, 3.0]))
    evaluator = AtomisticEvaluator(Replay(), [batch], ["energy"], ["mae"])
    assert evaluator() == {"energy_mae": 2}
    batch["atomic_numbers"] = ["H", "O"]
    with pytest.raises(ValueError, match="atomic_numbers is a list that does not make an array of numbers"):
        evaluator()


def worst(prediction, label):
    return prediction.sub_(label).abs().max()


@pytest.mark.parametrize(
    ("metrics", "keys"),
    [
        (worst, {"energy_worst": "energy_max", "forces_worst": "forces_max"}),
        ({"mae": worst}, {"energy_mae": "energy_max", "forces_mae": "forces_max"}),
        ({"forces": worst}, {"forces_worst": "forces_max"}),
        (
            {"forces": [worst, "p95", {"top": worst}]},
            {"forces_worst": "forces_max", "forces_p95": "forces_p95", "forces_top": "forces_max"},
        ),
    ],
)
def test_functions_as_metrics(metrics, keys):
    loader = [labelled([2, 5, 3]), labelled([4, 3])]
    groups = ["a", "b", "a", "b", "a"]
    built_in = AtomisticEvaluator(Replay(), loader, metrics=["max", "p95"], groups=groups)()
    expected = {group + key: built_in[group + same] for group in ("", "a/", "b/") for key, same in keys.items()}
    assert AtomisticEvaluator(Replay(), loader, metrics=metrics, groups=groups)() == pytest.approx(expected)
    pairs = fuseval.collect_predictions(Replay(), loader, "cpu", ["energy", "forces"])
    assert fuseval.score(pairs, metrics) == pytest.approx({key: expected[key] for key in keys})


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([torch.sub], r"'sub' returned shape \(2,\)"),
        ([lambda p, y: None], "returned None"),
        ([lambda p, y: 0, lambda p, y: 1], "two metrics are named"),
        ([3], "Unknown metric 3"),
        ({"force": ["mae"]}, "unknown target 'force'"),
    ],
)
def test_bad_metrics(metrics, message):
    with pytest.raises(ValueError, match=message):
        AtomisticEvaluator(Replay(), [labelled([2, 5, 3])], ["energy"], metrics)()


@pytest.mark.parametrize("first", ["cell", "ptr", "energy"])
def test_the_order_of_a_batchs_keys_does_not_matter(every_optimization, first):
    """Cut down for tracing, these molecules have 8 and 18 atoms, or 2 n² for n structures."""
    batch = molecules([6] * 5, cell=torch.eye(3).repeat(5, 1), ptr=torch.arange(0, 31, 6))
    evaluator = AtomisticEvaluator(Springs(), [{first: batch[first]} | batch] * 2)
    evaluator()
    assert "regrouping" in used(evaluator), evaluator.explain()
