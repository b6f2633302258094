"""The verdict of `make bench-check`, on made-up runs."""

import json

import pytest
import results

TEST = "benchmarks/test_scoring.py::test_op[field_stats]"


@pytest.mark.parametrize(
    ("reads", "fails"), [([0.9], False), ([0.3, 0.9], False), ([0.3, 0.5, 0.9], False), ([0.3, 0.5, 0.4], True)]
)
def test_a_row_fails_only_if_it_stays_slow_against_its_steady_baseline(tmp_path, monkeypatch, reads, fails):
    rows = [{"ratios": {"reference": 0.01, "read": read}} for read in reads]
    benchmark = {"name": "test_op[field_stats]", "fullname": TEST, "extra_info": rows.pop(0)}
    (tmp_path / "run.json").write_text(json.dumps({"machine_info": {"setting": ""}, "benchmarks": [benchmark]}))
    (tmp_path / "ratios.json").write_text(json.dumps({"op field_stats": 1.0}))

    def retimed(tests):
        assert tests == [TEST]
        return {"op field_stats": rows.pop(0)}

    monkeypatch.setattr(results, "HERE", tmp_path)
    monkeypatch.setattr(results, "retimed", retimed)
    assert results.check(tmp_path / "run.json") == fails
    assert not rows
