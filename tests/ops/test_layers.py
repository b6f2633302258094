"""The layer kernels against torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fuseval.ops import layers

sizes = st.integers(1, 70)


def distance(got, expected):
    assert got.shape == expected.shape
    return float((got - expected).norm() / expected.norm().clamp(min=expected.numel() ** 0.5))


@given(st.integers(1, 200), sizes, st.integers(1, 150), st.booleans())
def test_linear(rows, depth, columns, biased):
    x, weight, bias = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
    got = layers.linear(x, layers.pack(weight.T), bias if biased else None, columns)
    assert distance(got, F.linear(x.double(), weight.double(), bias.double() * biased)) < 4e-7


@pytest.mark.parametrize("size", [(3,), (5,), (7,), (3, 3), (5, 5), (7, 7), (1, 5)])
@given(st.integers(1, 3), sizes, sizes, st.tuples(st.integers(7, 26), st.integers(7, 26)), st.integers(0, 4))
def test_convolution(size, samples, inputs, outputs, grid, padding):
    x, weight = torch.randn(samples, inputs, *grid[: len(size)]), torch.randn(outputs, inputs, *size)
    weight /= weight[0].numel() ** 0.5
    bias, convolve = torch.randn(outputs), F.conv1d if len(size) == 1 else F.conv2d
    expected = convolve(x.double(), weight.double(), bias.double(), padding=padding)
    residual = torch.randn(expected.shape) if samples > 1 else None
    packed = layers.pack_filters(weight)
    got = layers.convolution(x, packed, bias, expected.shape, size, [padding] * len(size), residual)
    assert distance(got, expected if residual is None else expected + residual) < 1e-5


@pytest.mark.parametrize("silu", [False, True])
@given(st.integers(1, 9), st.integers(1, 9), st.lists(st.integers(2, 12), min_size=1, max_size=3))
def test_group_norm(silu, groups, members, grid):
    channels = groups * members
    x, offset = torch.randn(3, channels, *grid) + 100, torch.randn(3, channels, *[1] * len(grid))
    weight, bias = 30 * torch.randn(channels), torch.randn(channels)

    def in_torch(dtype):
        out = F.group_norm(x.to(dtype) + offset, groups, weight.to(dtype), bias.to(dtype), 1e-5)
        return F.silu(out) if silu else out

    got, expected = layers.group_norm(x, weight, bias, groups, 1e-5, offset, silu), in_torch(torch.float64)
    assert distance(got, expected) < 2 * distance(in_torch(torch.float32), expected) + 1e-5


def test_the_fused_silu_is_accurate_and_keeps_nan():
    values = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([torch.nan, 1e30, -1e30, torch.inf])])
    x = torch.zeros(1, len(values), 1)
    got = layers.group_norm(x, None, values, 1, 1e-5, silu=True).flatten()
    torch.testing.assert_close(got, F.silu(values.double()).float(), rtol=4e-7, atol=1e-7, equal_nan=True)
