"""The docs' code and the examples run, and the layers import downwards only."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fuseval.atomistic import metrics

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_and_links(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(metrics, "_REGISTERED", dict(metrics._REGISTERED))
    text, names = page.read_text(), {"__name__": "page"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), names)
    links = re.findall(r"\]\(([\w/.]+\.(?:md|png))", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda script: script.name)
def test_an_example_learns(script, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher * ("processes" in script.name), script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    errors = [float(error) for error in re.findall(r"\{'\w+': ([\d.]+)", result.stdout)]
    assert len(errors) >= 4 and errors[-1] < errors[0]


def test_imports_point_down():
    height = {
        "ops": 0,
        "report": 0,
        "compiler": 1,
        "runtime": 2,
        "fields": 3,
        "flow": 4,
        "atomistic": 4,
        "deterministic": 4,
        "rollout": 5,
        "integrations": 6,
        "cli": 7,
    }
    package = ROOT / "src" / "fuseval"
    for path in package.glob("*/**/*.py"):
        own, *inner = path.relative_to(package).parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > len(inner) and node.module:
                assert height[node.module.partition(".")[0]] < height[own], f"{path} imports {node.module}"
