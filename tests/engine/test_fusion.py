"""Row programs against the aten ops that they replace."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fuseval.engine.fusion.regions import Kernel
from fuseval.engine.plan import Plan
from fuseval.engine.program import Code, Program
from fuseval.engine.tape import Role, Tape

EDGES, ATOMS = 139, 131
WEIGHT, SPARSE, BIAS = torch.randn(20, 37), torch.randn(20, 37) * (torch.rand(20, 37) < 0.05), torch.randn(20)


def both(function, x, *others):
    """`function` and its gradient, by torch and by row programs that were recorded on other values."""

    def call(x, *others):
        x = x.detach().requires_grad_()
        y = function(x, *others)
        return {"y": y.detach(), "gradient": torch.autograd.grad(y, x, y.detach().sin())[0]}

    example = [torch.rand_like(x), *others]
    tape = Tape([(value, Role.STATE) for value in example])
    with tape.recording():
        outputs = call(*example)
    code = Code(tape, {n: tape.slot(v) for n, v in outputs.items()}, Plan(kernels=True, fused=True), [EDGES, ATOMS])
    got = Program(code, tape.weights, [0.0], x.device).given([])([x, *others], 0.0)
    assert any(isinstance(node.target, Kernel) for node in code.stages[Role.STATE].module.graph.nodes)
    return got, call(x, *others)


STEPS = [
    lambda x: x * BIAS - 2,
    lambda x: (1 - x) / (2 + x * x),
    lambda x: torch.add(x, x.flip(1), alpha=0.5),
    lambda x: F.silu(x) + torch.sigmoid(x) + torch.tanh(x),
    lambda x: F.softplus(x, 2, 3) + F.relu(x),
    lambda x: torch.log1p(torch.exp(-x.abs())),
    lambda x: torch.where(x > 0.3, x, 0.1 * x).clamp(-0.5, 2).masked_fill(x <= -1, 0.25),
    lambda x: (x * x + 1).sqrt() + (x * x + 1).rsqrt() + (x * x + 1) ** -1.5 + x.clamp(-1, 1) ** 5,
    lambda x: F.linear(x @ WEIGHT / 5, SPARSE, BIAS),
    lambda x: x - x.sum(1, keepdim=True) / 20 + x.norm(dim=1)[:, None] / 9,
    lambda x: torch.cat(x.split([3, 17], 1)[::-1], 1),
    lambda x: torch.stack(x.view(-1, 4, 5).unbind(1), 2).flatten(1),
    lambda x: torch.einsum("eij,ejk->eik", x.view(-1, 5, 4), x[:, 2:18].view(-1, 4, 4)).flatten(1) / 4,
    lambda x: (x.view(-1, 4) @ WEIGHT[:4, :4]).view(-1, 20),
    lambda x: (WEIGHT[:, :20] @ x.T).T / 5,
    lambda x: (x.T.contiguous() * 2).T.contiguous(),
    # These mix rows, and have to be left to torch.
    lambda x: x - x.mean(0),
    lambda x: x + (x * 2).roll(1, 0),
    lambda x: torch.cat([(x + 1)[1:], (x + 2)[:1]]),
    lambda x: (x + 1).view(20, -1).T.contiguous() * x,
    lambda x: (x + 1)[0] * x,
]


@pytest.mark.parametrize("step", STEPS)
def test_each_step(step):
    torch.testing.assert_close(*both(lambda x: step(x * 1.5) * 0.7, torch.randn(EDGES, 20)), rtol=2e-5, atol=2e-5)


@given(st.lists(st.sampled_from(STEPS), min_size=3, max_size=6))
def test_message_passing(steps):
    def network(h, source, target):
        for step in steps:
            messages = step(h[source]) * F.embedding(target, h).sigmoid()
            h = torch.sigmoid(step(h.index_add(0, target, messages))) - 0.4
        return h

    torch.manual_seed(0)
    got, expected = both(network, torch.randn(ATOMS, 20), *torch.randint(ATOMS, (2, EDGES)))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("function", [torch.exp, torch.log1p])
def test_the_elementary_functions_to_a_few_ulps(function):
    special = torch.tensor([0, -1, -2, 1e-30, -1e-10, 88.7, 89, 1e38, -200, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([special, torch.linspace(-80, 88, 1378), torch.linspace(-1, 1, 1390)]).view(EDGES, 20)
    got = both(function, x)[0]["y"]
    torch.testing.assert_close(got, function(x.double()).float(), rtol=4e-7, atol=1e-37, equal_nan=True)


def test_an_index_out_of_range_raises():
    index = torch.randint(ATOMS, (EDGES,))
    tape = Tape([(h := torch.randn(ATOMS, 3), Role.STATE), (index, Role.STATE)])
    with tape.recording():
        y = h[index] * 2
    code = Code(tape, {"y": tape.slot(y)}, Plan(kernels=True, fused=True), [EDGES])
    with pytest.raises(IndexError):
        Program(code, {}, [0.0], h.device).given([])([h, index + ATOMS], 0.0)
