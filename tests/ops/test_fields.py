"""The field ops against NumPy in float64."""

import itertools

import numpy as np
import pytest
import torch
from properties import given, st

from fuseval.ops import denormalize, ensemble_stats, error_stats, field_stats, rk_stage

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
# Float32 results may be a few ulps off; float64 ones nearly exact.
RTOL = {torch.float64: 1e-11}


def array(tensor):
    return tensor.double().cpu().numpy()


def field_oracle(members, target, scale, shift, mask, axes):
    members, target, mask = array(members), array(target), mask.cpu().numpy()
    out = np.zeros((*target.shape[:2], 9 + 2 * axes))
    for b, c in np.ndindex(target.shape[:2]):
        x, y, keep = members[:, b, c] * float(scale[c]), target[b, c] * float(scale[c]), mask[b, c]
        if not keep.any():
            continue
        e = (x - y).mean(0)
        var = x.var(0, ddof=1)[keep] if len(x) > 1 else np.zeros(1)
        size, physical = np.abs(e[keep]), y[keep] + float(shift[c])
        row = [keep.sum(), (size**2).sum(), size.sum(), size.max(), physical.mean()]
        row += [y[keep].var() * keep.sum(), np.abs(physical).sum(), np.sqrt(var).sum(), var.sum()]
        for axis in range(-axes, 0):
            both = np.delete(keep, 0, axis) & np.delete(keep, -1, axis)
            row += [(np.diff(values, axis=axis)[both] ** 2).sum() for values in (e, y)]
        out[b, c] = row
    return out


def check_field_stats(device, ensemble, shape, dtype, masked, offset=0.0, size=1.0):
    values = (torch.randn(ensemble + 1, *shape, dtype=torch.float64) * size + offset).to(device, dtype)
    members, target = values[1:], values[0]
    scale, shift = (torch.randn(2, shape[1], dtype=torch.float64) * 3).to(device)
    mask = torch.rand(shape, device=device) > (0.3 if masked else -1)
    target = target.where(mask, torch.nan)
    axes = len(shape) - 2
    got = field_stats(members, target, scale, shift, mask if masked else None, axes)
    expected = field_oracle(members, target, scale, shift, mask, axes)
    rtol = RTOL.get(dtype, 3e-6) * (1 + offset if dtype == torch.float64 else 1)
    np.testing.assert_allclose(array(got), expected, rtol=rtol, atol=rtol * size)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("ensemble", "shape", "masked"),
    [
        (1, (1, 1, 1), False),
        (1, (2, 3, 37), True),
        (3, (2, 1, 67, 45), False),
        (1, (1, 1, 61, 301), True),
        (2, (1, 2, 7, 19, 23), True),
    ],
)
def test_field_stats(device, dtype, ensemble, shape, masked):
    check_field_stats(device, ensemble, shape, dtype, masked)


@given(st.integers(1, 4), st.lists(st.integers(1, 40), min_size=1, max_size=3), st.booleans())
def test_field_stats_on_any_grid(cpu_backend, ensemble, grid, masked):
    check_field_stats("cpu", ensemble, (2, 2, *grid), torch.float32, masked)


@pytest.mark.parametrize(("offset", "size"), [(1e5, 1.0), (0.0, 1e30), (0.0, 1e-25)])
def test_field_stats_of_offset_huge_and_tiny_values(device, offset, size):
    check_field_stats(device, 3, (1, 1, 50, 50), torch.float32, False, offset, size)


@pytest.mark.parametrize("position", [0, 2500, 4999])
def test_a_nan_shows_in_the_maximum(device, position):
    members = torch.randn(1, 2, 1, 5000, device=device)
    members[0, 1, 0, position] = torch.nan
    stats = field_stats(members, torch.zeros_like(members[0]))
    assert stats[0].isfinite().all() and stats[1, 0, 1:4].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "count"), [(0, 1), (1, 1), (1031, 2), (70001, 4)])
def test_rk_stage(device, dtype, size, count):
    x, *slopes = torch.randn(size, count + 1, device=device).to(dtype).unbind(1)  # not contiguous
    weights = [0.1, -0.3, 0.7, 0.02][:count]
    expected = array(x) + sum(weight * array(slope) for weight, slope in zip(weights, slopes, strict=True))
    got = rk_stage(x, slopes, weights)
    assert got.dtype == dtype
    np.testing.assert_allclose(array(got), expected, rtol=torch.finfo(dtype).eps, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_converts_and_rounds_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    for weight in (0.0, 0.5, 2.0**-9):
        expected = (values.float() + weight * values.float()).to(dtype)
        torch.testing.assert_close(rk_stage(values, [values], [weight]), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0, 3, 4), (1, 1), (5, 3), (3, 2, 101, 67)])
def test_denormalize(device, dtype, shape):
    x = torch.randn(shape[::-1], device=device).to(dtype).permute(*reversed(range(len(shape))))
    scale, shift = (1e5 * torch.rand(2, shape[1], dtype=torch.float64)).to(device)
    along = (-1, *[1] * (len(shape) - 2))
    expected = array(x) * array(scale).reshape(along) + array(shift).reshape(along)
    rtol = RTOL.get(dtype, 3e-7)
    np.testing.assert_allclose(array(denormalize(x, scale, shift)), expected, rtol=rtol, atol=rtol * 1e5)


def shared_ranks(members, target):
    """The rank histogram of `(E, points)` members, where each point is spread over all the ranks that it could take."""
    ranks = np.arange(len(members) + 1)[:, None]
    possible = ((members < target).sum(0) <= ranks) & (ranks <= (members <= target).sum(0))
    return (possible / possible.sum(0)).sum(1)


@pytest.mark.parametrize(("ensemble", "values"), [(2, 1), (6, 1), (6, 3), (45, 2)])
def test_ranks_of_fields_that_take_few_values(device, ensemble, values):
    fields = torch.randint(values, (ensemble + 1, 1, 1, 4500 // (ensemble // 4 + 1)), device=device).float()
    mask = torch.rand(fields.shape[1:], device=device) > 0.2
    ranks = ensemble_stats(fields[1:], fields[0], mask=mask).ranks
    assert ranks[0].tolist() == pytest.approx(shared_ranks(array(fields[1:, mask]), array(fields[0, mask])), abs=1e-9)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ensemble", "shape"), [(2, (1, 1, 1)), (5, (3, 2, 33)), (19, (1, 2, 9, 31))])
def test_ensemble_stats(device, dtype, ensemble, shape):
    values = torch.randn(ensemble + 1, *shape, device=device).to(dtype)
    values[..., 0] = values[..., 0].round()  # ties
    scale = torch.tensor([2.0, -0.5], dtype=torch.float64, device=device)[: shape[1]]
    mask = torch.rand(shape, device=device) > 0.2
    mask[..., 0] = True
    got = ensemble_stats(values[1:], values[0], scale, mask)
    physical = array(values) * array(scale).reshape(-1, *[1] * (len(shape) - 2))
    for b in range(shape[0]):
        y, *x = physical[:, b][:, mask[b].cpu().numpy()]
        for order, errors, pairs in ((1, got.l1_error, got.l1_pairs), (2, got.l2_error, got.l2_pairs)):
            assert errors[b].item() == pytest.approx(np.mean([np.linalg.norm(m - y, order) for m in x]), 1e-6)
            gaps = [np.linalg.norm(m - n, order) for m, n in itertools.combinations(x, 2)]
            assert pairs[b].item() == pytest.approx(np.mean(gaps), 1e-6)
        assert got.ranks[b].tolist() == pytest.approx(shared_ranks(np.array(x), y), abs=1e-10)
        for level in (10, 50, 95, 100):
            low, high = np.quantile(x, [0.5 - level / 200, 0.5 + level / 200], axis=0)
            assert got.levels[b, : level + 1].sum() == ((low - 1e-12 <= y) & (y <= high + 1e-12)).sum()


def test_empty_inputs(device):
    for shape in [(0, 2, 3), (2, 0, 3), (2, 2, 0)]:
        members = torch.zeros(2, *shape, device=device)
        assert not field_stats(members, members[0], axes=1).any()
    assert ensemble_stats(members[:, :0, :, None].expand(2, 0, 2, 1, 0), members[0, :0, :, None]).ranks.shape == (0, 3)


def test_the_thread_count_changes_no_bit():
    members, target = torch.randn(3, 2, 1, 300, 301), torch.randn(2, 1, 300, 301)
    members.relu_()  # ties
    target.relu_()
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append((field_stats(members, target, axes=2), *ensemble_stats(members, target)))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))


X = torch.zeros(2, 3, 4)
ONES = torch.ones(3, dtype=torch.float64)


@pytest.mark.parametrize(
    "call",
    [
        lambda: rk_stage(X, [X[:1]], [1.0]),
        lambda: rk_stage(X, [X.double()], [1.0]),
        lambda: rk_stage(X, [X], [1.0, 2.0]),
        lambda: rk_stage(X, [X.to("meta")], [1.0]),
        lambda: rk_stage(X, [X.to_sparse()], [1.0]),
        lambda: rk_stage(X, [None], [1.0]),
        lambda: denormalize(X, ONES[:2], ONES),
        lambda: denormalize(X, ONES.float(), ONES),
        lambda: denormalize(X, None, ONES),
        lambda: field_stats(X, X),
        lambda: field_stats(X[None][:0], X),
        lambda: field_stats(X[None], X, axes=2),
        lambda: field_stats(X[None], X, mask=X),
        lambda: field_stats(X[None], X, mask=X[:1].bool()),
        lambda: field_stats(X[None].cfloat(), X),
        lambda: ensemble_stats(X[None], X),
        lambda: ensemble_stats(X.expand(2, -1, -1, -1), X, ONES[:1]),
    ],
)
def test_bad_arguments_raise(call):
    with pytest.raises((ValueError, TypeError)):
        call()


def test_more_than_two_billion_elements():
    if pytest.importorskip("psutil").virtual_memory().available < 6 << 30:
        pytest.skip("needs 6 GB of memory")
    values = torch.ones(2**31 + 2**20 + 1, dtype=torch.bfloat16)
    values[-1] = 4
    prediction, target = values[1:].view(1, 1, -1, 1024), values[:-1].view(1, 1, -1, 1024)
    stats = field_stats(prediction[None], target, axes=2)[0, 0]
    assert stats[[0, 1, 2, 3, 4, 9, 11]].tolist() == [2**31 + 2**20, 9, 3, 3, 1, 9, 9]
    assert error_stats(prediction.view(-1, 1), target.view(-1, 1))[0, :5].tolist() == [2**31 + 2**20, 3, 3, 9, 3]
