"""Runs each row of test_published.py in a process of its own: `python benchmarks/published.py FOLDER ENVIRONMENT...`.

Each row leaves a saved run in the folder. One that is there already is not run again.
"""

import subprocess
import sys
from pathlib import Path

from published_flows import FLOWS
from published_potentials import POTENTIALS

TESTS = Path(__file__).with_name("test_published.py")
COMPILE_SECONDS = 100  # a row that takes longer, or crashes, is run again without torch.compile


def has_package(python, package):
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", code]).returncode == 0


def run(python, test, saved):
    command = [python, "-m", "pytest", "-q", "--benchmark-quiet", "--benchmark-json", saved, f"{TESTS}::{test}"]
    try:
        subprocess.run([*command, "--compiled"], check=True, timeout=COMPILE_SECONDS)
    except subprocess.SubprocessError:
        subprocess.run(command, check=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    pythons = [Path(environment) / "bin" / "python" for environment in sys.argv[2:]]
    for kind, builders in (("flow", FLOWS), ("potential", POTENTIALS)):
        for build, package in builders.items():
            saved = folder / f"{kind}-{build.__name__}.json"
            python = next((python for python in pythons if has_package(python, package)), None)
            if python and not saved.exists():
                run(python, f"test_{kind}[{build.__name__}]", saved)
