"""Row programs against the aten ops that they replace."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from toys import compiled

from fuseval.compiler.fusion.registers import Space

EDGES, ATOMS = 139, 131
WEIGHT, SPARSE, BIAS = torch.randn(20, 37), torch.randn(20, 37) * (torch.rand(20, 37) < 0.05), torch.randn(20)
WIDE = torch.randn(20, 1100) * (torch.rand(20, 1100) < 0.2)  # more than one panel


def fused(function, inputs):
    """Trace it on a few rows of these inputs, twice."""

    def few(counts):
        return [v[: counts[len(v)]] % counts[ATOMS] if v.dtype == torch.int64 else v[: counts[len(v)]] for v in inputs]

    return compiled(function, few({EDGES: 7, ATOMS: 5}), few({EDGES: 22, ATOMS: 9}), kernels=True, row_fusion=True)


def both(function, x, *others):
    """`function` and its gradient, by torch and by row programs that were recorded on other values."""

    def call(x, *others):
        x = x.detach().requires_grad_()
        y = function(x, *others)
        return {"y": y.detach(), "gradient": torch.autograd.grad(y, x, y.detach().sin())[0]}

    replay, names = fused(call, [torch.rand_like(x), *others])
    assert "row_program" in names
    return replay([x, *others]), call(x, *others)


STEPS = [
    lambda x: x * BIAS - 2,
    lambda x: (1 - x) / (2 + x * x),
    lambda x: torch.add(x, x.flip(1), alpha=0.5),
    lambda x: F.silu(x) + torch.sigmoid(x) + torch.tanh(x),
    lambda x: F.softplus(x, 2, 3) + F.relu(x),
    lambda x: torch.log1p(torch.exp(-x.abs())),
    lambda x: torch.where(x > 0.3, x, 0.1 * x).clamp(-0.5, 2).masked_fill(x <= -1, 0.25),
    lambda x: (x * x + 1).sqrt() + (x * x + 1).rsqrt() + (x * x + 1) ** -1.5 + x.clamp(-1, 1) ** 5,
    lambda x: F.linear(x @ WEIGHT.to(x) / 5, SPARSE.to(x), BIAS.to(x)),
    lambda x: x - x.sum(1, keepdim=True) / 20 + x.norm(dim=1)[:, None] / 9,
    lambda x: torch.cat(x.split([3, 17], 1)[::-1], 1),
    lambda x: torch.stack(x.view(-1, 4, 5).unbind(1), 2).flatten(1),
    lambda x: torch.einsum("eij,ejk->eik", x.view(-1, 5, 4), x[:, 2:18].view(-1, 4, 4)).flatten(1) / 4,
    lambda x: (x.view(-1, 4) @ WEIGHT[:4, :4].to(x)).view(-1, 20),
    lambda x: (WEIGHT[:, :20].to(x) @ x.T).T / 5,
    lambda x: torch.einsum("egi,gij->egj", x.view(-1, 4, 5), SPARSE[:, :5].view(4, 5, 5).to(x)).flatten(1) + x,
    lambda x: torch.einsum("gij,egj->egi", WEIGHT[:, :5].view(4, 5, 5).to(x), x.view(-1, 4, 5)).flatten(1) / 3,
    lambda x: (x.view(-1, 4, 5, 1) * SPARSE[:, :5].view(4, 5, 5).to(x)).sum(2).flatten(1) + x,
    lambda x: (WEIGHT[:, :20].view(4, 5, 4, 5).to(x) * x.view(-1, 1, 5, 4, 1)).sum((2, -2), True).flatten(1) / 5,
    lambda x: (x.view(-1, 5, 1, 4).expand(-1, 5, 4, 4) * WEIGHT[:4, :4].to(x)).sum(3).flatten(1) / 2,
    lambda x: (x[:, :, None] * WEIGHT[0, :20].to(x)).sum(1) / 5,
    lambda x: (x @ WIDE.to(x)).tanh() @ WIDE.T.to(x) / 300,
    lambda x: (WIDE.T.to(x) @ x.T).T[:, 1020:1040] / 3,
    lambda x: (x.T.contiguous() * 2).T.contiguous(),
    lambda x: (x * 2).view(-1, 4, 5).permute(2, 0, 1).contiguous().cumsum(2).transpose(0, 1).flatten(1) / 2,
    lambda x: (x * 2).T.contiguous().cumsum(0).T / 5 + x,
    # These mix rows, and have to be left to torch.
    lambda x: x - x.mean(0),
    lambda x: x + (x * 2).roll(1, 0),
    lambda x: torch.cat([(x + 1)[1:], (x + 2)[:1]]),
    lambda x: (x + 1).view(20, -1).T.contiguous() * x,
    lambda x: (x + 1)[0] * x,
    lambda x: (x + 1)[2:].mean(0) * x,
    lambda x: (x + 1)[1::2].mean(0) * x,
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("step", STEPS)
def test_each_step(step, dtype, tolerance):
    got, expected = both(lambda x: step(x * 1.5) * 0.7, torch.randn(EDGES, 20, dtype=dtype))
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def test_a_product_for_each_channel_stays_in_the_program():
    """As MACE's symmetric contraction, with its 98,304 values for each atom."""
    weights = torch.randn(128, 16, 768, dtype=torch.float64) * (torch.rand(16, 768) < 0.1)

    def contraction(x):
        return {"y": torch.einsum("acjk,ack->acj", torch.einsum("aci,cij->acj", x, weights).view(-1, 128, 48, 16), x)}

    x = torch.randn(ATOMS, 128, 16, dtype=torch.float64)
    replay, names = fused(contraction, [x])
    torch.testing.assert_close(replay([x]), contraction(x))
    assert names.count("row_program") == 1 and "bmm" not in names


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("weights", [SPARSE, WEIGHT], ids=["sparse", "dense"])
def test_a_skipped_zero_hides_no_nan(value, weights):
    weights = weights.index_fill(0, torch.tensor(3), 0)
    x = torch.randn(EDGES, 20)
    replay = fused(lambda x: {"y": (x * 2) @ weights}, [x])[0]
    x[5, 3] = value
    torch.testing.assert_close(replay([x])["y"], (x * 2) @ weights, equal_nan=True)


def test_both_precisions_are_fused():
    def mixed(x):
        return {"y": ((x * x + 1).sqrt().float().tanh() * 2).double().exp() - x}

    x = torch.randn(EDGES, 20, dtype=torch.float64)
    replay, names = fused(mixed, [x])
    torch.testing.assert_close(replay([x]), mixed(x), rtol=1e-5, atol=1e-5)
    assert {"sqrt", "tanh", "exp"}.isdisjoint(names)


def test_a_program_writes_a_transposed_copy_itself():
    x = torch.randn(EDGES, 4, 5)
    replay, names = fused(lambda x: {"y": (x * 2).permute(2, 0, 1).reshape(-1, 4)}, [x])
    assert torch.equal(replay([x])["y"], (x * 2).permute(2, 0, 1).reshape(-1, 4)) and "permute" not in names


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
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_elementary_functions_to_a_few_ulps(function, dtype):
    info = torch.finfo(dtype)
    top = math.log(info.max)
    special = [0, -1, -2, 1e-30, -1e-10, top - 0.01, top + 0.3, 1e38, -2 * top, torch.inf, -torch.inf, torch.nan]
    ranges = [torch.linspace(*ends, 1384, dtype=dtype) for ends in [(-top, top - 1), (-1, 1)]]
    x = torch.cat([torch.tensor(special, dtype=dtype), *ranges]).view(EDGES, 20)
    got, expected = both(function, x)[0]["y"], function(x.double()).to(dtype)
    torch.testing.assert_close(got, expected, rtol=3 * info.eps, atol=5 * info.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("order", ["ije", "eij", "iej", "i", "iee"])
def test_rows_are_multiplied_before_a_gather_and_after_a_scatter(order, dtype, monkeypatch):
    layers = [torch.nn.Linear(32 * len(order), 40, bias=bias, dtype=dtype).requires_grad_(False) for bias in (0, 1)]

    def network(h, source, target, e):
        pieces = {"i": h[source], "j": h.index_select(0, target), "e": e * h[target, :1]}
        x = torch.cat([pieces[name] for name in order], 1)
        return torch.zeros(len(h), 40, dtype=dtype).index_add(0, target, layers[0](x) * layers[1](x).sigmoid())

    products = []  # the space and the depth of each
    product = Space.product
    monkeypatch.setattr(
        Space, "product", lambda *args: products.append((args[0].symbol, args[1].shape[2])) or product(*args)
    )
    h, e = (torch.randn(rows, 32, dtype=dtype) for rows in (ATOMS, EDGES))
    got, expected = both(network, h, *torch.randint(ATOMS, (2, EDGES)), e)
    torch.testing.assert_close(got, expected, rtol=300 * torch.finfo(dtype).eps, atol=300 * torch.finfo(dtype).eps)
    on_edges = [depth for symbol, depth in products if symbol == 1]
    assert sum(on_edges) == (2 * 32 + 80) * order.count("e")


def test_scatters_that_are_added_up_share_a_program():
    def network(h, source, target):
        first = torch.zeros_like(h).index_add(0, target, h[source].sin()) + h
        return {"y": first + torch.zeros_like(h).index_add(0, source, h[target].cos())}

    inputs = [torch.randn(ATOMS, 20), *torch.randint(ATOMS, (2, EDGES))]
    replay, names = fused(network, inputs)
    torch.testing.assert_close(replay(inputs), network(*inputs))
    assert names.count("row_program") == 2  # one on the edges, and one on the atoms


def test_an_index_out_of_range_raises():
    h, index = torch.randn(ATOMS, 3), torch.randint(ATOMS, (EDGES,))
    replay = fused(lambda h, index: {"y": h[index] * 2}, [h, index])[0]
    with pytest.raises(IndexError):
        replay([h, index + ATOMS])


def test_a_layer_norm_and_its_gradient_stay_in_the_program():
    def call(x):
        x = x.detach().requires_grad_()
        y = F.layer_norm(x * 2, [20], BIAS, BIAS).sin()
        return {"y": y.detach(), "gradient": torch.autograd.grad(y.sum(), x)[0]}

    x = torch.randn(EDGES, 20)
    replay, names = fused(call, [x])
    torch.testing.assert_close(replay([x]), call(x), rtol=2e-5, atol=2e-5)
    assert names.count("row_program") == 1 and "native_layer_norm" not in names


def test_the_gradient_through_two_lists_that_are_joined():
    """As when each atom gets an edge to itself."""

    def call(edges, atoms):
        edges, atoms = (x.detach().requires_grad_() for x in (edges, atoms))
        y = torch.cat([edges.sin(), atoms.cos()]).tanh()
        first, second = y.split([len(edges), len(atoms)])
        gradients = torch.autograd.grad(first.sum() + second.square().sum() + y[len(edges) :].sum(), [edges, atoms])
        return dict(zip("ab", gradients, strict=True))

    inputs = [torch.randn(EDGES, 20), torch.randn(ATOMS, 20)]
    torch.testing.assert_close(fused(call, inputs)[0](inputs), call(*inputs))
