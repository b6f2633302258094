"""Each row of the table of formulas against float64, as an epilogue and in a row program."""

import pytest
import torch
import torch.nn.functional as F
from toys import compiled

from fuseval.compiler.formulas import FORMULAS

aten = torch.ops.aten


def gradient(function):
    def call(x, y):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x), x, y)[0]

    return call


def unary(function, positive=False):
    return lambda x, y: function(x.abs() + 0.1 if positive else x)


# By the row's name, a call that comes to its op. `x` and `y` are within ±9.
CALLS = {
    "_to_copy": lambda x, y: (x > y).to(x.dtype),
    "add": lambda x, y: torch.add(x, y, alpha=3),
    "sub": lambda x, y: torch.sub(x, y, alpha=3),
    "rsub": lambda x, y: 2 - x,
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "lerp": lambda x, y: x.lerp(y, 0.25).lerp(x, 0.75).lerp(y, y / 6),
    "pow": lambda x, y: (x.abs() + 0.1) ** (y / 9) + x**3 + (x * x + 1) ** -1.5,
    "acos": lambda x, y: (x / 9.1).acos(),
    **{name: getattr(torch, name) for name in ("mul", "div", "maximum", "minimum", "gt", "ge", "lt", "le")},
    **{name: unary(getattr(torch, name)) for name in ("neg", "abs", "sgn", "exp", "expm1", "sin", "cos")},
    **{name: unary(getattr(torch, name), True) for name in ("reciprocal", "rsqrt", "sqrt", "log", "log1p")},
    "eq": lambda x, y: x.relu() == y.relu(),
    "ne": lambda x, y: x.relu() != y.relu(),
    "logical_not": lambda x, y: (x > y).logical_not(),
    "logical_and": lambda x, y: (x > 0).logical_and(y > 0),
    "where": lambda x, y: torch.where(x > 1, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 1, 4),
    "clamp": lambda x, y: x.clamp(-1, 2),
    "clamp_min": lambda x, y: x.clamp_min(1),
    "clamp_max": lambda x, y: x.clamp_max(1),
    **{name: unary(getattr(F, name)) for name in ("tanh", "sigmoid", "silu", "relu", "leaky_relu", "hardtanh")},
    **{name: unary(getattr(F, name)) for name in ("softshrink", "hardsigmoid", "hardswish", "mish", "elu")},
    "_prelu_kernel": lambda x, y: F.prelu(x, torch.tensor([0.25], dtype=x.dtype)),
    "gelu": lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh"),
    "softplus": lambda x, y: F.softplus(x, 2, 5),
    "threshold": lambda x, y: F.threshold(x, 1, -2),
    "celu": lambda x, y: F.celu(x, 2),
    "threshold_backward": gradient(F.relu),
    **{f"{n}_backward": gradient(getattr(F, n)) for n in ("leaky_relu", "sigmoid", "tanh", "gelu", "elu")},
    "softplus_backward": gradient(F.softplus),
    **{n: lambda x, y, n=n: getattr(x, n)(1, keepdim=True) * y for n in ("sum", "mean", "amax", "var", "std")},
    "linalg_vector_norm": lambda x, y: x.norm(dim=1, keepdim=True) * y,
    "_softmax": lambda x, y: x.softmax(1),
    "_safe_softmax": lambda x, y: aten._safe_softmax(x.masked_fill(y[:, :1] > 0, -torch.inf), 1),
    "_softmax_backward_data": gradient(lambda x: x.softmax(1)),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("kernel", ["pointwise", "row_program"])
def test_a_formula(name, kernel):
    def function(x, y):
        return {"y": CALLS[name](x, y) * y}

    inputs = list(18 * torch.rand(2, 70, 21) - 9)
    few, more = ([values[:rows] for values in inputs] for rows in (2, 3))
    assert name in compiled(function, few, more)[1]
    call, names = compiled(function, few, more, kernels=True, row_fusion=kernel == "row_program")
    assert kernel in names and name not in names
    expected = function(*(values.double() for values in inputs))["y"]
    allowed = 2 * (function(*inputs)["y"] - expected).abs().max() + 1e-6 * expected.abs().mean()
    torch.testing.assert_close(call(inputs)["y"].double(), expected, rtol=1e-6, atol=allowed)


@pytest.mark.parametrize(
    "function", [torch.sin, torch.cos, torch.exp, torch.log, lambda x: x**x, torch.sigmoid, F.silu, torch.tanh]
)
def test_primitives_far_from_zero_and_on_special_values(function):
    special = [0, -0.0, 1e-40, -1, 1023.9, 1e6, -1e30, 88.7, -80, torch.inf, -torch.inf, torch.nan]
    x = torch.cat([torch.tensor(special), torch.logspace(-30, 1, 100)]).view(-1, 16)
    call, names = compiled(lambda x: {"y": -function(x)}, [torch.rand_like(x)], kernels=True)
    assert names == ["pointwise"]
    torch.testing.assert_close(call([x])["y"], -function(x.double()).float(), rtol=3e-6, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("function", [torch.sigmoid, F.silu, torch.tanh])
def test_the_logistic_functions_to_a_few_ulps(function):
    x = torch.linspace(-20, 20, 1 << 16).view(-1, 16)
    call = compiled(lambda x: {"y": -function(x)}, [torch.rand_like(x)], kernels=True)[0]
    torch.testing.assert_close(call([x])["y"].double(), -function(x.double()), rtol=4 * torch.finfo().eps, atol=0)


def test_lerp_gives_its_ends_exactly() -> None:
    x = torch.randn(4, 16) * 1e6
    end = torch.randn(4, 16)
    weight = torch.randint(2, (4, 16)).float()
    call, names = compiled(lambda x, end, weight: {"y": -x.lerp(end, weight)}, [x, end, weight], kernels=True)
    assert names == ["pointwise"]
    assert torch.equal(call([x, end, weight])["y"], -torch.where(weight == 1, end, x))
