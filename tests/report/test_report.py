import csv
import io
import json
import math

import numpy as np
import pytest
import scipy.stats
import torch
from torch.utils.data import DataLoader
from toys import Net, Replay, echo, fields, molecules

from fuseval import AtomisticEvaluator, FlowEvaluator, VelocityField

HOSTILE = ["=1+1", "<b>$x_$", 'a,"b"\n\x1b[31m']


def report_of(evaluator):
    evaluator()
    return evaluator.report()


def potential(**options):
    batch = molecules([2, 3, 4], predicted_energy=torch.tensor([1, 2, math.nan]), predicted_forces=torch.randn(9, 3))
    return report_of(AtomisticEvaluator(Replay(), [batch], **options))


def test_errors_fields_and_worst_samples():
    prediction, target = torch.randn(2, 9, 4, 5)
    report = report_of(echo(prediction, target, metrics=["mae"], target_fields=["u", "p"], keep_worst=2))
    errors = (prediction - target).abs()
    each = errors.mean((1, 2))
    np.testing.assert_allclose(report.per_sample["mae"], each, rtol=1e-5)
    assert report.standard_errors["mae"] == pytest.approx(scipy.stats.sem(each), rel=1e-4)
    assert [index for index, _ in report.worst(3)] == each.topk(3).indices.tolist()
    assert report.breakdowns["field"]["p"]["mae"] == pytest.approx(float(errors[:, 2:].mean()), rel=1e-5)
    worst = ((prediction - target).flatten(1).norm(dim=1) / target.flatten(1).norm(dim=1)).topk(2).indices
    np.testing.assert_allclose(report.fields["prediction"], prediction[worst], atol=1e-6)


def test_the_report_is_of_the_last_pass():
    evaluator = FlowEvaluator(VelocityField(Net()), DataLoader(fields(), 4), n_steps=1)
    metrics = evaluator()
    evaluator.objective = None
    evaluator.release()
    assert evaluator.report().metrics == metrics


def test_a_comparison_pairs_by_sample_whatever_the_order():
    target = torch.randn(40, 1, 5)
    first = target + torch.randn(40, 1, 1)
    second, other = (
        first + 0.02 * (first - target).sign() + 0.01 * torch.randn(40, 1, 5),
        echo(first, target, metrics=["mae"]),
    )
    other.data_loader = DataLoader(
        [{"input": p, "target": y} for p, y in zip(second, target, strict=True)], 7, shuffle=True
    )
    comparison = report_of(echo(first, target, metrics=["mae"])).compare(report_of(other), 0.9)
    gaps = ((first - target).abs() - (second - target).abs()).mean((1, 2)).double().numpy()
    interval = scipy.stats.norm.interval(0.9, gaps.mean(), scipy.stats.sem(gaps))
    assert comparison["mae"] == pytest.approx((gaps.mean(), *interval), rel=1e-3)
    assert comparison["mae"].significant and "lower" in str(comparison)
    with pytest.raises(ValueError, match="different samples"):
        other.report().compare(report_of(echo(first[:9], target[:9])))


def test_json_is_strict_and_a_nan_is_the_worst(tmp_path):
    report = potential()
    report.to_json(tmp_path / "report.json")
    stored = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert stored["metrics"]["energy_mae"] is None and stored["metrics"]["forces_mae"] == report.metrics["forces_mae"]
    assert stored["worst"]["energy_mae"][0]["index"] == 2


def test_users_text_stays_text():
    report = potential(groups=HOSTILE)
    names = {row[1] for row in csv.reader(io.StringIO(report.to_csv())) if row[0] == "group"}
    assert names == {"'=1+1", *HOSTILE[1:]}
    assert "<b>" not in report._repr_html_() and "&lt;b&gt;" in report._repr_html_() and "\x1b" not in str(report)
    assert len(report.to_csv(per_sample=True).splitlines()) == 4


@pytest.mark.parametrize("grid", [(), (9,), (9, 7), (4, 5, 6)])
def test_flow_plots(tmp_path, grid):
    metrics = [{HOSTILE[1]: lambda p, y: (p - y).flatten(1).mean(1)}, "crps"]
    report = report_of(echo(*torch.randn(2, 5, 2, *grid), metrics=metrics, ensemble_size=3, keep_worst=2))
    titles = {axis.get_title() for axis in report.plot(tmp_path / "plot.png").axes}
    assert "rank histogram" in titles and any(str(report.fields["index"][0]) in title for title in titles)


def test_parity_plots_turn_to_densities():
    batch = molecules(
        [1], n_atoms=torch.tensor([5000]), batch=torch.zeros(5000, dtype=torch.int64), atomic_numbers=None
    )
    batch |= {
        "forces": torch.randn(5000, 3),
        "predicted_forces": torch.randn(5000, 3),
        "predicted_energy": torch.ones(1),
    }
    axes = report_of(AtomisticEvaluator(Replay(), [batch], keep_pairs=True)).plot(kind="parity").axes
    assert [type(axis.collections[0]).__name__ for axis in axes[:2]] == ["PathCollection", "QuadMesh"]


def test_a_plot_says_how_to_keep_what_it_needs():
    with pytest.raises(ValueError, match="keep_pairs=True"):
        potential().plot(kind="parity")
    assert "keep_worst=" in report_of(echo(*torch.randn(2, 5, 1, 4))).plot().get_suptitle()


def test_the_worst_samples_are_kept_whatever_their_grids():
    sizes, gaps = [(4, 6), (2, 9), (3, 3)], [[0.1, 0.5], [0.2, 0.9], [0.7, 0.3]]
    evaluator = echo(*torch.ones(2, 1, 1), keep_worst=3, target_fields=["u", "p"])
    evaluator.data_loader = [{"input": torch.ones(2, 2, *grid), "target": torch.ones(2, 2, *grid)} for grid in sizes]
    for batch, gap in zip(evaluator.data_loader, gaps, strict=True):
        batch["input"][:, 1] += torch.tensor(gap)[:, None, None]
    report = report_of(evaluator)
    assert report.fields["index"].tolist() == [index for index, _ in report.worst(3)] == [3, 4, 1]
    images = [axis for axis in report.plot(kind="fields").axes if axis.get_title().startswith("error")]
    assert [axis.images[0].get_array().shape for axis in images] == [(2, 9), (3, 3), (4, 6)]
    assert images[0].get_title() == "error, sample 3, p"


def test_a_large_mean_does_not_round_the_kept_error():
    target = torch.randn(2, 1, 50)
    kept = report_of(echo(target + 0.001, target, normalizer=(101325.0, 1.0), keep_worst=1)).fields
    np.testing.assert_allclose(kept["prediction"] - kept["target"], 0.001, rtol=2e-3)


def test_worst_and_cheapest_know_each_metrics_ideal():
    batch = molecules([2, 3, 4], predicted_energy=torch.zeros(3))
    batch["predicted_forces"] = batch["forces"] * torch.tensor([1, 0.9, 0.5])[batch["batch"], None]
    report = report_of(AtomisticEvaluator(Replay(), [batch], metrics=["r2"]))
    assert list(report.per_sample) == ["forces_r2"] and [index for index, _ in report.worst()] == [2, 1, 0]

    loader = DataLoader(fields(), 4)
    sweep = FlowEvaluator(VelocityField(Net()), loader, metrics=["coverage_90"], ensemble_size=4).sweep([1, 2, 4])
    for row, coverage in zip(sweep, [0.2, 0.88, 0.99], strict=True):
        row["coverage_90"] = coverage
    assert sweep.cheapest()["n_steps"] == 2
    with pytest.raises(ValueError, match="it has coverage_90"):
        sweep.cheapest(metric="x")


@pytest.mark.parametrize(("name", "value"), [("keep_worst", -1), ("keep_worst", 2.5), ("ensemble_size", 0)])
def test_a_bad_count_is_named(name, value):
    evaluator = echo(*torch.ones(2, 1, 1))
    setattr(evaluator, name, value)
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        evaluator()
