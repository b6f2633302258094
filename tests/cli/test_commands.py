import re
import subprocess
import sys

from fuseval.cli.main import main


def test_the_demo_learns_and_needs_no_reference(tmp_path):
    script = "import runpy, sys; sys.modules.update(flowpde=None, xnn=None, ase=None); runpy.run_module('fuseval')"
    command = [sys.executable, "-c", script, "demo", "--epochs", "4", "--plots", tmp_path]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    errors = [float(error) for error in re.findall(r"([\d.]+) +\d+ ms", out)]
    assert len(errors) == 4 and errors[-1] < errors[0] / 2
    assert float(re.search(r"vrmse +([\d.]+)", out)[1]) < 0.02
    assert float(re.search(r"forces_mae +([\d.]+)", out)[1]) < 0.05
    assert {path.name for path in tmp_path.iterdir()} == {"flow.png", "sweep.png", "rollout.png", "potential.png"}


def test_info(capsys, monkeypatch):
    monkeypatch.setenv("FUSEVAL_BACKEND", "torch")
    assert main(["info", "--require", "cpp"]) == 1
    assert "cpu: torch (FUSEVAL_BACKEND=torch)" in capsys.readouterr().out
