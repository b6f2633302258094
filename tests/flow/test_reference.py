"""The same numbers, keys and errors as flowpde."""

import flowpde.trainers
import pytest
import torch
from flowpde.datasets import FieldNormalizer
from flowpde.flows import NeuralODEFlow
from flowpde.models import MLP, ConvNet, ResNet, UNet
from flowpde.objectives import FlowMatchingObjective, MaximumLikelihoodObjective
from flowpde.utils.metrics import EvalMetrics
from flowpde.utils.uq_metrics import UQMetrics, rank_histogram, reliability_curve
from torch.utils.data import DataLoader
from toys import echo, fields, used
from workloads import FNO, Transformer, awake

from fuseval import FlowEvaluator, score_ensemble, score_fields

FIVE = ["rel_l2", "h1", "mse", "mae", "rel_max"]
NORMALIZER = FieldNormalizer({"u": {"mean": 3.0, "std": 0.5}, "p": {"mean": -20.0, "std": 4.0}})
MODELS = {
    "mlp": (lambda: MLP(32, hidden_dim=32), (2, 16)),
    "convnet": (lambda: ConvNet(1, 16, 16, 2, 2, 2, kernel_size=5), (2, 16)),
    "resnet": (lambda: ResNet(2, 8, 8, [1, 1], 2, 2, downsample=True, norm_type="batch"), (2, 8, 8)),
    "unet": (lambda: UNet(2, 16, 8, 2, 2), (2, 16, 16)),
    "transformer": (lambda: Transformer(64, 16), (2, 32)),
    "fno": (lambda: FNO(8, 8, 3), (2, 4, 8)),
}


def setup(name="mlp", kind=FlowMatchingObjective):
    build, shape = MODELS[name]
    flow = NeuralODEFlow(awake(build()), target_key="target", condition_key="input")
    return kind(flow), DataLoader(fields(11, shape), 4)


def agree(objective, loader, **options):
    options = {"n_steps": 4, "metrics": FIVE, "normalizer": NORMALIZER, "target_fields": ["u", "p"]} | options
    theirs = flowpde.trainers.FlowEvaluator(objective, loader, **options)
    ours = FlowEvaluator(objective, loader, average="batch", **options)
    expected, got = theirs(), ours()
    assert list(got) == list(expected) and repr(ours) == repr(theirs)
    assert ours.metrics.metrics == theirs.metrics.metrics
    assert got == pytest.approx(expected, rel=1e-5)
    return ours


@pytest.mark.parametrize("name", list(MODELS)[:4])
def test_models(cpu_backend, name):
    agree(*setup(name), ensemble_size=2)


@pytest.mark.parametrize("name", MODELS)
def test_models_under_every_optimization(every_optimization, name):
    evaluator = agree(*setup(name), ensemble_size=2)
    assert used(evaluator) >= {"tracing", "kernels", "workers", "regrouping"}, evaluator.explain()
    assert "tracing" in evaluator.explain().optimizations and evaluator() == evaluator()


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "midpoint", "seed": 7},
        {"solver": "rk4", "max_batches": 2, "target_fields": ["p"]},
        {"solver": "dopri5", "rtol": 1e-3, "atol": 1e-3},
        {"solver": "euler", "method_options": {"step_size": 0.5}},
        {"solver": "explicit_adams", "normalizer": None, "metrics": None, "ensemble_size": 0},
    ],
)
def test_options(options):
    agree(*setup(), **options)


def test_an_objective_that_has_only_a_flow():
    agree(*setup(kind=MaximumLikelihoodObjective))


def test_an_overridden_sampler_and_normalizer_are_honoured():
    class Clipped(FlowMatchingObjective):
        def sample(self, *args, **kwargs):
            return super().sample(*args, **kwargs).clamp(-0.5, 0.5)

    class Logarithmic(FieldNormalizer):
        def denormalize(self, name, tensor):
            return (tensor / 4).exp()

    evaluator = agree(*setup(kind=Clipped), normalizer=Logarithmic(), ensemble_size=3)
    assert "own sample()" in evaluator.explain()


def test_as_the_validator_of_a_trainer_with_ema(every_optimization, tmp_path):
    histories = []
    for kind, options in ((flowpde.trainers.FlowEvaluator, {}), (FlowEvaluator, {"average": "batch"})):
        torch.manual_seed(0)
        objective, loader = setup()
        validator = kind(objective, list(loader), n_steps=3, **options)
        optimizer = torch.optim.Adam(objective.parameters(), 1e-2)
        trainer = flowpde.trainers.Trainer(objective, optimizer, device="cpu", ema_decay=0.9, validator=validator)
        trainer.train(loader, 3, print_stats_interval=9, save_dir=str(tmp_path), save_interval=9)
        histories.append([metrics["rel_l2"] for _, metrics in trainer.history["val"]])
    assert histories[1] == pytest.approx(histories[0], rel=1e-5) and len(set(histories[1])) == 3


@pytest.mark.parametrize("shape", [(3, 6), (3, 2, 17), (2, 4, 9, 7), (2, 40, 3), (2, 36, 5, 5)])
def test_score_fields(device, shape):
    prediction, target = torch.randn(2, *shape, device=device)
    physical = (NORMALIZER.denormalize_channels(["u", "p"], values) for values in (prediction, target))
    got = score_fields(prediction, target, normalizer=NORMALIZER, target_fields=["u", "p"])
    assert list(got) == FIVE and got == pytest.approx(EvalMetrics()(*physical), rel=1e-5)


@pytest.mark.parametrize("samples", [3, 12])
def test_score_ensemble(device, samples):
    members, target = (torch.randn(7, samples, 2, 9, 5, device=device), torch.randn(samples, 2, 9, 5, device=device))
    physical = (NORMALIZER.denormalize_channels(["u", "p"], values, -3) for values in (members, target))
    expected = UQMetrics()(*physical)
    got = score_ensemble(list(members), target, normalizer=NORMALIZER, target_fields=["u", "p"])
    assert list(got) == list(expected) and got == pytest.approx(expected, rel=1e-5)


def test_ensemble_metrics_are_pooled_over_the_data_set():
    objective, loader = setup()
    names = list(UQMetrics()(torch.randn(2, 4, 3), torch.randn(4, 3)))
    options = {"normalizer": NORMALIZER, "target_fields": ["u", "p"], "ensemble_size": 5, "n_steps": 2}
    evaluator = FlowEvaluator(objective, loader, metrics=names, **options)
    got = evaluator()
    members, targets = zip(*evaluator.predictions(), strict=True)
    members, target = torch.cat(members, 1), torch.cat(targets)
    assert {name: got[name] for name in names} == pytest.approx(UQMetrics()(members, target), rel=1e-4)
    calibration = evaluator.report().calibration
    assert calibration["rank_histogram"] == pytest.approx(rank_histogram(members, target).tolist(), abs=1e-6)
    assert calibration["empirical"] == pytest.approx(reliability_curve(members, target)["empirical"], abs=1e-6)


def test_a_field_that_the_normalizer_does_not_know():
    ones = torch.ones(2, 1, 3)
    with pytest.warns(UserWarning, match="'v'"):
        assert echo(2 * ones, ones, normalizer=NORMALIZER, target_fields=["v"])()["rel_l2"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"metrics": ["l3"]}, ValueError),
        ({"solver": "leapfrog"}, ValueError),
        ({"normalizer": NORMALIZER}, ValueError),
        ({"normalizer": NORMALIZER, "target_fields": ["u", "p", "u"]}, ValueError),
        ({"max_batches": 0}, RuntimeError),
        ({"target_key": "u"}, KeyError),
        ({"colour": "red"}, TypeError),
    ],
)
def test_the_same_errors(options, kind):
    for evaluator in (flowpde.trainers.FlowEvaluator, FlowEvaluator):
        with pytest.raises(kind):
            evaluator(*setup(), **options)()
