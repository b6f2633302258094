"""Rollouts against a loop that is written out."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fuseval import FlowEvaluator, Report, RolloutEvaluator, VelocityField, score_ensemble, score_fields


def trajectories(count=6, history=2, leads=5, **extra):
    shapes = {"input": (history, 2, 8, 8), "target": (leads, 2, 8, 8), **extra}
    return {name: torch.randn(count, *shape) for name, shape in shapes.items()}


def loader(data, batch_size=4):
    return DataLoader([dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)], batch_size)


def network(inputs=4, outputs=2):
    return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, outputs, 3, padding=1))


@torch.no_grad()
def rolled_out(step, data):
    """`step(history, lead)` returns `(B, leads, C, *grid)`."""
    states = data["input"]
    history = states.shape[1]
    while states.shape[1] < history + data["target"].shape[1]:
        states = torch.cat([states, step(states[:, -history:], states.shape[1] - history)], 1)
    return states[:, history : history + data["target"].shape[1]]


def vrmse(prediction, target):
    """`(B, T, C)`."""
    return ((prediction - target).double().square().mean((3, 4)) / (target.double().var((3, 4)) + 1e-7)).sqrt().numpy()


def by_lead(evaluator, name):
    return [row[name] for row in evaluator.report().breakdowns["lead"].values()]


@pytest.mark.parametrize("tune", [True, False])
def test_every_lead_and_field_with_its_standard_error(every_optimization, tune):
    data = trajectories(14)
    model = network()
    expected = vrmse(rolled_out(lambda history, _: model(history.flatten(1, 2))[:, None], data), data["target"])
    evaluator = RolloutEvaluator(model, loader(data), metrics=["vrmse"], target_fields=["u", "p"], tune=tune)
    assert evaluator() == {"vrmse": pytest.approx(expected.mean())}
    assert ("the whole call" in str(evaluator.explain())) == tune
    report = evaluator.report()
    assert report.per_sample["vrmse"] == pytest.approx(expected.mean((1, 2)))
    assert report.standard_errors["vrmse"] == pytest.approx(expected.mean((1, 2)).std(ddof=1) / 14**0.5, 1e-4)
    assert by_lead(evaluator, "vrmse") == pytest.approx(expected.mean((0, 2)))
    assert by_lead(evaluator, "p/vrmse") == pytest.approx(expected[..., 1].mean(0))
    errors = expected[..., 0].std(0, ddof=1) / 14**0.5
    assert by_lead(evaluator, "u/vrmse/standard_error") == pytest.approx(errors, 1e-4)
    assert evaluator() == report.metrics


def test_increments_constants_forcing_and_several_leads_at_once():
    data = trajectories(viscosity=(), wind=(5, 1, 8, 8))
    model = network(4 + 1 + 2, 4)

    def step(history, lead):
        wind = data["wind"][:, [lead, min(lead + 1, 4)], 0]
        viscosity = data["viscosity"].view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
        changes = model(torch.cat([history.flatten(1, 2), viscosity, wind], 1)).unflatten(1, (2, 2))
        return history[:, -1:] + changes.cumsum(1)

    options = {"constant_key": "viscosity", "forcing_key": "wind", "leads_per_call": 2, "increments": True}
    evaluator = RolloutEvaluator(model, loader(data), metrics="vrmse", **options)
    evaluator()
    assert by_lead(evaluator, "vrmse") == pytest.approx(vrmse(rolled_out(step, data), data["target"]).mean((0, 2)))


def test_call_gets_the_loaders_layout():
    data = trajectories(wind=(5, 1, 8, 8))
    expected = rolled_out(lambda history, lead: (history[:, 0] + data["wind"][:, lead])[:, None], data)
    last = {name: value.movedim(2, -1).contiguous() for name, value in data.items()}

    def call(model, history, forcing):
        return history[:, 0] + forcing

    evaluator = RolloutEvaluator(nn.Identity(), [last], call=call, layout="bt*c", forcing_key="wind", n_leads=4)
    predictions = torch.stack([prediction for prediction, _ in evaluator.predictions()], 1)
    torch.testing.assert_close(predictions, expected.movedim(2, -1)[:, :4])


def test_each_member_follows_its_own_trajectory(every_optimization):
    """A random walk: the state after a lead is the one before plus noise, so the spread grows as the lead's root."""
    data = {"input": torch.zeros(12, 1, 2, 8, 8), "target": torch.randn(12, 4, 2, 8, 8)}
    walk = VelocityField(nn.Identity(), lambda model, x, condition, t: condition + 0 * x)
    evaluator = RolloutEvaluator(walk, loader(data), n_steps=1, ensemble_size=6, metrics=["spread", "crps"])
    evaluator()
    assert by_lead(evaluator, "spread") == pytest.approx(np.sqrt([1, 2, 3, 4]), 0.03)
    members = torch.cat([members for members, _ in evaluator.predictions()][3::4], 1)
    last = score_ensemble(members[:, :, 1:], data["target"][:, 3, 1:], "crps")["crps"]
    assert by_lead(evaluator, "channel 1/crps")[3] == pytest.approx(last)
    first = {name: value[:, 0] for name, value in data.items()}
    one_step = FlowEvaluator(walk, loader(first), n_steps=1, ensemble_size=6, metrics="crps")()["crps"]
    assert by_lead(evaluator, "crps")[0] == pytest.approx(one_step)


@pytest.mark.parametrize("mixing", [0, 1])
def test_a_blow_up_spares_earlier_leads_and_other_samples(every_optimization, mixing):
    data = {"input": torch.tensor([1.0, 1e6, 1]).view(3, 1, 1, 1).repeat(1, 1, 1, 4), "target": torch.ones(3, 5, 1, 4)}

    def square(model, history):
        # With `mixing`, a NaN in one sample would reach them all.
        return history[:, -1] ** 2 + (0 * history.mean() if mixing else 0)

    evaluator = RolloutEvaluator(nn.Identity(), [data], call=square, metrics="mae", threshold=1e20)
    assert evaluator()["valid_leads"] == pytest.approx(11 / 3)
    assert by_lead(evaluator, "mae") == pytest.approx([1e12 / 3, 1e24 / 3, np.nan, np.nan, np.nan], nan_ok=True)
    assert by_lead(evaluator, "blown_up") == pytest.approx([0, 0, 1 / 3, 1 / 3, 1 / 3])
    assert evaluator.report().per_sample["mae"] == pytest.approx([0, np.nan, 0], nan_ok=True)
    assert evaluator.report().worst(1, "valid_leads") == [(1, 1)]


def test_large_values_are_no_blow_up():
    data = {"input": torch.full((1, 1, 1, 8), 1e38), "target": torch.zeros(1, 2, 1, 8)}
    assert RolloutEvaluator(nn.Identity(), [data], metrics="mae")() == pytest.approx({"mae": 1e38})


def test_batches_of_different_lengths_in_one_buffer(every_optimization):
    """Later batches join the first one's rollout while it runs, and the loader overwrites what it gave before."""
    data = trajectories(12)
    lengths = [3, 5, 2]
    model = network()

    class Reusing:
        def __iter__(self):
            buffer = trajectories(4)
            for number, leads in enumerate(lengths):
                for name, values in data.items():
                    buffer[name].copy_(values[4 * number : 4 * number + 4])
                yield buffer | {"target": buffer["target"][:, :leads]}

    errors = vrmse(rolled_out(lambda history, _: model(history.flatten(1, 2))[:, None], data), data["target"]).mean(2)
    errors[np.arange(5) >= np.repeat(lengths, 4)[:, None]] = np.nan
    evaluator = RolloutEvaluator(model, Reusing(), metrics="vrmse")
    assert evaluator()["vrmse"] == pytest.approx(np.nanmean(errors))
    assert evaluator.report().per_sample["vrmse"] == pytest.approx(np.nanmean(errors, 1))
    assert by_lead(evaluator, "vrmse") == pytest.approx(np.nanmean(errors, 0))
    expected = np.nanstd(errors, 0, ddof=1) / np.sqrt([12, 12, 8, 4, 4])
    assert by_lead(evaluator, "vrmse/standard_error") == pytest.approx(expected, 1e-4)


def test_a_sampler_of_its_own_is_rolled_out():
    class Halving:
        def sample(self, condition, x_init, n_steps, solver):
            return condition[:, -2:] / 2

    data = trajectories()
    evaluator = RolloutEvaluator(Halving(), loader(data), metrics="vrmse", ensemble_size=2)
    evaluator()
    expected = vrmse(rolled_out(lambda history, _: history[:, -1:] / 2, data), data["target"])
    assert by_lead(evaluator, "vrmse") == pytest.approx(expected.mean((0, 2)))


def test_a_stored_report_is_whole(tmp_path):
    data = trajectories(leads=12) | {"nu": torch.tensor([1, 2] * 3)}
    data["input"][2] *= 1e6
    options = {"groups": "nu", "threshold": 2, "keep_worst": 2, "spectra": True, "metrics": ["vrmse", "mae"]}
    evaluator = RolloutEvaluator(
        nn.Identity(), loader(data), call=lambda _, history: history[:, -1] ** 2 / 9, **options
    )
    evaluator()
    report = evaluator.report()
    report.to_json(tmp_path / "report.json")
    stored = Report.from_json(tmp_path / "report.json")
    assert by_lead(evaluator, "blown_up")[-1] == pytest.approx(1 / 6)
    assert str(stored) == str(report)
    np.testing.assert_equal(stored.to_dict(), report.to_dict())
    np.testing.assert_equal(stored.fields, report.fields)

    def drawn(report):
        axes = [axis for kind in ("leads", "spectra", "strip") for axis in report.plot(kind=kind).axes]
        return [
            [line.get_xydata() for line in axis.lines] + [im.get_array().data for im in axis.images] for axis in axes
        ]

    np.testing.assert_equal(drawn(stored), drawn(report))


def test_only_the_history_is_held():
    seen = []
    alive = []

    def step(model, history):
        alive.append(sum(state() is not None for state in seen))
        seen.append(weakref.ref(history))
        return history[:, -1]

    RolloutEvaluator(nn.Identity(), [trajectories(leads=30)], call=step, tune=False)()
    assert len(alive) == 30 and max(alive) <= 2


def test_a_metric_gets_the_state_before_and_the_start():
    def growth(prediction, target, previous, condition):
        return {"step": (prediction - previous).mean(), "total": (prediction - 2 * condition[:, -1]).mean()}

    options = {"call": lambda _, history: history[:, -1] + 1, "metrics": growth, "normalizer": (0, 2)}
    evaluator = RolloutEvaluator(nn.Identity(), loader(trajectories(leads=3)), **options)
    assert evaluator() == pytest.approx({"growth/step": 2, "growth/total": 4})


def test_masks_weights_and_groups_follow_the_leads():
    data = trajectories() | {"keep": torch.rand(6, 5, 8, 8) > 0.3, "nu": torch.tensor([0.01, 0.1] * 3)}
    options = {"metrics": "rmse", "weights": torch.rand(8, 1)}
    evaluator = RolloutEvaluator(
        nn.Identity(), loader(data), call=lambda _, history: history[:, -1], mask_key="keep", groups="nu", **options
    )
    same = data["input"][:, -1:].expand_as(data["target"])
    expected = score_fields(same[::2], data["target"][::2], layout="btc*", mask=data["keep"][::2], **options)
    assert evaluator()["0.01/rmse"] == pytest.approx(expected["rmse"])


@pytest.mark.parametrize(
    ("model", "change", "options", "message"),
    [
        (network(4, 4), {}, {}, r"\(4, 4, 8, 8\); expected \(4, 2, 8, 8\).*leads_per_call="),
        (network(), {"input": torch.ones(6, 2, 3, 8, 8)}, {}, r"\(4, 2, 3, 8, 8\).*\(4, 5, 2, 8, 8\).*constant_key="),
        (network(), {}, {"n_leads": 6}, "5 leads, too few for n_leads=6"),
        (network(), {"wind": torch.ones(6, 4, 1)}, {"forcing_key": "wind"}, r"forcing_key=.*\(4, 4, 1\)"),
        (network(), {"target": torch.ones(6, 5, 8, 8, 2)}, {}, "Pass layout="),
        (network(), {}, {"layout": "bc*"}, "time axis"),
        (network(), {}, {"ensemble_size": 2}, "deterministic"),
        (network(), {}, {"n_steps": 3}, "n_steps= needs a model that is sampled.*n_leads="),
        (network(), {}, {"times": torch.ones(2)}, "times= needs"),
        (network(), {}, {"threshold": {"mse": 1}}, "metrics rel_l2"),
        (network(), {}, {"n_lead": 2}, "unexpected keyword argument 'n_lead'"),
    ],
)
def test_what_does_not_fit(model, change, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RolloutEvaluator(model, loader(trajectories() | change), **options)()


@pytest.mark.parametrize("grid", [(), (16,), (8, 8)])
def test_plots(grid, tmp_path):
    data = {"input": torch.randn(3, 1, 2, *grid), "target": torch.randn(3, 8, 2, *grid)}
    options = {"keep_worst": 1, "spectra": True, "target_fields": ["$u", "$p^$"]}
    evaluator = RolloutEvaluator(nn.Identity(), [data], **options)
    evaluator()
    report = evaluator.report()
    assert report.fields["strip_leads"].tolist() == [[1, 2, 4, 5, 7, 8]]
    assert report.fields["strip_target"][0, 2] == pytest.approx(data["target"][report.fields["index"][0], 3].numpy())
    line = report.plot(tmp_path / "leads.png", kind="leads").axes[0].lines[0]
    assert line.get_ydata() == pytest.approx(by_lead(evaluator, "rel_l2"))
    assert len(report.plot(kind="spectra").axes) == 2
    assert len(report.plot(kind="strip").axes) == (18 if len(grid) == 2 else 12)


def test_a_history_that_is_too_long_for_the_model_names_the_call():
    with pytest.raises(RuntimeError) as caught:
        RolloutEvaluator(network(), loader(trajectories(history=3)))()
    assert "model(condition) with condition of shape (4, 6," in caught.value.__notes__[0]


def test_increments_are_no_scale():
    with pytest.raises(TypeError, match=r"increments is 0\.1"):
        RolloutEvaluator(network(), loader(trajectories()), increments=0.1)()
