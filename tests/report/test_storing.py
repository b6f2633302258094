import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from toys import Replay, echo, molecules

from fuseval import AtomisticEvaluator, Report
from fuseval.cli.main import main

VERSION_1 = Path(__file__).parent / "version1"


def flow(noise):
    target = torch.randn(9, 2, 4, 5, generator=torch.Generator().manual_seed(1))
    metrics = ["rel_l2", "crps", "ratio", "spearman", {"index": lambda p, y: (p - y).flatten(1).amax(1)}]
    return echo(target + noise * torch.randn_like(target), target, metrics=metrics, ensemble_size=3, keep_worst=2)


def potential(noise):
    batch = molecules([2, 3, 4, 7, 2], predicted_energy=torch.tensor([1, 2, math.inf, 0, noise]))
    batch["predicted_forces"] = batch["forces"] + noise * torch.randn(18, 3)
    batch["forces"][:2] = math.nan
    metrics = ["mae", "rmse", "r2", "max", "p95"]
    return AtomisticEvaluator(Replay(), [batch], metrics=metrics, groups=["float", "dict"] * 2 + ["é"], keep_pairs=True)


def report_of(evaluator):
    evaluator()
    return evaluator.report()


def reopened(report, path):
    report.to_json(path)
    return type(report).from_json(path)


@pytest.mark.parametrize("make", [flow, potential])
def test_a_stored_report_does_what_the_original_does(tmp_path, make):
    originals = [report_of(make(noise)) for noise in (0.1, 0.2)]
    original, other = originals
    stored = reopened(original, tmp_path / "a.json")
    np.testing.assert_equal(stored.to_dict(), original.to_dict())
    np.testing.assert_equal([stored.pairs, stored.fields], [original.pairs, original.fields])
    assert str(stored) == str(original) and stored.to_json() == original.to_json()
    assert stored.worst(99) == original.worst(99)
    for partner in (other, reopened(other, tmp_path / "b.json")):
        np.testing.assert_equal(dict(stored.compare(partner)), dict(original.compare(other)))
    kind = "fields" if make is flow else "parity"
    assert [a.get_title() for a in stored.plot(kind=kind).axes] == [
        a.get_title() for a in original.plot(kind=kind).axes
    ]


@dataclasses.dataclass(repr=False, eq=False)
class Longer(Report):
    extra: object = None


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
VALUES = st.recursive(
    SCALARS | arrays.arrays(st.sampled_from(["f4", "f8", "i8", "?"]), arrays.array_shapes(min_dims=0, min_side=0)),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.just("array"), inner),
    max_leaves=6,
)


@given(VALUES)
def test_any_plain_field_survives(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "longer.json"
    stored = reopened(Longer({}, {}, np.arange(2), extra=value), path)
    assert repr(stored.extra) == repr(value)
    np.testing.assert_equal(stored.extra, value)
    assert Report.from_json(path).indices.tolist() == [0, 1]  # a release that lacks the field


@pytest.mark.parametrize("name", ["flow_a", "potential_a", "broken"])
def test_version_1_opens_whole(tmp_path, name):
    content = json.loads((VERSION_1 / f"{name}.json").read_text())
    report = Report.from_json(VERSION_1 / f"{name}.json")
    for one in (report, reopened(report, tmp_path / "again.json")):
        written = json.loads(one.to_json())
        assert {key: written[key] for key in content} == content and written["version"] == 2
    if name != "broken":  # version 1 wrote infinity as null
        assert f"{report}\n" == (VERSION_1 / f"{name}.txt").read_text()
    assert report.plot(kind="errors").axes


def test_version_1_ranks_beyond_the_five_that_it_lists():
    report = Report.from_json(VERSION_1 / "potential_a.json")
    assert [value for _, value in report.worst(8, "forces_r2")] == sorted(report.per_sample["forces_r2"])
    assert len(report.worst(8, "energy_mae")) == 7
    report = Report.from_json(VERSION_1 / "flow_a.json")  # where "ratio" is a user's function
    assert [abs(value) for _, value in report.worst(8, "ratio")] == sorted(abs(report.per_sample["ratio"]))[::-1]


@pytest.mark.parametrize(
    ("kind", "paired"),
    [("flow", {"rel_l2", "crps", "coverage_90", "ratio"}), ("potential", {"energy_mae", "energy_rmse"})],
)
def test_version_1_gives_the_true_interval_or_none(kind, paired):
    first, second = (Report.from_json(VERSION_1 / f"{kind}_{side}.json") for side in "ab")
    comparison = first.compare(second)
    for name, (gap, *interval) in json.loads((VERSION_1 / "comparisons.json").read_text())[kind].items():
        expected = [gap, *(interval if name in paired else [math.nan] * 2)]
        assert list(comparison[name]) == pytest.approx(expected, rel=1e-9, nan_ok=True)


def test_the_command_compares(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("a.json", "b.json")]
    first, second = (report_of(flow(noise)) for noise in (0.1, 0.5))
    first.to_json(paths[0])
    second.to_json(paths[1])
    assert main(["compare", *paths, "--json", "--confidence", "0.9"]) == 0
    row = json.loads(capsys.readouterr().out)["rel_l2"]
    assert (row["difference"], row["low"], row["high"]) == first.compare(second, 0.9)["rel_l2"] and row["significant"]
    assert main(["compare", *paths]) == 0
    (line,) = (line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("rel_l2"))
    assert float(line[1]) == pytest.approx(first.metrics["rel_l2"], rel=1e-5) and line[-1] == "lower"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a report"),
        (b"\xff\xfe\x00", "is not a report"),
        (b"[1]", "is not a report"),
        (b'{"metrics": {}}', "is not a report"),
        (b'{"version": 2, "exact": {"indices": {"array": ["O", [1], "AAAAAAAAAAA="]}}}', "is not a report"),
        (b'{"version": 2, "exact": {"metrics": 1, "measures": 2, "indices": 3}}', "is not a report"),
        (b'{"version": 3}', "version 3; expected at most 2. Upgrade"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, capsys, content, message):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    assert main(["compare", str(VERSION_1 / "flow_a.json"), str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and str(path) in line
