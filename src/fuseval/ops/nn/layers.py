"""CPU kernels for the layers that dominate a model call; all in float32, and the matrix products in float64 too.

Their torch versions are the layers themselves. The engine puts these in their place, without the checks of the
public ops: it has seen the shapes and dtypes in a call that torch accepted.

A layer writes rows of channels, one after another. Its last four arguments say what becomes of them:
- `shape` and `strides`: how the result views that memory. So an image, `(B, C, *grid)`, is channels-last.
- `steps` and `operands`: elementwise work, done while the rows are in the cache. A step is three numbers: an
  `Action`, `repeat` and `period`. One that takes an operand pairs row `r` with its row `r // repeat % period`.
"""

import enum
from typing import Sequence  # noqa: UP035 - torch 2.6 infers the schema of a custom op from this spelling only

import torch
from torch import Tensor

from ..dispatch import cpu_kernels

Ints = Sequence[int]

# `leaky_relu` takes its slope as an operand.
Action = enum.IntEnum("Action", "add mul relu leaky_relu silu gelu gelu_tanh tanh sigmoid", start=0)

_STRIP = 16
_POINTS = {1: 1, 3: 6, 5: 8, 7: 8}  # multiplications per tile along an axis with that many taps


def _padded(columns: int) -> int:
    return -(-columns // _STRIP) * _STRIP


def _plain(value: Tensor | None) -> Tensor | None:
    return None if value is None else value.contiguous()


def _dense_rows(value: Tensor) -> Tensor:
    return value if value.stride(-1) == 1 else value.clone(memory_format=torch.contiguous_format)


def _epilogue(steps: Ints, operands: Sequence[Tensor]) -> tuple[Ints, list[Tensor]]:
    return steps, [operand.contiguous() for operand in operands]


def pack(matrix: Tensor) -> Tensor:
    """Lay a `(K, N)` matrix out for `linear`."""
    depth, columns = matrix.shape
    out, matrix = matrix.new_empty(depth * _padded(columns)), matrix if 1 in matrix.stride() else matrix.contiguous()
    cpu_kernels().pack(out, matrix, depth, columns, *matrix.stride())
    return out


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, columns: int,
    shape: Ints, strides: Ints, steps: Ints, operands: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    """`x @ matrix + bias` for `(M, K)` rows."""
    out = x.new_empty_strided(shape, strides)
    cpu_kernels().linear(out, _epilogue(steps, operands), x.contiguous(), packed, _plain(bias), *x.shape, columns)
    return out


def bmm(
    a: Tensor, b: Tensor, bias: Tensor | None, shape: Ints, strides: Ints, steps: Ints, operands: Sequence[Tensor]
) -> Tensor:
    """`a @ b + bias[:, None]` for `(B, M, K)` and `(B, K, N)`."""
    out, a, b = a.new_empty_strided(shape, strides), _dense_rows(a), b if b.stride(1) == 1 else _dense_rows(b)
    cpu_kernels().bmm(
        out, _epilogue(steps, operands), a, b, _plain(bias), (a.stride(), b.stride()), a.shape, b.shape[2]
    )
    return out


def mix_planes(
    x: Tensor, weight: Tensor, bias: Tensor | None, shape: Ints, strides: Ints, steps: Ints, operands: Sequence[Tensor]
) -> Tensor:
    """A convolution with one tap that stays channels-first: each row is a whole plane."""
    return bmm(weight.flatten(1).expand(x.shape[0], -1, -1), x.flatten(2), bias, shape, strides, steps, operands)


def transformed(size: Ints, stride: Ints) -> tuple[int, int]:
    """The taps along the last two axes that go through Winograd's transform: 3, 5 or 7 on a line or a square."""
    (height, width), (down, across) = (1, *size)[-2:], (1, *stride)[-2:]
    if width not in _POINTS or across != 1:
        return 1, 1
    return height if (height, down) == (width, 1) else 1, width


def pack_filters(weight: Tensor, extent: Ints) -> Tensor:
    """Prepare `(outputs, inputs, *size)` weights for `convolution`. `extent` comes from `transformed`."""
    (outputs, inputs), (height, width) = weight.shape[:2], extent
    weight = weight.reshape(outputs, inputs, -1, height * width).transpose(1, 2).contiguous()
    depth = weight.shape[1] * inputs
    out = weight.new_empty(_POINTS[height] * _POINTS[width] * depth * _padded(outputs))
    cpu_kernels().pack_filters(out, weight, depth, outputs, extent)
    return out


def convolution_geometry(grid: Ints, sources: Sequence[Ints], size: Ints, stride: Ints, dilation: Ints) -> list[int]:
    """Describe a convolution over up to three axes.

    `sources` holds, for each position on each padded axis, its position in `grid`, or -1 for a zero. That
    covers every kind of padding, and upsampling too.
    """
    numbers = [*transformed(size, stride), *(1, 1, 1, 1, 1, 0) * (3 - len(grid))]
    for extent, positions, taps, step, gap in zip(grid, sources, size, stride, dilation, strict=True):
        steps, unread = divmod(len(positions) - 1 - (taps - 1) * gap, step)
        numbers += [extent, steps + 1, taps, step, gap, *positions[: len(positions) - unread]]
    return numbers


def convolution(
    x: Tensor, packed: Tensor, bias: Tensor | None, geometry: Tensor, outputs: int,
    shape: Ints, strides: Ints, steps: Ints, operands: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    """`geometry` holds `convolution_geometry` in int64."""
    out, points = x.new_empty_strided(shape, strides), x.movedim(1, -1).contiguous()
    cpu_kernels().convolution(
        out, _epilogue(steps, operands), points, packed, _plain(bias), geometry, *x.shape[:2], outputs
    )
    return out


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, epsilon: float,
    shape: Ints, strides: Ints, steps: Ints, operands: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    out, points, (samples, channels) = x.new_empty_strided(shape, strides), x.movedim(1, -1).contiguous(), x.shape[:2]
    sizes = samples, x.numel() // (samples * channels), channels, groups
    cpu_kernels().group_norm(out, _epilogue(steps, operands), points, _plain(weight), _plain(bias), *sizes, epsilon)
    return out


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, channels: int, epsilon: float,
    shape: Ints, strides: Ints, steps: Ints, operands: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    out, inputs = x.new_empty_strided(shape, strides), (x.contiguous(), _plain(weight), _plain(bias))
    cpu_kernels().layer_norm(out, _epilogue(steps, operands), *inputs, x.numel() // channels, channels, epsilon)
    return out


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float,
    shape: Ints, strides: Ints, steps: Ints, operands: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    """`softmax(scale q kᵀ) v` for `(B, heads, tokens, width)` inputs. The rows run over B, the tokens and the heads."""
    out, inputs = queries.new_empty_strided(shape, strides), list(map(_dense_rows, (queries, keys, values)))
    sizes = [v.stride() for v in inputs], queries.shape, keys.shape[2]
    cpu_kernels().attention(out, _epilogue(steps, operands), inputs, *sizes, scale)
    return out


LAYERS = linear, bmm, mix_planes, convolution, group_norm, layer_norm, attention
