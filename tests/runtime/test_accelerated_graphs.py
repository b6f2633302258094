"""The layers of a graph network inside `accelerated`: sizes that follow from indices, twins, and backward passes."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fuseval import accelerated
from fuseval.compiler import CompiledCall, GuardFailure, Input, Optimizations, Snapshot, Variant
from fuseval.compiler.fusion.regions import RowProgram
from fuseval.compiler.program import Program

pytestmark = pytest.mark.usefixtures("every_optimization")


class Counting(nn.Module):
    """It takes its number of sums from the highest index, and pads them to the number of bonds."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.message = nn.Sequential(nn.Linear(16, 8), nn.LayerNorm(8), nn.SiLU())

    def forward(self, bonds, angles):
        messages = self.message(torch.cat([bonds[angles[:, 0]], bonds[angles[:, 1]]], 1))
        sums = bonds.new_zeros(len(torch.bincount(angles[:, 1])), 8).index_add(0, angles[:, 1], messages)
        missing = len(bonds) - len(sums)
        return bonds + (self.gain * torch.cat([sums, sums.new_ones(missing, 8)]) if missing else -sums)


def inputs(bonds, unused):
    """The last bonds are in no angle."""
    angles = torch.randint(bonds - unused, (2 * bonds + 5, 2))
    angles[bonds] = bonds - unused - 1
    return torch.randn(bonds, 8, requires_grad=True), angles


def with_gradient(model, bonds, angles):
    out = model(bonds, angles)
    return out, torch.autograd.grad(out.sin().sum(), bonds)[0]


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("unused", [(0, 0, 0), (3, 40, 1)])
def test_sizes_that_are_read_off_an_index_are_traced_on_a_few_rows(unused, monkeypatch, counted):
    resumed = counted(Program, "until_the_pause")
    traced, record = [], CompiledCall._record
    monkeypatch.setattr(CompiledCall, "_record", lambda call, x: traced.append(max(map(len, x))) or record(call, x))
    layer = Counting()
    twin = copy.deepcopy(layer)
    with accelerated(layer) as block:
        for given in map(inputs, (5000, 4200, 7001), unused):
            close(with_gradient(layer, *given), with_gradient(twin, *given))
    assert block.explain().sections[0].modules == ["Counting"] and len(resumed) == 3
    assert len(traced) == 4 and max(traced) < 30


def test_a_branch_on_a_difference_of_sizes():
    layer = Counting()
    twin = copy.deepcopy(layer)
    with accelerated(layer):
        for given in map(inputs, (400, 300, 500, 400, 400, 350), (5, 50, 1, 0, 2, 0)):
            close(with_gradient(layer, *given), with_gradient(twin, *given))


def test_an_argument_that_only_looked_like_a_difference():
    class Capped(Counting):
        def forward(self, bonds, angles):
            missing = len(bonds) - len(torch.bincount(angles[:, 1]))
            return super().forward(bonds, angles) * bonds.new_ones(min(missing, 20)).sum()

    layer = Capped()
    twin = copy.deepcopy(layer)
    with torch.no_grad(), accelerated(layer):
        for given in map(inputs, (400,) * 5, (5, 50, 30, 19, 21)):
            close(layer(*given), twin(*given))


def test_layers_that_are_built_alike_are_compiled_once(counted):
    layers = nn.ModuleList([Counting(), Counting(), Counting(), Counting(gain=2.0)])
    layers[2].message.register_forward_hook(lambda module, inputs, out: out.tanh())
    twins = copy.deepcopy(layers)
    built = counted(Variant, "_analysed")
    given = inputs(400, 3)
    with torch.no_grad(), accelerated(layers) as block:
        for layer, twin, total in zip(layers, twins, (1, 1, 2, 3), strict=True):
            close(layer(*given), twin(*given))
            assert len(built) == total
    assert block.explain().sections[0].modules == ["0", "1", "2", "3"]


def test_a_second_backward_pass_with_equal_cotangents_is_free(counted):
    def gradients(model, bonds, angles):
        out = model(bonds, angles)
        cotangent = out.detach().cos()
        found = []
        for factor in (1, 1, 2):
            (gradient,) = torch.autograd.grad(out, bonds, cotangent.mul_(factor), retain_graph=True)
            found.append((gradient.clone(), len(programs)))
            gradient.zero_()
        return zip(*found, strict=True)

    layer = Counting()
    twin = copy.deepcopy(layer)
    programs = counted(RowProgram, "__call__")
    with accelerated(layer):
        for given in map(inputs, (400, 380), (3, 4)):
            got, counts = gradients(layer, *given)
            close(got, next(gradients(twin, *given)))
    assert counts[0] == counts[1] < counts[2]


def test_a_first_call_imports_neither_dynamo_nor_sympy():
    script = """
import sys, torch
from test_accelerated_graphs import Counting, accelerated, inputs, with_gradient
from fuseval.runtime import module_calls
module_calls.Signature.pays = lambda *_: True
layer = Counting()
with accelerated(layer) as block:
    for bonds in (400, 900):
        with_gradient(layer, *inputs(bonds, 3))
assert block.explain().sections[0].modules == ["Counting"]
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


class TwoLists(nn.Linear):
    def __init__(self, rule):
        super().__init__(16, 16)
        self.rule = rule

    def forward(self, a, b):
        return super().forward(self.rule(a, b)).tanh()


def padded(a, b):
    missing = len(a) - len(b)
    return a + (torch.cat([b, b.new_zeros(missing, 16)]) if missing > 0 else b[: len(a)])


@pytest.mark.parametrize(
    "rule",
    [
        padded,
        lambda a, b: b.sin() if len(a) < len(b) else b * a[len(a) - len(b) :],
        lambda a, b: b.sin() if len(b) > 850 else b * a[len(a) - len(b) :] if len(a) > len(b) else b.cos(),
        lambda a, b: a[: 2 * len(b)].sin().sum(0) + b,
    ],
)
def test_python_that_compares_two_sizes(rule):
    model = TwoLists(rule)
    twin = copy.deepcopy(model)
    with torch.no_grad(), accelerated(model):
        for sizes in [(900, 400), (800, 500), (400, 900), (300, 700), (350, 800), (900, 500), (300, 200_000)]:
            given = [torch.randn(size, 16) for size in sizes]
            torch.testing.assert_close(model(*given), twin(*given), rtol=1e-3, atol=1e-3)


def test_a_program_refuses_a_slice_that_passes_the_end():
    def tail(a, b):
        return [(b * a[len(a) - len(b) :]).sin()], None

    def lists(*sizes):
        return [torch.randn(size, 16) for size in sizes]

    call = CompiledCall(tail, [Input()] * 2, Snapshot(), Optimizations(kernels=True, row_fusion=True))
    program = call.look(lists(19, 7), [lists(37, 11)]).program
    with pytest.raises(GuardFailure, match="slice"):
        call.run(program, lists(30, 50), [30, 50, None])


def test_twins_whose_arguments_have_other_roles(monkeypatch):
    monkeypatch.setattr("fuseval.runtime.splitting.LEAST_SPLIT_BYTES", 0)
    monkeypatch.setattr("fuseval.runtime.modules.Twins.first_like", lambda *_: layers[0])
    layers = nn.ModuleList(TwoLists(lambda a, b: a + (b + table).amax(0)) for _ in range(2))
    table = torch.randn(200, 16)
    arguments = [(torch.randn(rows, 16), table.flip(0)) for rows in (250, 200)]
    with torch.no_grad():
        expected = [layer(*given) for layer, given in zip(layers, arguments, strict=True)]
        with accelerated(layers):
            close([layer(*given) for layer, given in zip(layers, arguments, strict=True)], expected)


def test_twins_with_other_settings_keep_their_own_programs(counted):
    blocks = nn.ModuleList(
        nn.Sequential(nn.Conv1d(8, 8, 3, padding=gap, dilation=gap), nn.GELU(), nn.Tanh()) for gap in range(1, 11)
    )
    built = counted(Variant, "_analysed")
    for _ in range(2):
        with torch.no_grad(), accelerated(blocks):
            for block in blocks:
                block(torch.ones(4, 8, 32))
    assert len(built) == len(blocks)


def test_labels_that_are_all_negative():
    model = TwoLists(lambda a, b: a * (b < 0)[:, None])
    with torch.no_grad(), accelerated(model) as block:
        model(torch.randn(9, 16), torch.full((9,), -1))
    assert block.explain().sections[0].modules == ["TwoLists"]


def test_an_argument_keeps_its_class():
    class Logarithm(nn.Parameter):
        pass

    model = TwoLists(lambda a, b: a * (b.exp() if isinstance(b, Logarithm) else b))
    given = torch.randn(9, 16), Logarithm(torch.randn(16))
    with torch.no_grad():
        expected = model(*given)
        with accelerated(model):
            close(model(*given), expected)
