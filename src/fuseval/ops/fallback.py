"""What the ops' torch versions share."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

CACHED = 1 << 18  # values that a CPU takes at a time, so that their float64 copies stay in the cache


def float64_home(device: torch.device) -> torch.device:
    """Where the float64 values that go with `device` are kept."""
    return torch.device("cpu") if device.type == "mps" else device


def wide(values: Tensor) -> Tensor:
    """`values` in float64 or complex128; on the CPU, if their device has no such type."""
    return (values.cpu() if values.is_mps else values).to(torch.complex128 if values.is_complex() else torch.float64)


def pieces(values: Tensor | None, rows: int, axis: int = 0) -> Iterable[Any]:
    """`values.split`, for an argument that may be left out."""
    return itertools.repeat(None) if values is None else values.split(rows, axis)


def sums_by_group(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """Sum `(columns, rows)` values into `(columns, groups)`, in a fixed order."""
    if values.is_cpu:
        return values.new_zeros(len(values), groups).scatter_add_(1, group.expand_as(values), values)
    # On a GPU, scatter_add_ uses atomics.
    return values.new_zeros(groups, len(values)).index_put_((group,), values.T, accumulate=True).T
