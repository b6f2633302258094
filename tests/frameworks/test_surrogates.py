"""Metrics, batches and samplers against the packages that they come from."""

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


def sampled(objective, **options):
    """The members, the noise that they started from, and the condition."""
    batch = {"input": torch.randn(4, 1, 16), "target": torch.randn(4, 1, 16)}
    ((members, _),) = FlowEvaluator(objective, [batch], **options).predictions()
    return members[0], torch.randn(4, 1, 16, generator=torch.Generator().manual_seed(0)), batch["input"]


def test_a_diffusers_scheduler():
    diffusers = pytest.importorskip("diffusers")

    class Scheduled(nn.Module):
        def __init__(self, model, scheduler):
            super().__init__()
            self.model = model
            self.scheduler = scheduler

        def sample(self, condition, x_init, n_steps, solver):
            self.scheduler.set_timesteps(n_steps)
            x = x_init.view(-1, 1, 16) * self.scheduler.init_noise_sigma
            for t in self.scheduler.timesteps:
                noise = self.model(self.scheduler.scale_model_input(x, t), condition, t.expand(len(x)))
                x = self.scheduler.step(noise, t, x).prev_sample
            return x

    model = Network(2, 1, 3, padding=1)
    scheduler = diffusers.EDMEulerScheduler()
    got, _, _ = sampled(Scheduled(model, scheduler), n_steps=6)
    assert got.shape == (4, 1, 16)

    # Its Euler scheduler solves dx/dσ = ε, which the fused loop can do too.
    scheduler = diffusers.EulerDiscreteScheduler()
    scheduler.set_timesteps(6)
    sigmas, steps = scheduler.sigmas, scheduler.timesteps

    def velocity(model, x, condition, sigma):
        t = steps[(sigma[:, None] - sigmas[:-1]).abs().argmin(1)]
        return model(x / (sigma[:, None, None] ** 2 + 1).sqrt(), condition, t)

    torch.manual_seed(1)
    theirs = sampled(Scheduled(model, scheduler), n_steps=6)[0]
    torch.manual_seed(1)
    ours = sampled(VelocityField(model, velocity), times=sigmas, noise_scale=scheduler.init_noise_sigma)[0]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)


def test_metas_flow_matching():
    solver = pytest.importorskip("flow_matching.solver")
    utils = pytest.importorskip("flow_matching.utils")

    class Wrapped(utils.ModelWrapper):
        def forward(self, x, t, condition):
            return self.model(x, condition, t)

    wrapper = Wrapped(Network(2, 1, 3, padding=1))
    field = VelocityField(wrapper, lambda model, x, condition, t: model(x=x, t=t, condition=condition))
    ours, noise, condition = sampled(field, n_steps=8, solver="midpoint")
    theirs = solver.ODESolver(wrapper).sample(noise, step_size=1 / 8, method="midpoint", condition=condition)
    torch.testing.assert_close(ours, theirs)
