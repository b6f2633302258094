"""Layouts, weights and complex fields, against the same numbers in the plain form."""

import numpy as np
import pytest
import torch
from properties import given, st

from fuseval import score_ensemble, score_fields
from fuseval.fields.metrics import FIELD_METRICS
from fuseval.ops import ensemble_stats, field_stats
from fuseval.ops.checks import ensemble_of

UNITS = {"mean": [1.0, -2.0, 30.0], "std": [0.5, 2.0, 3.0]}


def channels_last(fields, axis):
    return fields.movedim(axis, -1).contiguous().movedim(-1, axis)


def check_channels_last(device, ensemble, shape, which):
    members = torch.randn(ensemble, *shape, device=device)
    target = torch.randn(shape, device=device)
    weights = torch.rand(shape[0], 1, *shape[2:], dtype=torch.float64, device=device) + 0.1
    moved = channels_last(members, 2) if which & 1 else members, channels_last(target, 1) if which & 2 else target
    assert [v.data_ptr() for v in ensemble_of(*moved, None, None)[:2]] == [v.data_ptr() for v in moved]
    options = {"axes": len(shape) - 2, "weights": weights}
    expected = field_stats(members.double(), target.double(), **options)
    torch.testing.assert_close(field_stats(*moved, **options), expected, rtol=2e-5, atol=1e-5)
    if ensemble > 1:
        expected = ensemble_stats(members, target, weights=weights)
        torch.testing.assert_close(ensemble_stats(*moved, weights=weights), expected, rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("ensemble", "shape", "which"), [(1, (2, 3, 9, 11), 3), (3, (2, 2, 5, 4, 7), 1), (2, (1, 5, 67), 2)]
)
def test_kernels_read_channels_last(device, ensemble, shape, which):
    check_channels_last(device, ensemble, shape, which)


@given(st.integers(1, 3), st.integers(1, 9), st.lists(st.integers(1, 20), min_size=1, max_size=3), st.integers(0, 3))
def test_kernels_read_channels_last_on_any_grid(ensemble, channels, grid, which):
    check_channels_last("cpu", ensemble, (2, channels, *grid), which)


@pytest.mark.parametrize("shape", [(1, 2, 3, 130, 131), (2, 3, 150, 151)])
def test_kernels_read_channels_last_in_several_parts(shape):
    check_channels_last("cpu", 1, shape, 3)


@given(st.integers(2, 19), st.sampled_from([(257,), (17, 19), (3, 1501), (131, 2), (7, 6, 9)]), st.booleans())
def test_interleaved_channels_keep_their_own_units_and_nans(channels, grid, weighted):
    members = 100 + torch.randn(1, 2, channels, *grid)
    target = 100 + torch.randn(2, channels, *grid)
    members[0, 1, 1].view(-1)[0] = torch.nan
    target[0, 0].view(-1)[-1] = torch.nan
    scale, shift = torch.randn(2, channels, dtype=torch.float64)
    weights = torch.rand(2, 1, *grid, dtype=torch.float64) + 0.1 if weighted else None
    options = {"scale": scale, "shift": shift, "axes": len(grid), "weights": weights}
    got = field_stats(channels_last(members, 2), channels_last(target, 1), **options)
    expected = field_stats(members.double(), target.double(), **options)
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


def test_a_whole_weight_repeats_its_point(device):
    members = torch.randn(4, 2, 3, 37, device=device).round()  # with ties
    target = torch.randn(2, 3, 37, device=device).round()
    counts = torch.randint(1, 4, (37,), device=device)
    weights = counts.double().view(1, 1, -1)
    for op, some in ((field_stats, members), (field_stats, members[:1]), (ensemble_stats, members)):
        repeated = op(some.repeat_interleave(counts, -1), target.repeat_interleave(counts, -1))
        torch.testing.assert_close(op(some, target, weights=weights), repeated, rtol=1e-5, atol=1e-5)


def test_latitude_weights(device):
    prediction, target = torch.randn(2, 4, 2, 9, 12, device=device)
    area = np.cos(np.linspace(-1.5, 1.5, 9))[:, None]
    w = np.broadcast_to(area / area.mean(), (9, 12))
    e, y = (v.double().cpu().numpy() for v in (prediction - target, target))
    variance = (w * (y - (w * y).mean((2, 3), keepdims=True)) ** 2).sum((2, 3)) / (w.size - 1)

    def h1(v):
        parts = w * v**2, w[:-1] * np.diff(v, axis=2) ** 2, w[:, :-1] * np.diff(v, axis=3) ** 2
        return np.sqrt(sum(part.sum((1, 2, 3)) for part in parts))

    expected = {
        "rmse": np.sqrt((w * e**2).mean((2, 3))).mean(),
        "vrmse": np.sqrt((w * e**2).mean((2, 3)) / (variance + 1e-7)).mean(),
        "h1": (h1(e) / h1(y)).mean(),
        "integral_drift": abs((w * e).mean((2, 3))).mean(),
    }
    assert score_fields(prediction, target, list(expected), weights=1e-9 * area) == pytest.approx(expected, 1e-5)


def test_weights_of_zero_and_one_are_a_mask():
    members = torch.randn(3, 4, 3, 6, 7)
    keep = torch.rand(4, 6, 7) > 0.4
    target = torch.randn(4, 3, 6, 7).where(keep[:, None], torch.nan)
    for metrics in (None, list(FIELD_METRICS)):
        expected = score_ensemble(members, target, metrics, mask=keep)
        assert score_ensemble(members, target, metrics, weights=5.0 * keep) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (torch.ones(6), r"shape \(6,\); for a target of shape \(2, 3, 6, 7\)"),
        (torch.ones(1, 3, 6, 7), "the same in all channels"),
        (-torch.ones(6, 7), "from -1 to -1"),
        (torch.zeros(6, 1), "not all 0"),
        (torch.full((6, 7), torch.nan), "from nan"),
    ],
)
def test_weights_that_do_not_fit(weights, message):
    with pytest.raises(ValueError, match=message):
        score_fields(*torch.randn(2, 2, 3, 6, 7), weights=weights)


@pytest.mark.parametrize("layout", ["b*c", "btc*", "bt*c"])
def test_layouts(cpu_backend, layout):
    members, target = torch.randn(4, 2, 2, 3, 6, 7).split([3, 1])
    target = target[0]
    options = {"normalizer": UNITS, "mask": torch.rand(6, 7) > 0.2, "weights": torch.rand(6, 1)}
    metrics = [*FIELD_METRICS, "crps", "coverage_50"]
    expected = score_ensemble(members.flatten(1, 2), target.flatten(0, 1), metrics, **options)
    if layout.endswith("c"):
        members, target = (v.movedim(-3, -1).contiguous() for v in (members, target))
    if "t" not in layout:
        members = members.flatten(1, 2)
        target = target.flatten(0, 1)
    assert score_ensemble(members, target, metrics, layout=layout, **options) == pytest.approx(expected)


def test_channels_last_are_not_guessed_at():
    prediction, target = torch.randn(2, 2, 1, 16, 16, 4)
    with pytest.raises(ValueError, match=r"\(2, 1, 16, 16, 4\).*layout="):
        score_fields(prediction, target, "vrmse")
    assert score_fields(prediction, target, "mse") == pytest.approx(
        {"mse": (prediction - target).square().mean().item()}
    )
    assert score_fields(prediction, target, "vrmse", layout="bc*") != score_fields(
        prediction, target, "vrmse", layout="bt*c"
    )
    with pytest.raises(ValueError, match="layout is 'nhwc'"):
        score_fields(prediction, target, layout="nhwc")


@pytest.mark.parametrize("option", [{"weights": torch.rand(16, 1)}, {"mask": torch.rand(16, 1) > 0.5}])
def test_latitudes_are_not_laid_along_a_guessed_axis(option):
    with pytest.raises(ValueError, match="Pass layout="):
        score_fields(*torch.randn(2, 2, 16, 16, 3), "mse", **option)


def test_complex_fields():
    prediction, target = torch.randn(2, 4, 2, 16, dtype=torch.complex128) + torch.tensor([[1j], [2]])
    e = 3 * (prediction - target)
    y = 3 * target + 1
    expected = {
        "rel_l2": (e.flatten(1).norm(dim=1) / y.flatten(1).norm(dim=1)).mean(),
        "mae": e.abs().mean(),
        "vrmse": (e.abs().square().mean(2) / (y.var(2) + 1e-7)).sqrt().mean(),
        "rel_max": (e.abs().amax((1, 2)) / y.std((1, 2))).mean(),
        "integral_drift": e.mean(2).abs().mean(),
        "spectral_low": (torch.fft.fft(e)[..., [0, 1, 2, 3, 13, 14, 15]].abs().square().sum((1, 2)) / 512)
        .sqrt()
        .mean(),
    }
    expected = pytest.approx({name: float(value) for name, value in expected.items()})
    assert score_fields(prediction, target, list(expected.expected), normalizer=(1, 3)) == expected
    assert score_fields(prediction, y, list(expected.expected), normalizer=(1, 3), target_normalized=False) == expected
    with pytest.raises(TypeError, match="real fields"):
        score_ensemble(torch.stack([prediction, target]), target)


def test_the_cosine_at_a_pole_is_a_weight_of_zero():
    prediction, target = torch.randn(2, 3, 1, 9, 8)
    weights = torch.linspace(-90, 90, 9).deg2rad().cos()[:, None]
    assert weights.min() < 0
    inner = score_fields(prediction[:, :, 1:-1], target[:, :, 1:-1], "rmse", weights=weights[1:-1])
    assert score_fields(prediction, target, "rmse", weights=weights) == pytest.approx(inner)
