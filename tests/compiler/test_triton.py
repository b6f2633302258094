"""The generated Triton kernels against float64, in the interpreter or on a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from toys import compiled

pytest.importorskip("triton")
pytestmark = pytest.mark.triton
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def activations(x, y, index):
    names = "tanh", "sigmoid", "silu", "gelu", "softplus", "mish", "elu", "relu", "leaky_relu"
    return torch.where(x > y, x.sin(), y.cos()) * sum(getattr(functional, name)(3 * x) for name in names)


def messages(x, y, index):
    return torch.zeros_like(x).index_add(0, index, x[index] * y.index_select(0, index.flip(0)).exp())


# Each of `x`, `y` (rows, 6, 5) and an index into their rows; with the most kernels that it may take.
CASES = {
    "activations": (activations, 2),
    "near zero": (lambda x, y, i: ((1e-6 * x).tanh() + (1e-6 * y.abs()).log1p() + (1e-6 * x).expm1()) * 1e6, 1),
    "broadcasts": (lambda x, y, i: (x * y[:, :1] + y[0, :, :1]).clamp(-1, 1) / (2 + y[0, 0, 0].abs()), 2),
    "strides": (lambda x, y, i: (x.transpose(1, 2) * 2).reshape(-1, 6, 5) + y[:, :, :1].expand(-1, 6, 5), 1),
    "softmax": (lambda x, y, i: (x * 30 + y).softmax(-1), 1),
    "lengths": (lambda x, y, i: (x - y) / ((x - y).norm(dim=-1, keepdim=True) + 1), 1),
    "one for each row": (lambda x, y, i: (x * y).sum((1, 2)).tanh() + x[:, 0, 0], 1),
    "two widths": (lambda x, y, i: ((x * y).amax(-1) + 1).square().sum(-1) + 1, 2),
    "a middle axis": (lambda x, y, i: (x * y + 1).sum(1).exp() - 1, 2),
    "a short middle axis": (lambda x, y, i: (x[:, :3] * y[:, 3:].cos()).sum(1).exp() - y[:, 0], 1),
    "pieces": (lambda x, y, i: torch.cat([x.sin() * 2, y[:, :1], (x * y)[:, 1:3] + 1], 1).softmax(-1), 1),
    "sums as pieces": (lambda x, y, i: torch.cat([(x[:, :3] * y[:, :3]).sum(1), y[:, 0] * 2], -1), 1),
    "gathers as pieces": (lambda x, y, i: torch.cat([x[i], y[i] * x[i.flip(0)]], -1), 1),
    "a piece used again": (lambda x, y, i: torch.cat([h := x.exp() + 1, y * 2], 2)[:, :, 3:8] + h, 2),
    "used in between": (lambda x, y, i: (h := x.sin() + 1) * h.cumsum(1) + h, 2),
    "transposed in between": (lambda x, y, i: (h := (x + y)[:, :5] * 2) * h.transpose(1, 2) + 1, 1),
    "layer norm": (lambda x, y, i: functional.layer_norm(x + y, [5], y[0, 0], y[0, 1]) * 2, 1),
    "group norm": (lambda x, y, i: functional.silu(functional.group_norm(x + 9, 2, y[0, :, 0], y[0, :, 1])), 1),
    "messages": (messages, 1),
    "after a scatter": (lambda x, y, i: x.index_add(0, i, y[i] * 2).tanh() * 2, 2),
}


def inputs(rows):
    index = torch.randint(rows, (2 * rows + 1,))
    return [value.to(DEVICE) for value in (torch.randn(rows, 6, 5), torch.randn(rows, 6, 5), index)]


def fused(function):
    return compiled(lambda *values: {"out": function(*values)}, inputs(3), inputs(4), triton=True)


@pytest.mark.parametrize("name", CASES)
def test_against_float64(name):
    function, kernels = CASES[name]
    run, names = fused(function)
    x, y, index = inputs(37)
    exact = function(x.double(), y.double(), index)
    allowed = 2 * (function(x, y, index) - exact).abs().max() + 4 * 2**-23 * exact.abs().max()
    assert (run([x, y, index])["out"] - exact).abs().max() <= allowed
    assert 0 < names.count("triton_kernel") <= kernels, names


@pytest.mark.parametrize("name", ["activations", "softmax", "two widths", "layer norm", "messages", "pieces"])
def test_nan_goes_where_torch_puts_it(name):
    function = CASES[name][0]
    x, y, index = inputs(9)
    x[index[0], 1, 2] = torch.nan
    assert fused(function)[0]([x, y, index])["out"].isnan().equal(function(x, y, index).isnan())


@pytest.mark.parametrize("wrong", [-(2**40), 9])
def test_an_index_off_its_axis_gives_nan(wrong):
    x, y, index = inputs(9)
    index[0] = wrong
    for function in (lambda x, y, i: x.index_select(0, i) * 2, lambda x, y, i: x.index_add(0, i, y[i.clamp(0, 1)] * 2)):
        assert fused(function)[0]([x, y, index])["out"][0].isnan().all()


def test_deterministic_algorithms_get_no_atomics(every_optimization):
    assert "index_add" in fused(messages)[1]


def test_they_compile_without_spills(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    script = Path(__file__).with_name("compile_generated.py")
    lines = subprocess.run([sys.executable, script], check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    assert len(lines) >= 8 and all(line.endswith(" 0 bytes spilled") for line in lines), lines
