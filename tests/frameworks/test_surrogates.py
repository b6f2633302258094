"""Metrics, batches and samplers against the packages that they come from."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fuseval import FieldEvaluator, FlowEvaluator, RolloutEvaluator, VelocityField, score_fields

WELL_METRICS = ["vrmse", "nrmse", "rmse"]


@pytest.mark.parametrize("increments", [False, True])
@pytest.mark.parametrize("normalization", ["ZScoreNormalization", "RMSNormalization"])
def test_the_wells_validation_loop(tmp_path, increments, normalization):
    well = pytest.importorskip("the_well.data")
    from well_data import data_module, their_loop

    kind = well.DeltaWellDataset if increments else well.WellDataset
    data = data_module(tmp_path, 3, 8, 16, 3, getattr(well.normalization, normalization), train_dataset=kind)
    loader = DataLoader(data.rollout_val_dataset, 3)
    model = nn.Conv2d(7, 3, 3, padding=1)
    theirs = their_loop(model, data, tmp_path, 5)(loader)
    options = {"normalizer": data.train_dataset.norm, "increments": increments, "metrics": WELL_METRICS}
    evaluator = RolloutEvaluator(model, loader, n_leads=5, **options)
    ours = evaluator()
    leads = evaluator.report().breakdowns["lead"].values()
    for metric in WELL_METRICS:
        assert ours[metric] == pytest.approx(theirs[f"valid_waves/full_{metric.upper()}_T=all"], 1e-4)
        for field in ("pressure", "velocity_x", "velocity_y"):
            expected = theirs[f"waves/{field}_{metric.upper()}_rollout"].tolist()
            assert [row[f"{field}/{metric}"] for row in leads] == pytest.approx(expected, 1e-4)


def test_the_wells_normalized_batches_need_no_arguments(tmp_path):
    pytest.importorskip("the_well.data")
    from well_data import data_module

    data = data_module(tmp_path, 2, 5, 16, 2)
    model = nn.Conv2d(7, 3, 3, padding=1)
    raw = RolloutEvaluator(model, DataLoader(data.val_dataset, 2), normalizer=data.train_dataset.norm, metrics="rmse")
    data.val_dataset.norm = data.train_dataset.norm
    data.val_dataset.use_normalization = True
    got = FieldEvaluator(model, DataLoader(data.val_dataset, 2), metrics="rmse")()
    data.val_dataset.norm = None
    assert got == pytest.approx(raw(), 1e-4)


def test_neuraloperators_losses():
    neuralop = pytest.importorskip("neuralop")
    prediction, target = torch.randn(2, 4, 3, 16, 24, dtype=torch.float64)
    loss = neuralop.LpLoss(d=2, reduction="mean")
    ours = score_fields(prediction, target, ["nrmse", "rmse"], weights=torch.full((16, 24), 0.5 * 0.1))
    assert ours["nrmse"] == pytest.approx(loss(prediction, target).item())
    volume = 16 * 0.5 * 24 * 0.1
    assert ours["rmse"] * volume**0.5 == pytest.approx(loss.abs(prediction, target, [0.5, 0.1]).item())

    # Its differences are central and wrap around, so the two agree in the limit of a fine grid.
    x, y = torch.meshgrid(*[torch.arange(512) * torch.pi / 256] * 2, indexing="ij")
    target = (x.sin() * y.cos())[None, None]
    prediction = target + 0.1 * (3 * x).sin() * (2 * y).sin()
    theirs = neuralop.H1Loss(d=2, reduction="mean")(prediction, target).item()
    assert score_fields(prediction, target, "h1_physical")["h1_physical"] == pytest.approx(theirs, 2e-3)


def test_torch_geometrics_batches():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [
        geometric.data.Data(x=torch.randn(n, 3), y=torch.randn(n, 2), edge_index=torch.randint(n, (2, 4 * n)), nu=n % 2)
        for n in (5, 12, 7, 3, 9)
    ]
    model = geometric.nn.GCNConv(3, 2)

    def call(model, graph):
        return model(graph.x, graph.edge_index)

    def points(prediction, target, condition):
        return condition.num_nodes

    loader = geometric.loader.DataLoader(graphs, 2)
    evaluator = FieldEvaluator(model, loader, call=call, metrics=["rel_l2", points], groups="nu")
    got = evaluator()
    expected = [((call(model, graph) - graph.y).norm() / graph.y.norm()).item() for graph in graphs]
    assert evaluator.report().per_sample["rel_l2"] == pytest.approx(expected, 1e-5)
    assert (got["0/points"], got["1/points"]) == (12, 6)


class Network(nn.Conv1d):
    def forward(self, x, condition, t):
        return super().forward(torch.cat([x, condition], 1)).tanh() * (1 + t.reshape(-1, 1, 1)).log()


def recipe(heading, model):
    """Run the manual's code under that heading. Returns its samples, their noise and their condition."""
    page = (Path(__file__).parents[2] / "docs" / "flows.md").read_text()
    code = re.search(rf"^### {heading}\n.*?^```py\w*\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]
    batch = {"input": torch.randn(4, 1, 16), "target": torch.randn(4, 1, 16)}
    names = {"torch": torch, "FlowEvaluator": FlowEvaluator, "VelocityField": VelocityField}
    names |= {"model": model, "loader": [batch]}
    exec(code, names)
    ((members, _),) = names["evaluator"].predictions()
    return members[0], torch.randn(4, 1, 16, generator=torch.Generator().manual_seed(0)), batch["input"]


def test_a_diffusers_scheduler():
    diffusers = pytest.importorskip("diffusers")
    model = Network(2, 1, 3, padding=1)
    ours, x, condition = recipe("A diffusers scheduler", model)
    scheduler = diffusers.DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(20)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, condition, t.expand(4)), t, x).prev_sample
    torch.testing.assert_close(ours, x, rtol=1e-4, atol=1e-3)


def test_edm():
    """diffusers' Heun scheduler with Karras sigmas is EDM's sampler, for a model that predicts the noise."""
    diffusers = pytest.importorskip("diffusers")
    network = Network(2, 1, 3, padding=1)

    def denoiser(x, condition, sigma):
        return x / (1 + sigma.view(-1, 1, 1) ** 2) + network(x / 80, condition, sigma)

    ours, noise, condition = recipe("EDM", denoiser)
    scheduler = diffusers.HeunDiscreteScheduler(use_karras_sigmas=True)
    scheduler.config.sigma_min = 0.002
    scheduler.config.sigma_max = 80.0
    scheduler.set_timesteps(18)
    scheduler.set_begin_index(0)
    x = 80 * noise
    for t in scheduler.timesteps:
        sigma = scheduler.sigmas[scheduler.step_index or 0]
        x = scheduler.step((x - denoiser(x, condition, sigma.expand(4))) / sigma, t, x).prev_sample
    torch.testing.assert_close(ours, x, rtol=1e-3, atol=1e-3)


def test_metas_flow_matching():
    solver = pytest.importorskip("flow_matching.solver")
    utils = pytest.importorskip("flow_matching.utils")

    class Wrapped(utils.ModelWrapper):
        def forward(self, x, t, condition):
            return self.model(x, condition, t)

    wrapper = Wrapped(Network(2, 1, 3, padding=1))
    ours, noise, condition = recipe("Meta's flow_matching", wrapper)
    theirs = solver.ODESolver(wrapper).sample(noise, step_size=1 / 8, method="midpoint", condition=condition)
    torch.testing.assert_close(ours, theirs)
