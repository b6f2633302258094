"""CPU kernels for the layers that dominate a model call; all in float32, and the matrix products in float64 too.

Their torch versions are the layers themselves. The compiler puts these in their place, without the checks of the
public ops: it has seen the shapes and dtypes in a call that torch accepted.

A layer writes rows of channels, one after another. Its first argument, a `Result`, says what becomes of them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch import cpu_kernels
from .copies import contiguous

Ints = Sequence[int]
# The shape and the strides with which the result views that memory, so that an image can be channels-last; and the
# code and the contiguous operands of an epilogue, or None and nothing.
Result = tuple[Ints, Ints, Tensor | None, Sequence[Tensor]]

_STRIP = 16
_POINTS = {1: 1, 3: 6, 5: 8, 7: 8}  # multiplications per tile along an axis with that many taps


def _padded(columns: int) -> int:
    return -(-columns // _STRIP) * _STRIP


def _plain(value: Tensor | None) -> Tensor | None:
    return None if value is None else value.contiguous()


def _packable(matrices: Tensor) -> Tensor:
    """With a stride of one along their rows or their columns."""
    *_, rows, columns = matrices.shape
    dense = (matrices.stride(-1) == 1 and columns > 1) or (matrices.stride(-2) == 1 and rows > 1)
    return matrices if dense else matrices.clone(memory_format=torch.contiguous_format)


def dense(shape: Ints) -> Result:
    """For a contiguous result with no epilogue."""
    return shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], None, ()


def _start(result: Result, like: Tensor) -> tuple[Tensor, tuple[Tensor | None, list[Tensor]]]:
    """The memory to write, and the epilogue as the kernels take it."""
    shape, strides, code, operands = result
    return like.new_empty_strided(shape, strides), (code, list(map(contiguous, operands)))


def pointwise(result: Result, channels: int) -> Tensor:
    """An epilogue with no layer before it."""
    out, epilogue = _start(result, result[3][0])
    cpu_kernels().pointwise(out, epilogue, out.numel() // channels, channels)
    return out


def pack(matrix: Tensor) -> Tensor:
    """Lay a `(K, N)` matrix out for `linear`."""
    depth, columns = matrix.shape
    out = matrix.new_empty(depth * _padded(columns))
    matrix = _packable(matrix)
    cpu_kernels().pack(out, matrix, depth, columns, *matrix.stride())
    return out


def paired(packed: Tensor, depth: int) -> Tensor:
    """A packed matrix in bfloat16, with which `linear` rounds its input too. It needs `multiplies_bfloat16`."""
    strips = torch.nn.functional.pad(packed.view(-1, depth, _STRIP).bfloat16(), (0, 0, 0, depth % 2))
    return strips.unflatten(1, (-1, 2)).mT.flatten()


def linear(result: Result, x: Tensor, packed: Tensor, bias: Tensor | None, columns: int) -> Tensor:
    """`x @ matrix + bias` for `(M, K)` rows."""
    out, epilogue = _start(result, x)
    cpu_kernels().linear(out, epilogue, contiguous(x), packed, _plain(bias), *x.shape, columns, packed.dtype != x.dtype)
    return out


def bmm(result: Result, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """`a @ b + bias[:, None]` for `(..., M, K)` and `(..., K, N)`, with one or two batch axes."""
    out, epilogue = _start(result, a)
    b = _packable(b)
    if a.dim() == 3:
        a = a[None]
        b = b[None]
    cpu_kernels().bmm(out, epilogue, a, b, _plain(bias), (a.stride(), b.stride()), a.shape, b.shape[3])
    return out


def mix_planes(result: Result, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution with one tap that stays channels-first: each row is a whole plane."""
    return bmm(result, weight.flatten(1).expand(x.shape[0], -1, -1), x.flatten(2), bias)


def along(x: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Multiply each line of `x` along an axis by a `(new length, length)` matrix. The layout in memory stays."""
    order = sorted(range(x.dim()), key=x.stride, reverse=True)
    x = contiguous(x.permute(order))
    at = order.index(axis % x.dim())
    lines = x.view(math.prod(x.shape[:at]), x.shape[at], math.prod(x.shape[at + 1 :]))
    result = dense([*x.shape[:at], len(matrix), *x.shape[at + 1 :]])
    if lines.shape[2] == 1:
        out = bmm(result, lines.permute(2, 0, 1), matrix.T[None], None)
    else:
        out = mix_planes(result, lines, matrix, None)
    return out.permute(sorted(range(x.dim()), key=order.__getitem__))


def transformed(size: Ints, stride: Ints, grid: Ints) -> tuple[int, int]:
    """The taps along the last two axes that go through Winograd's transform: 3, 5 or 7 on a line or a square.

    None do if the result's `grid` is so small that a tile takes as many multiplications as all its taps.
    """
    (height, width), (down, across) = (1, *size)[-2:], (1, *stride)[-2:]
    if width not in _POINTS or across != 1 or width * grid[-1] <= _POINTS[width]:
        return 1, 1
    return height if (height, down) == (width, 1) else 1, width


def pack_filters(weight: Tensor, extent: Ints) -> Tensor:
    """Prepare `(outputs, inputs, *size)` weights for `convolution`. `extent` is `transformed`, or (1, 1)."""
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
    numbers = [1, 1, 1, 1, 1, 0] * (3 - len(grid))
    for extent, positions, taps, step, gap in zip(grid, sources, size, stride, dilation, strict=True):
        steps, unread = divmod(len(positions) - 1 - (taps - 1) * gap, step)
        numbers += [extent, steps + 1, taps, step, gap, *positions[: len(positions) - unread]]
    return numbers


def convolution(
    result: Result, x: Tensor, packed: Tensor, bias: Tensor | None, geometry: Tensor, outputs: int
) -> Tensor:
    """`geometry` holds, in int64, the extent that the filters were packed for and then `convolution_geometry`."""
    out, epilogue = _start(result, x)
    points = contiguous(x.movedim(1, -1))
    cpu_kernels().convolution(out, epilogue, points, packed, _plain(bias), geometry, *x.shape[:2], outputs)
    return out


def depthwise(result: Result, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Tensor) -> Tensor:
    """A convolution with a `(taps, channels)` filter for each channel. `geometry` is `convolution_geometry`."""
    out, epilogue = _start(result, x)
    cpu_kernels().depthwise(out, epilogue, contiguous(x.movedim(1, -1)), weight, _plain(bias), geometry, *x.shape[:2])
    return out


def moments(x: Tensor, points: int, groups: int, members: int) -> tuple[Tensor, Tensor]:
    """The mean and the variance of `x`, read as `(samples, points, groups, members)`, for each sample and group."""
    channels = groups * members
    samples = x.numel() // (points * channels)
    mean, variance = x.new_empty(2, samples, channels)
    cpu_kernels().moments(mean, variance, contiguous(x), samples, points, channels, members)
    return mean[:, ::members], variance[:, ::members]


def group_norm(
    result: Result, x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, epsilon: float
) -> Tensor:
    out, epilogue = _start(result, x)
    samples, channels, *grid = x.shape
    points = contiguous(x.movedim(1, -1))
    sizes = samples, math.prod(grid), channels, groups
    cpu_kernels().group_norm(out, epilogue, points, _plain(weight), _plain(bias), *sizes, epsilon)
    return out


def layer_norm(
    result: Result, x: Tensor, weight: Tensor | None, bias: Tensor | None, channels: int, epsilon: float
) -> Tensor:
    out, epilogue = _start(result, x)
    inputs = contiguous(x), _plain(weight), _plain(bias)
    cpu_kernels().layer_norm(out, epilogue, *inputs, x.numel() // channels, channels, epsilon)
    return out


def attention(
    result: Result, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float, nothing: float
) -> Tensor:
    """`softmax(scale q kᵀ + bias) v` for `(B, heads, tokens, width)` inputs; `nothing` where all keys are masked.

    The rows run over B, the tokens and the heads.
    """
    out, epilogue = _start(result, queries)
    count, width = values.shape[2:]
    if bias is not None:
        bias = _packable(bias.expand(*bias.shape[:-2], -1, count)).expand(*queries.shape[:3], count)
    inputs = _packable(queries), keys, values, bias
    strides = [(0, 0, 0, 0) if value is None else value.stride() for value in inputs]
    cpu_kernels().attention(out, epilogue, inputs, strides, queries.shape, count, width, scale, nothing)
    return out


LAYERS = linear, bmm, mix_planes, convolution, depthwise, group_norm, layer_norm, attention
