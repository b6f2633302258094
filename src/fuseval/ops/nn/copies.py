"""Copies that change a tensor's layout. Their torch versions are `copy_`, `contiguous`, `reshape` and `cat`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch import cpu_kernels


def copy(out: Tensor, x: Tensor) -> Tensor:
    """For two CPU tensors of one shape and dtype."""
    if x.dtype is not torch.float32 or x.is_neg():
        return out.copy_(x)
    cpu_kernels().copy(out, x, x.shape, out.stride(), x.stride())
    return out


def contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else copy(x.new_empty(x.shape), x)


def repacked(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A reshape that can't be a view."""
    return contiguous(x).view(shape)


def concatenated(parts: Sequence[Tensor], axis: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    out = parts[0].new_empty_strided(shape, strides)
    for place, part in zip(out.split([part.shape[axis] for part in parts], axis), parts, strict=True):
        copy(place, part)
    return out
