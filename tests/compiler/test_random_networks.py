"""Seeded random networks against float64, and the analysis of rows against the rows themselves.

The tests are strict: an error of the compiler, or a program that disagrees with its trace, is not fallen back from.
"""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fuseval.compiler import CompiledCall, Input, Optimizations, Rows, Snapshot

CHANNELS = 8


def convolution(axes, size, **options):
    return getattr(nn, f"Conv{axes}d")(CHANNELS, CHANNELS, size, padding=size // 2, **options)


def spectral(x, modes):
    axes = tuple(range(2, x.dim()))
    spectrum = torch.fft.rfftn(x, dim=axes)
    kept = torch.zeros_like(spectrum)
    kept[..., :modes] = spectrum[..., :modes] * (0.5 + 0.25j)
    return torch.fft.irfftn(kept, x.shape[2:], axes)


def by_points(function):
    return lambda x, *rest: function(x.movedim(1, -1), *rest).movedim(-1, 1)


def attention(x):
    tokens = x.flatten(2).mT.unflatten(2, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(tokens, tokens, tokens).transpose(1, 2).flatten(2).mT.reshape(x.shape)


def written(x):
    out = x * 1
    out[:, ::2] += x[:, 1::2]
    out.transpose(0, 1)[1].mul_(0.5)
    return out.relu_()


def group_norm_by_hand(x):
    groups = x.reshape(len(x), 2, -1)
    return ((groups - groups.mean(2, True)) * (groups.var(2, keepdim=True) + 0.1).rsqrt()).view(x.shape)


# Each makes, from the number of the grid's axes, a module or a function that keeps its input's shape.
ROW_BY_ROW = [
    *(lambda axes, size=size: convolution(axes, size) for size in (1, 3, 5)),
    lambda axes: convolution(axes, 3, padding_mode="replicate"),
    lambda axes: convolution(axes, 3, groups=CHANNELS),
    lambda axes: convolution(axes, 3, groups=2, bias=False),
    lambda axes: nn.GroupNorm(2, CHANNELS, 0.1),
    lambda axes: getattr(nn, f"BatchNorm{axes}d")(CHANNELS).eval(),
    lambda axes: ByPoints(nn.Linear(CHANNELS, CHANNELS)),
    lambda axes: ByPoints(nn.LayerNorm(CHANNELS, 0.1)),
    *(lambda axes, kind=kind: kind() for kind in (nn.GELU, nn.SiLU, nn.ELU, nn.Mish, nn.Softplus, nn.LeakyReLU)),
    *(
        lambda axes, function=function: function
        for function in (
            lambda x: spectral(x, 1),
            lambda x: spectral(x, 2),
            attention,
            written,
            group_norm_by_hand,
            by_points(lambda x: x * (x.square().mean(-1, True) + 0.1).rsqrt()),
            by_points(lambda x: (3 * x).softmax(-1)),
            lambda x: x.softmax(-1) + x.amax(1, True),
            lambda x: x * torch.sigmoid(x.flatten(2).mean(2)).view(*x.shape[:2], *[1] * (x.dim() - 2)),
            lambda x: torch.cat(x.chunk(2, 1)[::-1], 1).roll(1, -1),
            lambda x: (x[:, :4] * F.gelu(x[:, 4:])).repeat_interleave(2, 1),
            lambda x: torch.where(x > 100, 0, x.sin() + x.cos() ** 3),
            lambda x: F.interpolate(F.interpolate(x, scale_factor=2), x.shape[2:], mode="area"),
            lambda x: x.transpose(0, 1).flatten(0, 1).tanh().view(x.transpose(0, 1).shape).transpose(0, 1),
            lambda x: torch.einsum("bc...,bd...->bc...", x, x.tanh()) / CHANNELS,
        )
    ),
]
ACROSS_ROWS = [
    lambda x: x - x.mean(0),
    lambda x: x + x[:1],
    lambda x: x + x[-1],
    lambda x: x.flip(0),
    lambda x: x.roll(1),
    lambda x: x.cumsum(0),
    lambda x: x.softmax(0),
    lambda x: x / x.abs().max(),
    lambda x: x / len(x),
    lambda x: x + (x > 0).all(),
    lambda x: x.sort(0).values,
    lambda x: x.transpose(0, 1).reshape(x.shape),
    lambda x: x.reshape(2, len(x), -1).transpose(0, 1).reshape(x.shape),
    lambda x: x.flatten().view(x.transpose(0, 1).shape).mean(0)[:, None].expand_as(x),
    lambda x: x * torch.arange(len(x)).view(-1, *[1] * (x.dim() - 1)),
    lambda x: x[x.flatten(1)[:, 0].argsort()],
    lambda x: x[torch.zeros(len(x), dtype=torch.int64)],
    lambda x: (x.flatten(1) @ x.flatten(1).T @ x.flatten(1)).view_as(x) / x[0].numel(),
    lambda x: F.pad(x.movedim(0, -1), (1, -1)).movedim(-1, 0),
    lambda x: F.layer_norm(x, x.shape),
    lambda x: F.batch_norm(x, None, None, training=True),
    lambda x: F.avg_pool1d(x.flatten(1).T, 3, 1, 1).T.reshape(x.shape),
    lambda x: F.scaled_dot_product_attention(*[x.flatten(1)[None, None]] * 3).view_as(x),
    lambda x: torch.fft.fft(x, dim=0).real,
    lambda x: torch.cat([x[1:], x[:1]]),
    lambda x: x.index_add(0, torch.zeros(len(x), dtype=torch.int64), x),
    lambda x: x.flatten(1).tril().view_as(x),
]


class ByPoints(nn.Sequential):
    def forward(self, x):
        return by_points(super().forward)(x)


class Network(nn.Module):
    def __init__(self, steps, skips):
        super().__init__()
        self.steps, self.skips = steps, skips
        self.layers = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

    def forward(self, x):
        for step, skip in zip(self.steps, self.skips, strict=True):
            x = step(x) + x if skip else step(x)
        return x


def random_network(seed, extra=()):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    grid = [choose.choice([1, 1, 4, 9, 16][: 6 - axes]) for axes in [choose.randint(1, 3)] for _ in range(axes)]
    steps = [choose.choice(ROW_BY_ROW)(len(grid)) for _ in range(choose.randint(2, 6))]
    steps.insert(choose.randint(0, len(steps)), *extra or [nn.Identity()])
    return Network(steps, [choose.random() < 0.3 for _ in steps]), (CHANNELS, *grid)


def traced(network, shape):
    optimizations = Optimizations(kernels=True, winograd=True)
    call = CompiledCall(lambda x: ([network(x)], None), [Input(rows=Rows("samples"))], Snapshot(network), optimizations)
    call.look([torch.randn(2, *shape)], [[torch.randn(3, *shape)]])
    return call


@pytest.mark.parametrize("seed", range(150))
@torch.no_grad()
def test_against_float64(seed):
    network, shape = random_network(seed)
    call = traced(network, shape)
    x = torch.randn(7, *shape)
    (got,), bound = call(x)
    exact = copy.deepcopy(network).double()(x.double())
    assert (got - exact).norm() <= 2 * (network(x) - exact).norm() + 1e-5 * exact.norm()
    assert bound is call.bound[0] and bound.variant.mixing is None


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mixer", range(len(ACROSS_ROWS)))
@torch.no_grad()
def test_rows_that_affect_each_other_are_never_shown_independent(mixer, seed):
    network, shape = random_network(1000 + 2 * mixer + seed, [ACROSS_ROWS[mixer]])
    call = traced(network, shape)
    x = torch.randn(7, *shape)
    (got,), bound = call(x)
    torch.testing.assert_close(got, network(x), rtol=1e-3, atol=1e-4)
    assert bound.variant.mixing


@torch.no_grad()
def test_an_inverse_transform_along_a_last_axis_of_one():
    layer = convolution(3, 3)
    network = Network([layer, lambda x: spectral(x, 1)], [False, False])
    x = torch.randn(3, CHANNELS, 12, 12, 1)
    torch.testing.assert_close(traced(network, x.shape[1:])(x)[0][0], network(x), rtol=1e-4, atol=1e-5)
