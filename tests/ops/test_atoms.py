"""The atomistic ops against NumPy in float64."""

import numpy as np
import pytest
import torch
from properties import given, st

from fuseval.ops import atomization, error_stats

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("structures", [0, 1, 1500])
def test_atomization(device, dtype, shuffled, structures):
    counts = torch.randint(1, 100, (structures,))
    owner = torch.arange(structures).repeat_interleave(counts)
    owner = owner[torch.randperm(len(owner))] if shuffled else owner
    numbers, table = torch.randint(1, 9, owner.shape), 1e3 * torch.randn(9, dtype=torch.float64)
    energies = torch.randn(structures, 2).to(dtype).T
    got = atomization(*(v.to(device) for v in (*energies, counts, numbers, owner, table))).cpu()
    e0 = np.bincount(owner, table[numbers], structures)
    np.testing.assert_allclose(got[:2], (energies.double().numpy() - e0) / counts.numpy(), atol=1e-10)
    assert got[2].isnan().all()


@pytest.mark.parametrize("number", [2, 3, -1, 2**40])
def test_atomization_names_an_element_without_e0(device, number):
    table = torch.tensor([0, -1, torch.nan], dtype=torch.float64)
    inputs = torch.zeros(2), torch.zeros(2), *map(torch.tensor, ([1, 2], [1, number, 1], [0, 1, 1])), table
    missing = atomization(*(v.to(device) for v in inputs))[2]
    assert missing[0].isnan() and missing[1] == number


@pytest.mark.parametrize("counts", [[5, 5], [-3, 2**62], [0, 0]])
def test_counts_that_contradict_the_atoms_read_nothing_out_of_bounds(counts):
    ones = torch.ones(3, dtype=torch.int64)
    out = atomization(torch.zeros(2), torch.zeros(2), torch.tensor(counts), ones, ones, ones.double(), False)
    assert out[:2].abs().max() <= 3


def check_error_stats(device, dtype, rows, width, groups, ordered):
    prediction, label = torch.randn(2, width, rows).to(dtype).mT
    label[torch.rand(rows, width) < 0.1] = torch.nan
    keep, group = torch.rand(rows) > 0.2, torch.randint(groups, (rows,))
    group = group.sort().values if ordered else group
    got = error_stats(*(v.to(device) for v in (prediction, label, keep, group)), groups, True).cpu()
    for g in range(min(groups, 20)):
        p, y = (v[keep & (group == g)].double().numpy() for v in (prediction, label))
        scored = ~np.isnan(y)
        e, whole = (p - y)[scored], scored.all(1)
        expected = [len(e), e.sum(), abs(e).sum(), e @ e, abs(e).max(initial=0), np.nansum(y), np.nansum(y * y)]
        p, y = p[whole], y[whole]
        cosines = (p * y).sum(1) / np.linalg.norm(p, axis=1) / np.linalg.norm(y, axis=1)
        expected += [len(p), np.linalg.norm(p - y, axis=1).sum(), (1 - cosines).sum()]
        np.testing.assert_allclose(got[g], expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "width", "groups", "ordered"),
    [(0, 3, 2, True), (1, 1, 1, True), (40001, 3, 5, False), (40001, 3, 900, True), (30001, 9, 20000, False)],
)
def test_error_stats(device, dtype, rows, width, groups, ordered):
    check_error_stats(device, dtype, rows, width, groups, ordered)


@given(st.integers(1, 3000), st.integers(1, 12), st.integers(1, 30), st.booleans())
def test_error_stats_of_any_shape(cpu_backend, rows, width, groups, ordered):
    check_error_stats("cpu", torch.float32, rows, width, groups, ordered)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_nan_prediction_shows(device, grouped):
    prediction = torch.ones(50000, 3, device=device)
    prediction[7, 1] = torch.nan
    group = torch.zeros(50000, dtype=torch.int64, device=device) if grouped else None
    stats = error_stats(prediction, torch.ones_like(prediction), group=group, vectors=True)[0]
    assert stats[[1, 2, 3, 4, 8, 9]].isnan().all()


X, INDEX = torch.zeros(4, 3), torch.arange(4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: error_stats(X, X[:, :1]),
        lambda: error_stats(X[0], X[0]),
        lambda: error_stats(X, X, keep=INDEX),
        lambda: error_stats(X, X, group=INDEX, groups=3),
        lambda: error_stats(X, X, group=-INDEX, groups=9),
        lambda: error_stats(X, X, group=INDEX.int(), groups=4),
        lambda: error_stats(X, X, groups=0),
        lambda: error_stats(None, X),
        lambda: atomization(X[0], X[:, 0], INDEX),
        lambda: atomization(X[:, 0], X[:, 0], INDEX.int()),
        lambda: atomization(X[:, 0], X[:, 0], None),
        lambda: atomization(X[:, 0], X[:, 0], INDEX, table=X[0].double()),
        lambda: atomization(X[:, 0], X[:, 0], INDEX, INDEX, INDEX[:2], X[0].double()),
    ],
)
def test_bad_arguments_raise(cpu_backend, call):
    with pytest.raises((ValueError, TypeError)):
        call()
