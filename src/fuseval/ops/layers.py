"""CPU kernels for the layers that dominate a float32 model call.

Their torch versions are the layers themselves. The engine puts these in their place, without the
checks of the public ops: it has seen the shapes and dtypes in a call that torch accepted.
Images are `(B, C, *grid)` tensors; the kernels work on, and return, channels-last memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch import cpu_kernels

_STRIP = 16
_ACTIVATIONS = {"": 0, "relu": 1, "silu": 2}
_POINTS = {1: 1, 3: 6, 5: 8, 7: 8}  # multiplications per tile along an axis with that many taps


def _padded(columns: int) -> int:
    return -(-columns // _STRIP) * _STRIP


def _plain(value: Tensor | None) -> Tensor | None:
    return None if value is None else value.contiguous()


def pack(matrix: Tensor) -> Tensor:
    """Lay a `(K, N)` matrix out for `linear`."""
    depth, columns = matrix.shape
    out = matrix.new_empty(depth * _padded(columns))
    cpu_kernels().pack(out, matrix, depth, columns, *matrix.stride())
    return out


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, columns: int, activation: str = "", residual: Tensor | None = None
) -> Tensor:
    """Return `activation(x @ matrix + bias) + residual` for `(M, K)` rows; the activation is "", "relu" or "silu"."""
    rows, depth = x.shape
    out, inputs = x.new_empty((rows, columns)), (x.contiguous(), packed, _plain(bias), _plain(residual))
    cpu_kernels().linear(out, *inputs, rows, depth, columns, _ACTIVATIONS[activation])
    return out


def pointwise(x: Tensor, matrix: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution with a filter of one tap, `(outputs, inputs)`, in the layout that `x` has."""
    columns, points = len(matrix), x.movedim(1, -1)
    if not points.is_contiguous():
        out = torch.bmm(matrix.expand(len(x), -1, -1), x.flatten(2))
        return (out if bias is None else out.add_(bias[:, None])).view(len(x), columns, *x.shape[2:])
    return linear(points.reshape(-1, x.shape[1]), packed, bias, columns).view(*points.shape[:-1], -1).movedim(-1, 1)


def takes_filter(size: Sequence[int]) -> bool:
    """Whether `convolution` has a filter of this size: 3, 5 or 7 taps on a line or a square."""
    return len(size) <= 2 and size[-1] in (3, 5, 7) and size[0] in (1, size[-1])


def pack_filters(weight: Tensor) -> Tensor:
    """Transform `(outputs, inputs, *filter)` weights for `convolution`."""
    outputs, inputs, *size = weight.shape
    height, width = (1, *size)[-2:]
    out = weight.new_empty(_POINTS[height] * _POINTS[width] * inputs * _padded(outputs))
    cpu_kernels().pack_filters(out, weight.contiguous(), inputs, outputs, (height, width))
    return out


def channels_last(x: Tensor) -> Tensor:
    """`x` with the channel as its fastest axis in memory."""
    if x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    if x.dim() == 3 and x.stride() == (x.shape[1] * x.shape[2], 1, x.shape[1]):
        return x
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _image(like: Tensor, shape: Sequence[int]) -> Tensor:
    strides = [shape[1]]
    for extent in shape[:1:-1]:
        strides.insert(0, strides[0] * extent)
    strides.insert(1, 1)
    return like.new_empty_strided(shape, strides)


def convolution(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    size: Sequence[int],
    padding: Sequence[int],
    residual: Tensor | None = None,
) -> Tensor:
    """Convolve with stride 1 and zero padding, by Winograd's method, and add `residual`.

    `shape` is the result's and `size` the filter's.
    """
    out = _image(x, shape)
    extents = (1, *x.shape[2:])[-2:], (1, *size)[-2:], (0, *padding)[-2:]
    added = None if residual is None else channels_last(residual)
    cpu_kernels().convolution(out, channels_last(x), packed, _plain(bias), added, *x.shape[:2], shape[1], *extents)
    return out


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    epsilon: float,
    offset: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    """Return `group_norm(x + offset)`, or its SiLU. `offset` holds a value per sample and channel."""
    out, (samples, channels) = _image(x, x.shape), x.shape[:2]
    sizes = samples, x.numel() // (samples * channels), channels, groups
    cpu_kernels().group_norm(out, channels_last(x), _plain(offset), _plain(weight), _plain(bias), *sizes, epsilon, silu)
    return out


# What each kernel returns, for a compiler that sees only shapes.
FAKES: dict[Any, Callable[..., Tensor]] = {
    linear: lambda x, packed, bias, columns, *_: x.new_empty(len(x), columns),
    convolution: lambda x, packed, bias, shape, *_: _image(x, shape),
    group_norm: lambda x, *_: _image(x, x.shape),
}
