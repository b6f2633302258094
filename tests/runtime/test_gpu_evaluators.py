"""Surrogates, rollouts, predictions, losses and `fuseval eval` on an accelerator: the CPU's results, with few waits."""

import copy
import json

import pytest
import torch
from runtime.test_gpu import no_timings, potential, syncs  # noqa: F401
from torch import nn
from toys import Formula, used

from fuseval import FieldEvaluator, RolloutEvaluator, VelocityField
from fuseval.cli.main import main

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fuseval's .* kernel failed")]
METRICS = ["rel_l2", "mae", "h1"]


def batches(count, **shapes):
    return [{key: torch.rand(2, *shape) + 0.5 for key, shape in shapes.items()} for _ in range(count)]


def compare(gpu, make, model, most_syncs):
    """`make(model, **options)` returns an evaluator."""
    expected = make(model, tune=False)()
    evaluator = make(copy.deepcopy(model).to(gpu))
    assert syncs(evaluator, gpu) <= most_syncs
    assert evaluator() == pytest.approx(expected, rel=1e-4)
    assert "regrouping" in used(evaluator), evaluator.explain()


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_a_surrogate_with_channels_last_and_weights(gpu, monkeypatch, kernels):
    loader = batches(7, input=(4, 5, 2), target=(4, 5, 2), area=(4, 5))

    def make(model, tune=True):
        monkeypatch.setenv("FUSEVAL_BACKEND", kernels if tune else "torch")
        options = {"layout": "b*c", "weight_key": "area", "normalizer": ([0.0, 1.0], [2.0, 3.0])}
        return FieldEvaluator(model, loader, metrics=METRICS, tune=tune, **options)

    compare(gpu, make, nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2)), 2)


def test_spectra_and_the_worst_samples_take_one_more_wait(gpu):
    loader = batches(8, input=(2, 8), target=(2, 8))
    options = {"spectra": True, "keep_worst": 2, "weights": torch.rand(8), "metrics": METRICS}
    compare(gpu, lambda model, **own: FieldEvaluator(model, loader, **options, **own), nn.Linear(8, 8), 3)


@pytest.mark.parametrize("place", ["host", "device"])
@pytest.mark.parametrize("graphs", [False, True])
def test_a_rollout(gpu, place, graphs):
    loader = batches(4, input=(2, 2, 8), target=(5, 2, 8), forcing=(5, 1), constants=(1, 8))
    options = {"forcing_key": "forcing", "constant_key": "constants", "increments": True, "metrics": METRICS}

    def make(model, tune=True):
        device = gpu if tune and place == "device" else "cpu"
        own = [{key: value.to(device) for key, value in batch.items()} for batch in loader]
        return RolloutEvaluator(model, own, tune=tune, graphs=graphs, **options)

    compare(gpu, make, nn.Sequential(nn.Flatten(), nn.Linear(48, 16), nn.Unflatten(1, (2, 8))), 2)


def test_a_rollout_of_ensembles(gpu):
    loader = batches(3, input=(1, 2, 8), target=(3, 2, 8))
    options = {"n_steps": 2, "ensemble_size": 3, "metrics": ["rel_l2", "crps"], "target_fields": ["u", "v"]}
    field = VelocityField(Formula(lambda x, condition, t: condition - t * x))
    compare(gpu, lambda model, **own: RolloutEvaluator(model, loader, **options, **own), field, 3)


def test_a_rollout_reads_ahead_by_the_spare_memory(sim, monkeypatch):
    monkeypatch.setattr("fuseval.runtime.plan.READ_AHEAD_BYTES", 1)
    leads = []

    def lead_of(prediction, target):
        leads.append(target[0, 0, 0].item())
        return prediction.mean()

    target = torch.arange(3.0).view(1, 3, 1, 1).expand(2, 3, 1, 8)
    loader = [{"input": target[:, :1], "target": target}] * 4
    RolloutEvaluator(nn.Linear(8, 8).to(sim), loader, metrics=[lead_of])()
    assert leads == [0, 1, *[0] * 3, 2, *[1] * 3, *[2] * 3]  # the other batches join after the first lead


def test_predictions_of_fields_stay_on_the_device(gpu):
    loader = batches(8, input=(2, 8), target=(2, 8))
    model = nn.Linear(8, 8)
    expected = [(model(batch["input"]).detach(), batch["target"]) for batch in loader]
    evaluator = FieldEvaluator(model.to(gpu), loader)
    # After each item, one wait shows whether the caller has changed a weight.
    assert syncs(lambda: list(evaluator.predictions()), gpu) <= len(loader) + 1
    got = list(evaluator.predictions())
    torch.testing.assert_close(got, expected, check_device=False)
    assert got[0][0].device == gpu


def test_predictions_of_a_potential(gpu):
    evaluator = potential(gpu, 20)
    assert syncs(lambda: list(evaluator.predictions()), gpu) <= 3
    torch.testing.assert_close(dict(evaluator.predictions()), dict(potential("cpu", 20, tune=False).predictions()))


def test_the_loss_of_a_potential(gpu):
    def loss(outputs, batch):
        return (outputs["forces"] - batch["forces"]).square().mean() + outputs["energy"].abs().sum()

    evaluator = potential(gpu, 20, loss=loss)
    assert syncs(evaluator, gpu) <= 2
    assert evaluator() == pytest.approx(potential("cpu", 20, loss=loss, tune=False)(), rel=1e-4)
    assert "regrouping" in used(evaluator)


def test_the_command_that_scores_a_file(gpu, tmp_path, capsys):
    test_eval = pytest.importorskip("cli.test_eval", exc_type=ImportError)
    checkpoint = test_eval.saved_schnet(tmp_path)
    file = str(tmp_path / "cells.xyz")
    test_eval.ase.io.write(file, test_eval.labelled(6))

    def metrics(device):
        assert main(["eval", checkpoint, file, "--device", str(device), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["metrics"]

    assert metrics(gpu) == pytest.approx(metrics("cpu"), rel=1e-3)
