"""Statistics of order, on values that are equal."""

import itertools
import math

import numpy as np
import pytest
import torch

from fuseval import FlowEvaluator, score_ensemble


def ensemble(spreads, errors, device):
    """Two members for each sample, and a target of zero."""
    spread, error = (torch.tensor(v, dtype=torch.float32, device=device).view(-1, 1, 1) for v in (spreads, errors))
    return torch.stack([error - spread, error + spread]), torch.zeros_like(error)


class Rain(torch.nn.Linear):
    def sample(self, condition, n_steps, solver, x_init):
        return x_init.relu()


def test_a_calibrated_ensemble_of_a_field_that_is_often_zero_has_a_flat_histogram(device):
    target = torch.randn(6, 1, 2000).relu()
    loader = [{"input": part, "target": part} for part in target.split(4)]
    evaluator = FlowEvaluator(Rain(1, 1).to(device), loader, metrics=["crps"], ensemble_size=3, seed=5)
    evaluator()
    histogram = evaluator.report().calibration["rank_histogram"]
    assert histogram == pytest.approx([0.25] * 4, abs=0.015)
    assert sum(histogram) == pytest.approx(1, abs=1e-12)


def test_spearman_gives_equal_values_their_mean_rank(device):
    spreads = [1, 2, 2, 2, 5, 5, 1]
    errors = [3, 3, 1, 8, 8, 9, 0]
    expected = np.corrcoef([1.5, 4, 4, 4, 6.5, 6.5, 1.5], [3.5, 3.5, 2, 5.5, 5.5, 7, 1])[0, 1]
    for step in (1, -1):
        got = score_ensemble(*ensemble(spreads[::step], errors[::step], device), ["spearman"])
        assert got == {"spearman": pytest.approx(expected)}


def test_samples_that_tie_for_the_top_decile_share_it(device):
    spreads = [9, 4, 4, 4, 4] + [1] * 25
    errors = [5, 1, 2, 3, 10] + [2] * 25
    deciles = [np.mean([5, *pair]) for pair in itertools.combinations(errors[1:5], 2)]
    for step in (1, -1):
        got = score_ensemble(*ensemble(spreads[::step], errors[::step], device), ["top_decile_error_ratio"])
        assert got == {"top_decile_error_ratio": pytest.approx(np.mean(deciles) / np.mean(errors))}


@pytest.mark.parametrize("spread", [0, 1])
def test_a_constant_spread_says_nothing_of_the_error(device, spread):
    got = score_ensemble(*ensemble([spread] * 5, [1, 2, 3, 4, 5], device))
    assert math.isnan(got["spearman"])
    assert got["top_decile_error_ratio"] == pytest.approx(1)


def test_the_rounding_of_a_sum_breaks_no_tie(cpu_backend):
    members, target = (v.expand(*v.shape[:-1], 64) for v in ensemble([1] * 30, list(range(30)), "cpu"))
    mask = torch.arange(64) < torch.arange(30, 60)[:, None]
    got = score_ensemble(members, target, mask=mask)
    assert math.isnan(got["spearman"])
    assert got["top_decile_error_ratio"] == pytest.approx(1)
