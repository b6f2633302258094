"""`fuseval eval`, against the calculators' own results."""

import json
import subprocess
import sys

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from scipy.stats import spearmanr
from xnn.common.config import from_dict
from xnn.common.deploy import XNNCalculator
from xnn.common.models import ForceStressOutput, build_model

from fuseval.cli.main import main
from fuseval.integrations.ase import CalculatorEvaluator
from fuseval.integrations.models import loader_of

EMT_ = "ase.calculators.emt:EMT"
CALCULATORS = """
from ase.calculators.emt import EMT

class Scaled(EMT):
    factor = 1.2
    def calculate(self, *arguments):
        super().calculate(*arguments)
        self.results = {name: value * self.factor for name, value in self.results.items()}
        self.results |= {"magmoms": self.atoms.get_initial_magnetic_moments() * 2, "band_gap": 1.5}

class Shrunk(Scaled):
    factor = 0.9

class Interrupted(EMT):
    calls = 0
    def calculate(self, *arguments):
        self.calls += 1
        if self.calls > 3:
            raise KeyboardInterrupt
        super().calculate(*arguments)
"""


def labelled(count=6):
    """Cells whose labels are EMT's, less 0.01 eV an atom, 0.1 eV/Å and 0.001 eV/Å³."""
    images = []
    for number in range(count):
        atoms = bulk("Cu", cubic=True) if number % 2 else bulk("Ag") * (2, 1, 1)
        atoms.rattle(0.02 + 0.1 * (number % 3), seed=number)
        atoms.calc = EMT()
        atoms.info |= {"config_type": ["a_1", "$b|%"][number % 2], "REF_stress": atoms.get_stress() - 0.001}
        atoms.info["REF_energy"] = atoms.get_potential_energy() - 0.01 * len(atoms)
        atoms.arrays["REF_forces"] = atoms.get_forces() - 0.1
        atoms.calc = None
        images.append(atoms)
    return images


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_calculators.py").write_text(CALCULATORS)
    ase.io.write("test.xyz", labelled())

    def command(*arguments, status=0):
        assert main(arguments) == status, capsys.readouterr().err
        out, command.error = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out

    return command


def saved_schnet(tmp_path):
    options = {"name": "schnet", "cutoff": 4.0, "species": [1, 8, 29, 47], "n_features": 16, "n_interactions": 1}
    config = from_dict({"model": options})
    model = ForceStressOutput(build_model(config.model))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    torch.save({"model": model.state_dict(), "cfg": config}, tmp_path / "best.pt")
    return str(tmp_path / "best.pt")


@pytest.fixture
def checkpoint(tmp_path):
    return saved_schnet(tmp_path)


def test_json_is_in_ev_and_tables_in_mev_and_gpa(run):
    metrics = run("eval", EMT_, "test.xyz", "--json")["metrics"]
    assert [metrics[f"{t}_mae"] for t in ("energy", "forces", "stress")] == pytest.approx([0.01, 0.1, 0.001], 1e-5)
    markdown = run("eval", EMT_, "test.xyz", "--format", "markdown", "--metrics", "mae")
    assert "| energy_mae (meV/atom) | 10 |" in markdown and r"| \$b\|% | 10 | 100 | 0.1602 |" in markdown
    latex = run("eval", EMT_, "test.xyz", "--format", "latex", "--metrics", "mae")
    assert latex.startswith(r"\begin{tabular}") and r"\$b\textbar{}\% & $10$ & $100$ & $0.1602$ \\" in latex


@pytest.mark.parametrize("source", ["in.xyz", "in.traj"])
def test_the_written_file_has_every_frame_and_scores_alike(run, source):
    images = labelled()
    images[1].symbols[0] = "U"
    images[2].positions[0, 0] = np.nan
    images[3].info |= {"MACE_energy": 5.0, "fuseval_energy": 7.0, "note": 'a "b" c'}
    images.append(molecule("H2O"))
    ase.io.write(source, images)
    report = run("eval", EMT_, source, "--write", "out.xyz.gz", "--json", status=3)
    assert all(text in run.error for text in ("frame 1 is left out", "for U", "frame 2 is left out", "2 of 7 frames"))
    assert report["counts"]["energy"] == {"scored": 4, "skipped": 3}
    assert report["metrics"]["energy_mae"] == pytest.approx(0.01, 1e-4)
    assert run("score", "out.xyz.gz", "--json") == report
    written = ase.io.read("out.xyz.gz", ":")
    assert ["fuseval_forces" in atoms.arrays for atoms in written] == [True, False, False, True, True, True, True]
    assert written[3].info["note"] == 'a "b" c' and written[3].cell.array == pytest.approx(images[3].cell.array)
    assert written[6].info["fuseval_energy"] == pytest.approx(EMT().get_potential_energy(images[6]))


def test_ctrl_c_keeps_what_was_written(run):
    run("eval", "own_calculators:Interrupted", "test.xyz", "--write", "out.xyz", status=130)
    assert 0 < run("score", "out.xyz", "--json")["counts"]["energy"]["scored"] == len(ase.io.read("out.xyz", ":")) < 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.model", "test.xyz"], "missing.model does not exist"),
        (["test.xyz", "test.xyz"], "no model that fuseval knows"),
        (["nowhere:make", "test.xyz"], "no module 'nowhere'"),
        (["builtins:dict", "test.xyz"], "returned a dict"),
        ([EMT_, "test.xyz", "--write", "test.xyz"], "would overwrite"),
        ([EMT_, "test.xyz", "--write", "out.traj"], "end it in .xyz"),
        ([EMT_, "test.xyz", "--head", "pbe"], "inside that function"),
        ([EMT_, "test.xyz", "--committee"], "two models"),
        ([EMT_, "test.xyz", "--ref-energy", "pbe"], "no frame has the reference energy 'pbe'"),
        ([EMT_, "test.xyz", "--e0", "model"], "can't be read"),
        (["7net-0", "test.xyz"], "pip install sevenn"),
    ],
)
def test_bad_input(run, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "sevenn", None)
    run("eval", *arguments, status=1)
    assert message in run.error and len(ase.io.read("test.xyz", ":")) == 6


def test_a_committee(run):
    models = "own_calculators:Scaled", "own_calculators:Shrunk"
    content = run("eval", *models, "test.xyz", "--committee", "--write", "out.xyz", "--json")
    labels = [atoms.arrays["REF_forces"] for atoms in labelled()]
    errors = {f: [f * (label + 0.1) - label for label in labels] for f in (1.2, 0.9, 1.05)}
    mae = {factor: abs(np.concatenate(parts)).mean() for factor, parts in errors.items()}
    assert content["models"]["committee"]["metrics"]["forces_mae"] == pytest.approx(mae[1.05], 1e-5)
    assert content["differences"][models[1]]["forces_mae"]["difference"] == pytest.approx(mae[0.9] - mae[1.2], 1e-4)
    spreads = [np.sqrt(np.mean(np.var([a, b], 0, ddof=1))) for a, b in zip(errors[1.2], errors[0.9], strict=True)]
    sizes = [np.sqrt(np.mean(error**2)) for error in errors[1.05]]
    assert content["spread"]["forces"]["rank_correlation"] == pytest.approx(spearmanr(spreads, sizes).statistic)
    assert content["spread"]["forces"]["ratio"] == pytest.approx(np.linalg.norm(spreads) / np.linalg.norm(sizes), 1e-5)
    assert run("score", "out.xyz", "--json") == content["models"]["committee"]
    second = run("score", "out.xyz", "--pred-energy", "fuseval2_energy", "--json")
    assert second["metrics"] == content["models"][models[1]]["metrics"]
    assert "rank correlation" in run("eval", *models, "test.xyz", "--committee")


def test_further_targets_and_masks_by_component(run):
    images = labelled(2)
    for atoms in images:
        atoms.set_initial_magnetic_moments([1.0] * len(atoms))
        atoms.arrays["REF_magmoms"] = np.full(len(atoms), 1.75)
        atoms.arrays["forces_mask"] = np.tile([True, False, True], (len(atoms), 1))
        atoms.arrays["REF_forces"][:, 1] = 1e6
        atoms.info["gap"] = 1.0
    ase.io.write("in.xyz", images)
    options = "--target", "band_gap", "--ref", "band_gap=gap", "--json"
    report = run("eval", "own_calculators:Scaled", "in.xyz", "--write", "out.xyz", *options)
    assert (report["metrics"]["magmoms_mae"], report["metrics"]["band_gap_mae"]) == (0.25, 0.5)
    assert report["metrics"]["forces_mae"] < 1 and run("score", "out.xyz", *options) == report
    targets = ["magmoms", "band_gap", "forces"]
    metrics = CalculatorEvaluator(loader_of("own_calculators:Scaled")(), images, targets, keys={"band_gap": "gap"})()
    assert metrics == pytest.approx({name: report["metrics"][name] for name in metrics}, 1e-5)


def test_an_xnn_checkpoint_in_batches(run, checkpoint, every_optimization):
    images = [*labelled(100), molecule("H2O")]
    ase.io.write("in.xyz", images)
    report = run("eval", checkpoint, "in.xyz", "--write", "out.xyz", "--json")
    calculator = XNNCalculator.from_pretrained(checkpoint)
    evaluator = CalculatorEvaluator(calculator, images, ["energy", "forces", "stress"], groups="config_type")
    assert evaluator() == pytest.approx(report["metrics"], 1e-4) and "rows are independent" in str(evaluator.explain())
    written = ase.io.read("out.xyz", ":")
    for index, values in [*evaluator.predictions()][::20]:
        atoms = images[index].copy()
        atoms.calc = calculator
        for forces in (values["forces"].numpy(), written[index].arrays["fuseval_forces"]):
            assert forces == pytest.approx(atoms.get_forces(), abs=1e-4)
        assert float(values["energy"]) == pytest.approx(atoms.get_potential_energy(), 1e-5)
        assert ("stress" in values) == ("fuseval_stress" in written[index].info) == atoms.pbc.any()
        assert "stress" not in values or values["stress"].numpy() == pytest.approx(atoms.get_stress(False), abs=1e-5)


def test_a_frame_that_fails_inside_a_batch(run, checkpoint, monkeypatch):
    forward = ForceStressOutput.forward

    def picky(self, graph):
        if (graph.n_atoms == 3).any():
            raise RuntimeError("three atoms")
        return forward(self, graph)

    expected = run("eval", checkpoint, "test.xyz", "--json")["metrics"]
    monkeypatch.setattr(ForceStressOutput, "forward", picky)
    ase.io.write("in.xyz", [*labelled()[:2], molecule("H2O"), *labelled()[2:]])
    assert run("eval", checkpoint, "in.xyz", "--json", status=3)["metrics"] == pytest.approx(expected, 1e-4)
    assert "frame 2 is left out" in run.error and "three atoms" in run.error


def test_ranks_share_the_file(run):
    ase.io.write("in.xyz", labelled(65))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "fuseval", "eval", EMT_, "in.xyz", "--json", "--write", "2.xyz"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    alone = run("eval", EMT_, "in.xyz", "--json")
    assert json.loads(result.stdout)["metrics"] == pytest.approx(alone["metrics"])
    assert run("score", "2.xyz", "--json")["per_sample"]["forces_mae"] == pytest.approx(
        alone["per_sample"]["forces_mae"]
    )
