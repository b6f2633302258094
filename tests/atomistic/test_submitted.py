"""The options for potentials survive the way to a worker, and the report the way to a file."""

import pytest
import torch
from ase.build import bulk
from toys import Springs, molecules
from xnn.common.config import from_dict
from xnn.common.deploy import XNNCalculator
from xnn.common.models import ForceStressOutput, build_model

from fuseval import AtomisticEvaluator, Report, register_target
from fuseval.atomistic.conventions import TARGETS
from fuseval.integrations.ase import CalculatorEvaluator


@pytest.fixture
def gap():
    register_target("gap")
    yield "gap"
    del TARGETS["gap"]


def assert_alike(evaluator, future, path):
    """The worker's report, stored and opened again, against that of a call."""
    expected = evaluator()
    future.result().to_json(path)
    stored = Report.from_json(path)
    assert stored.metrics == pytest.approx(expected, 1e-5)
    assert stored.units == evaluator.report().units and "(meV/atom)" in stored.to_markdown()
    assert stored.to_latex() == future.result().to_latex()
    assert stored.compare(evaluator.report())["energy_mae"].difference == pytest.approx(0, abs=1e-5)
    return stored


def test_the_loss_units_heads_and_a_target_of_ones_own(gap, tmp_path):
    class Headed(Springs):
        heads = ("pbe", "scan")

        def forward(self, batch):
            out = super().forward(batch)
            return out | {gap: out["energy"].abs()}

    loader = [molecules([3, 4], head=torch.tensor([0, 1]), gap=torch.rand(2)) for _ in range(3)]
    evaluator = AtomisticEvaluator(
        Headed(),
        loader,
        ["energy", "forces", gap],
        ["mae", "r2"],
        {"pbe": {"H": -1, "C": -2, "O": -3}, "scan": {"H": -4, "C": -5, "O": -6}},
        groups="head",
        units="eV",
        keep_pairs=True,
        loss=lambda out, batch: (out[gap] - batch[gap]).square().mean(),
    )
    stored = assert_alike(evaluator, evaluator.submit(), tmp_path / "report.json")
    evaluator.release()
    assert {"loss", "scan/gap_mae"} <= stored.metrics.keys()
    assert [text.get_text() for text in stored.plot(kind="parity").axes[-1].get_legend().get_texts()] == ["pbe", "scan"]


def test_a_calculator(tmp_path):
    images = [bulk("Cu", a=3.5 + 0.1 * number, cubic=True) for number in range(3)]
    for atoms in images:
        atoms.info |= {"REF_energy": -3.0, "config_type": "bulk"}
    options = {"name": "schnet", "cutoff": 4.0, "species": [29], "n_features": 16, "n_interactions": 1}
    model = ForceStressOutput(build_model(from_dict({"model": options}).model))
    evaluator = CalculatorEvaluator(XNNCalculator(model, 4.0), images, ["energy"], groups="config_type")
    before = evaluator()
    first = evaluator.submit()
    for weight in model.parameters():
        weight.data += 0.1
    stored = assert_alike(evaluator, evaluator.submit(), tmp_path / "report.json")
    evaluator.release()
    assert first.result().metrics == pytest.approx(before, 1e-5) != stored.metrics
    assert first.weights.keys() == model.state_dict().keys()
