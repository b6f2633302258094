"""Predictions, the trainer's loss, heads, further targets and units."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from toys import Replay, Springs, molecules, used
from workloads import structures
from xnn.common.config import from_dict
from xnn.common.data import AtomicDataset
from xnn.common.train import Trainer as OwnTrainer

from fuseval import AtomisticEvaluator, Convention, register_target
from fuseval.atomistic.conventions import TARGETS
from fuseval.integrations.xnn import Trainer
from fuseval.report.tables import as_latex, as_markdown

SIZES = [[3, 5], [4], [2, 6, 3], [5, 2], [3, 3, 4]] * 2


def test_the_loss_sees_the_loaders_batches(every_optimization):
    model = Springs()
    loader = [molecules(sizes, weight=torch.rand(len(sizes)) + 0.5) for sizes in SIZES]

    def loss(out, batch):
        energy = (batch["weight"] * (out["energy"] - batch["energy"]) ** 2).mean().sqrt()
        return energy + (out["forces"] - batch["forces"]).abs().max()

    losses = [float(loss(model(dict(batch)), batch).detach()) * len(batch["n_atoms"]) for batch in loader]
    evaluator = AtomisticEvaluator(model, loader, loss=loss)
    assert evaluator()["loss"] == pytest.approx(sum(losses) / sum(map(len, SIZES)), 1e-5)
    assert "regrouping" in used(evaluator) and "loss" in str(evaluator.report())
    evaluator.loss = lambda out, batch: out["energy"]
    with pytest.raises(ValueError, match="one number"):
        evaluator()


def test_predictions_need_no_labels_and_know_their_index(every_optimization):
    model = Springs()
    data = [molecules([size]) for size in (3, 5, 2, 4, 6, 3, 2, 5)]
    data = [{key: value for key, value in one.items() if key not in ("energy", "forces")} for one in data]
    loader = DataLoader(data, 1, shuffle=True, collate_fn=lambda items: items[0])
    found = dict(AtomisticEvaluator(model, loader).predictions())
    assert sorted(found) == list(range(8)) != list(found)
    for index, values in found.items():
        own = model(dict(data[index]))
        torch.testing.assert_close(values, {"energy": own["energy"][0].detach(), "forces": own["forces"]})


def test_heads_by_name_each_with_its_reference_energies():
    model = Replay()
    model.heads = ["pbe", "scan"]
    batch = molecules([1, 2, 3, 4], head=torch.tensor([0, 1, 0, 1]), atomic_numbers=torch.ones(10, dtype=torch.long))
    batch["energy"] = batch["predicted_energy"] = torch.tensor([-1.0, -10, -3, -20])
    for energies, left in [({"pbe": {"H": -2}, "scan": {"H": -7}}, [1, 2, 1, 2]), ("average", [0] * 4)]:
        evaluator = AtomisticEvaluator(model, [batch], ["energy"], ["mae"], energies, groups="head", keep_pairs=True)
        assert list(evaluator()) == ["energy_mae", "pbe/energy_mae", "scan/energy_mae"]
        assert evaluator.report().pairs["energy"][1] == pytest.approx(left)
    for energies, message in [({"pbe": {"H": -2}}, r"for H \(Z = 1\)"), ({"lda": {"H": -2}}, "pbe, scan")]:
        with pytest.raises(ValueError, match=message):
            AtomisticEvaluator(model, [batch], ["energy"], atomic_energies=energies)()


@pytest.mark.parametrize("key", ["forces_mask", "atom_force_weight"])
def test_a_mask_for_each_component(key):
    batch = molecules([3, 4], predicted_forces=torch.randn(7, 3), **{key: torch.rand(7, 3) < 0.5})
    expected = (batch["predicted_forces"] - batch["forces"])[batch[key]].abs().mean()
    assert AtomisticEvaluator(Replay(), [batch], ["forces"])()["forces_mae"] == pytest.approx(float(expected))


def test_a_target_of_ones_own_travels_with_the_evaluator():
    register_target("born", per_atom=True, width=9)
    batch = molecules([2, 3], born=torch.zeros(5, 3, 3), born_mask=torch.tensor([0, 1]))
    batch["predicted_born"] = torch.arange(5.0)[:, None, None].expand(5, 3, 3)
    pickled = pickle.dumps(AtomisticEvaluator(Replay(), [batch], ["born"], ["mae"]))
    with pytest.raises(ValueError, match="exists"):
        register_target("born")
    del TARGETS["born"]
    assert pickle.loads(pickled)() == {"born_mae": 3}
    del TARGETS["born"]


def test_a_tuple_of_padded_arrays():
    def unpack(batch, model):
        features, real, labels = batch
        return {"features": features, "real": real, "n_atoms": real.sum(1), "charges": labels["q"][real]}

    def call(model, batch, targets):
        return {"charges": model(batch["features"])[batch["real"]]}

    model = torch.nn.Linear(2, 1)
    batch = torch.randn(2, 3, 2), torch.tensor([[1, 1, 0], [1, 1, 1]]).bool(), {"q": torch.randn(2, 3)}
    expected = (model(batch[0])[..., 0] - batch[2]["q"])[batch[1]].abs().mean().item()
    options = {"convention": Convention(unpack=unpack, call=call), "loss": lambda out, batch: batch[1].sum()}
    metrics = AtomisticEvaluator(model, [batch], ["charges"], ["mae"], **options)()
    assert metrics == pytest.approx({"charges_mae": expected, "loss": 5})


def test_units_in_tables_and_plots():
    batch = molecules([2, 2], predicted_energy=torch.tensor([1.0, 1.0]), energy=torch.tensor([0.5, 0.5]))
    options = {"units": "eV", "groups": ["_a", "$b"], "keep_pairs": True}
    evaluator = AtomisticEvaluator(Replay(), [batch], ["energy"], ["mae", "rel_rmse"], **options)
    assert evaluator()["energy_mae"] == evaluator.report().to_dict()["metrics"]["energy_mae"] == 0.25
    assert "| energy_mae (meV/atom) | 250 | 0 |\n| energy_rel_rmse | 1 |" in evaluator.report().to_markdown()
    axis = evaluator.report().plot(kind="parity").get_axes()[0]
    assert axis.get_xlabel() == "reference (eV/atom)" and axis.texts[0].get_text() == "MAE 250 meV/atom"
    assert [text.get_text() for text in axis.get_legend().get_texts()] == ["$b", "_a"]


@given(st.text("ab_\\|&$%#{}[]*`<>~^\n ", max_size=8))
def test_users_text_keeps_a_tables_shape(text):
    table = [("name", "value"), (text, math.pi)]
    row = as_markdown(table).splitlines()[2].replace("\\\\", "")
    assert row.replace("\\|", "").count("|") == 3 and "<" not in row.replace("\\<", "")
    row = as_latex(table).splitlines()[4]
    assert [row.count(mark) - row.count("\\" + mark) for mark in "&$%#_"] == [1, 2, 0, 0, 0]


def test_xnns_trainer_gets_its_own_numbers(tmp_path, every_optimization):
    data = [dict(structure, weight=1.0 + number % 3) for number, structure in enumerate(structures(24, False, (4, 8)))]
    results = []
    for kind in (OwnTrainer, Trainer):
        model = {"name": "schnet", "cutoff": 5.0, "species": [1, 6, 8], "n_features": 16, "n_interactions": 1}
        options = {"optim": {"epochs": 3}, "data": {"batch_size": 3}, "output_dir": str(tmp_path), "device": "cpu"}
        trainer = kind(
            from_dict({"model": model, **options}), AtomicDataset(data[:6], 5.0), AtomicDataset(data[6:], 5.0)
        )
        results.append((trainer.fit()["val"], torch.load(tmp_path / "best.pt", weights_only=False)["model"]))
    assert results[1][0] == pytest.approx(results[0][0], 1e-5) and "loss" in results[0][0]
    torch.testing.assert_close(results[1][1], results[0][1])
    assert "rows are independent" in str(trainer._runtime.explanation)
