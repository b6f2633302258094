"""The metrics that flowpde lacks, against NumPy, SciPy and scoringrules in float64."""

import numpy as np
import pytest
import torch
from toys import echo

from fuseval import score_ensemble, score_fields

UNITS = {"mean": [5.0, -1.0], "std": [0.5, 3.0]}


def draw(*shape, device="cpu"):
    """Normalized values, and the same in physical units."""
    values = torch.randn(*shape, device=device)
    along = (2, *[1] * (len(shape) - 3))
    return values, values.double().cpu().numpy() * np.reshape(UNITS["std"], along) + np.reshape(UNITS["mean"], along)


@pytest.mark.parametrize("grid", [(40,), (30, 27), (5, 26, 6)])
def test_field_metrics(device, grid):
    (prediction, target), (p, y) = draw(2, 3, 2, *grid, device=device)
    e, space, spacing = p - y, tuple(range(2, 2 + len(grid))), [0.1, 0.5, 2.0][: len(grid)]
    sample, mse = (1, *space), (e**2).mean(space)

    def sobolev(v, steps):
        slopes = (np.diff(v, axis=axis) / h for axis, h in zip(space, steps, strict=False))
        return np.sqrt((v**2).sum(sample) + sum((slope**2).sum(sample) for slope in slopes))

    unit = [1] * 3 * (len(grid) > 1)
    expected = {
        "rmse": np.sqrt(mse).mean(),
        "nrmse": np.sqrt(mse / (y**2).mean(space)).mean(),
        "vrmse": np.sqrt(mse / (y.var(space, ddof=1) + 1e-7)).mean(),
        "h1": (sobolev(e, unit) / sobolev(y, unit)).mean(),
        "h1_physical": (sobolev(e, spacing) / sobolev(y, spacing)).mean(),
    }
    k = np.sqrt(sum(k**2 for k in np.meshgrid(*(np.fft.fftfreq(n, 1 / n).round() for n in grid), indexing="ij")))
    for name, band in {"low": k < 4, "mid": (k >= 4) & (k < 12), "high": k >= 12}.items():
        filtered = np.fft.ifftn(np.fft.fftn(e, axes=space) * band, axes=space).real
        expected[f"spectral_{name}"] = np.sqrt((filtered**2).mean(sample)).mean()
    assert score_fields(prediction, target, list(expected), normalizer=UNITS, spacing=spacing) == pytest.approx(
        expected, 1e-6
    )


def test_ensemble_metrics(device):
    stats = pytest.importorskip("scipy.stats")
    scoringrules = pytest.importorskip("scoringrules")
    (target, *members), (y, *x) = draw(7, 9, 2, 11, device=device)
    x = np.array(x)
    spread, error = x.std(0, ddof=1).mean((1, 2)), np.sqrt(((x.mean(0) - y) ** 2).mean((1, 2)))
    low, high = np.quantile(x, [0.165, 0.835], axis=0)
    expected = {
        "crps": scoringrules.crps_ensemble(y, x, 0, estimator="fair").mean(),
        "energy_score": scoringrules.es_ensemble(y.reshape(9, -1), x.reshape(6, 9, -1), 0, estimator="fair").mean(),
        "coverage_67": ((low <= y) & (y <= high)).mean(),
        "spearman": stats.spearmanr(spread, error).statistic,
        "mae": abs(x.mean(0) - y).mean(),
    }
    assert score_ensemble(members, target, list(expected), normalizer=UNITS) == pytest.approx(expected, 1e-6)


def test_a_mask_is_like_cropping(device):
    members, target = torch.randn(3, 4, 2, 8, 9, device=device), torch.randn(4, 2, 8, 9, device=device)
    names = ["rel_l2", "h1", "mse", "rel_max", "vrmse", "crps", "energy_score", "coverage_50", "spread"]
    expected = score_ensemble(members[:, :3, ..., :5], target[:3, ..., :5], names)
    mask = torch.zeros(4, 8, 9, device=device)
    mask[:3, :, :5] = 1
    members[..., 6], target[..., 7] = torch.inf, torch.nan
    assert score_ensemble(members, target, names, mask=mask) == pytest.approx(expected, 1e-6)


def test_a_mask_in_the_batch():
    evaluator = echo(
        torch.tensor([[[2.0, 9]], [[7, 7]]]), torch.tensor([[[1.0, torch.nan]], [[0, 0]]]), mask_key="seen"
    )
    evaluator.data_loader[0]["seen"] = torch.tensor([[True, False], [False, False]])
    assert evaluator()["rel_l2"] == pytest.approx(1) and evaluator.report().worst() == [(0, pytest.approx(1))]


def test_functions_as_metrics():
    stats = pytest.importorskip("scipy.stats")

    def drift(prediction, target):
        return (prediction - target).mean((1, 2))

    (prediction, target), (p, y) = draw(2, 5, 2, 6)
    metrics = [drift, {"whole": lambda p, y: float((p - y).mean())}, "mae"]
    evaluator = echo(prediction, target, metrics=metrics, normalizer=UNITS)
    assert evaluator() == pytest.approx(
        {"drift": (p - y).mean(), "whole": (p - y).mean(), "mae": abs(p - y).mean()}, 1e-5
    )
    errors = evaluator.report().standard_errors
    assert errors["drift"] == pytest.approx(stats.sem((p - y).mean((1, 2))), 1e-5) and np.isnan(errors["whole"])


def test_differences_are_taken_before_the_mean_is_added(device):
    target = torch.randn(2, 1, 50, device=device)
    got = score_fields(target + 2.0**-10, target, ["mae"], normalizer=(1e9, 1.0))
    assert got["mae"] == pytest.approx(2.0**-10, 1e-4)


def test_integer_inputs():
    assert score_fields(torch.tensor([[[1, 5]]]), torch.tensor([[[1, 2]]]), ["mae"]) == {"mae": 1.5}
