"""Deterministic models, meshes, physics and other samplers."""

import numpy as np
import pytest
import torch
from torch import nn

from fuseval import FieldEvaluator, FlowEvaluator, RolloutEvaluator, VelocityField, score_fields


def batches(count, *shape, **options):
    return [{"input": torch.randn(shape, **options), "target": torch.randn(shape, **options)} for _ in range(count)]


def whole(data, key):
    return torch.cat([batch[key] for batch in data])


def test_a_deterministic_model(every_optimization):
    data = batches(4, 3, 2, 12, 12)
    model = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.GELU(), nn.Dropout(), nn.Conv2d(8, 2, 1))
    options = {"metrics": ["rel_l2", "vrmse"], "normalizer": ([1, 2], [3, 4])}
    evaluator = FieldEvaluator(model, data, groups=["a", "b", None] * 4, **options)
    got = evaluator()
    assert model.training and "the whole call" in str(evaluator.explain())
    prediction = model.eval()(whole(data, "input"))
    target = whole(data, "target")
    expected = score_fields(prediction, target, **options)
    for group, rows in (("a", slice(0, None, 3)), ("b", slice(1, None, 3))):
        expected |= {f"{group}/{k}": v for k, v in score_fields(prediction[rows], target[rows], **options).items()}
    assert got == pytest.approx(expected)


@pytest.mark.parametrize(("layout", "dtype"), [("bt*c", torch.float32), ("bc*", torch.complex64)])
def test_a_whole_trajectory_at_once_and_a_complex_model(every_optimization, layout, dtype):
    data = batches(3, 2, 4, 6, 3, dtype=dtype)
    model = nn.Linear(3, 3, dtype=dtype)
    evaluator = FieldEvaluator(model, data, layout=layout, metrics="nrmse", keep_worst=1, spectra=True)
    expected = score_fields(model(whole(data, "input")), whole(data, "target"), "nrmse", layout=layout)
    assert evaluator() == pytest.approx(expected)
    assert len(evaluator.report().breakdowns.get("lead", ())) == 4 * ("t" in layout)


def test_a_prediction_of_another_shape():
    with pytest.raises(ValueError, match=r"\(2, 1, 8\) and the target \(2, 3, 8\).*call="):
        FieldEvaluator(nn.Conv1d(3, 1, 1), batches(1, 2, 3, 8))()


def meshes(*sizes, leads=()):
    owner = torch.repeat_interleave(torch.tensor(sizes))
    fields = {"x": torch.randn(len(owner), 2), "y": torch.randn(len(owner), *leads, 2), "area": torch.rand(len(owner))}
    return fields | {"batch": owner, "edge_index": torch.randint(len(owner), (2, 9))}


def test_each_mesh_is_a_sample():
    data = [meshes(5, 9, 2), meshes(7)]
    model = nn.Linear(2, 2)
    evaluator = FieldEvaluator(model, data, call=lambda model, graph: model(graph["x"]), weight_key="area")
    evaluator()
    expected = []
    for graph in data:
        root = graph["area"].sqrt()[:, None]
        error = (model(graph["x"]).detach() - graph["y"]) * root
        own = [graph["batch"] == mesh for mesh in graph["batch"].unique()]
        expected += [error[rows].norm() / (graph["y"] * root)[rows].norm() for rows in own]
    assert evaluator.report().per_sample["rel_l2"] == pytest.approx(np.array(expected))
    evaluator.metrics = ["h1"]
    with pytest.raises(ValueError, match="need a grid"):
        evaluator()


def test_a_rollout_on_meshes():
    graph = meshes(5, 9, leads=[3])

    def step(model, history, graph):
        return history[:, -1] + graph["batch"][:, None]

    evaluator = RolloutEvaluator(nn.Identity(), [graph], condition_key="x", call=step, metrics="mae")
    evaluator()
    errors = (graph["x"][:, None] + torch.outer(graph["batch"], torch.arange(1, 4))[..., None] - graph["y"]).abs()
    assert evaluator.report().per_sample["mae"] == pytest.approx([part.mean().item() for part in errors.split([5, 9])])


def test_interleaved_meshes_are_refused():
    graph = meshes(2, 2) | {"batch": torch.tensor([0, 1, 0, 1])}
    with pytest.raises(ValueError, match="interleaved"):
        FieldEvaluator(nn.Identity(), [graph], condition_key="x")()


def test_functions_that_declare_the_condition_get_it_in_the_loaders_layout():
    data = batches(2, 3, 8, 2)

    def change(prediction, target, condition):
        return {"mean": (prediction - condition).mean((1, 2))}

    def state(increment, condition):
        return condition + increment * torch.tensor([1, 3])

    options = {"layout": "b*c", "denormalize": state, "metrics": [change, "mse"], "target_normalized": False}
    got = FieldEvaluator(nn.Identity(), data, call=lambda _, x: torch.ones_like(x), **options)()
    mse = (state(1, whole(data, "input")) - whole(data, "target")).square().mean()
    assert got == pytest.approx({"change/mean": 2, "mse": mse.item()})


def test_power_spectra():
    x, y = torch.meshgrid(*[torch.arange(16) * torch.pi / 8] * 2, indexing="ij")
    wave = torch.cos(3 * x + 4 * y).expand(2, 1, 16, 16)
    evaluator = FieldEvaluator(nn.Identity(), [{"input": 2 * wave + 1, "target": wave}] * 2, spectra=True)
    evaluator()
    shells = np.eye(12)
    assert evaluator.report().calibration == {
        "spectrum/prediction/all": pytest.approx(shells[0] + 2 * shells[5], abs=1e-6),
        "spectrum/target/all": pytest.approx(shells[5] / 2, abs=1e-6),
    }


@pytest.mark.parametrize("tune", [True, False])
def test_edm_samples_have_the_datas_deviation(tune):
    """For standard normal data the ideal denoiser is x / (1 + σ²). Its velocity is 0 / 0 at σ = 0."""

    def velocity(model, x, condition, sigma):
        return (x - x / (1 + sigma[:, None] ** 2)) / sigma[:, None]

    sigmas = [*torch.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), 40) ** 7, 0]
    options = {"times": sigmas, "solver": "heun", "noise_scale": 80, "euler_last": True, "tune": tune}
    evaluator = FlowEvaluator(VelocityField(nn.Identity(), velocity), [{"target": torch.zeros(8, 2000)}], **options)
    ((members, _),) = evaluator.predictions()
    assert float(members.std()) == pytest.approx(1, 0.03)


def test_a_latent_flow_leaves_its_decoder_as_it_was():
    decoder = nn.Sequential(nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 2, 4, 4))
    data = [{"input": torch.randn(3, 4, 4), "target": torch.randn(3, 2, 16)}]
    to_condition = VelocityField(nn.Identity(), lambda _, x, condition, t: condition - x)
    got = FlowEvaluator(to_condition, data, n_steps=1, decode=decoder, latent_shape=(4, 4), ensemble_size=2)()
    assert decoder.training and decoder[0].num_batches_tracked == 0
    expected = score_fields(decoder.eval()(data[0]["input"]), data[0]["target"], "rel_l2")
    assert got["rel_l2"] == pytest.approx(expected["rel_l2"])
