"""Faster kernels for a model that can't be traced, swapped in op by op as it runs."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops import layers
from .internals import kernels_on_this_thread
from .watch import aten

_LEAST_ROWS = 48  # fewer don't repay packing the matrix


def swapped() -> contextlib.AbstractContextManager[None]:
    return kernels_on_this_thread(_kernels)


def _kernels() -> Mapping[Any, Callable[..., Tensor | None]]:
    return {aten.mm.default: _mm, aten.addmm.default: _addmm, aten.index.Tensor: _gather, aten._index_put_impl_.default: _scatter}


def _mm(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if x.dim() != 2 or matrix.dim() != 2 or x.shape[0] < _LEAST_ROWS or x.shape[1] != matrix.shape[0]:
        return None
    if not layers.takes(x, matrix, bias) or (bias is not None and bias.shape != matrix.shape[1:]):
        return None
    return layers.linear(x, layers.pack(matrix), bias, matrix.shape[1])


def _addmm(bias: Tensor, x: Tensor, matrix: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    return _mm(x, matrix, bias) if beta == alpha == 1 else None


def _picks_rows(x: Tensor, indices: list[Any]) -> bool:
    index = indices[0] if len(indices) == 1 else None
    return x.dim() > 1 and index is not None and index.dim() == 1 and index.dtype == torch.int64 and index.is_cpu


def _gather(x: Tensor, indices: list[Any]) -> Tensor | None:
    if _picks_rows(x, indices):
        with contextlib.suppress(IndexError, RuntimeError):  # it takes no negative index
            return x.index_select(0, indices[0])
    return None


def _scatter(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor | None:
    if not (accumulate and _picks_rows(x, indices) and values.shape == (*indices[0].shape, *x.shape[1:])):
        return None
    return x.index_add_(0, indices[0], values) if values.numel() and indices[0].min() >= 0 else None
