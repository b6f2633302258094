"""What has to hold before a tensor's address is handed to a kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def dense(
    name: str,
    value: Tensor,
    shape: Sequence[int] | None = None,
    beside: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `value` detached and contiguous, if it has `shape`, `dtype` and the device of `beside`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}.")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {tuple(shape)}.")
    if beside is not None and not (value.is_cpu and beside.is_cpu) and value.device != beside.device:
        raise ValueError(f"{name} is on {value.device}; expected {beside.device}, like the other inputs.")
    if value.dtype.is_complex if dtype is None else value.dtype != dtype:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {dtype or 'real numbers'}.")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} has layout {value.layout}; pass a dense tensor.")
    if value.requires_grad:
        value = value.detach()
    return (value.resolve_neg() if value.is_neg() else value).contiguous()


def optional(name: str, value: Tensor | None, *expected: Any) -> Tensor | None:
    """`dense`, for an argument that may be left out."""
    return None if value is None else dense(name, value, *expected)


def float64_map(name: str, values: Tensor | None, size: int, beside: Tensor) -> Tensor | None:
    """Check a `(size,)` float64 table. A device without float64 leaves it on the CPU."""
    return optional(name, values, (size,), None if beside.is_mps else beside, torch.float64)


def point_step(fields: Tensor, channels: int) -> int:
    """The distance in memory between neighbouring points of what `ensemble_of` returned."""
    return 1 if fields.is_contiguous() else channels


def planes(name: str, value: Tensor, axis: int, beside: Tensor | None = None) -> Tensor:
    """`dense`, for real or complex fields whose channels, on `axis`, may also come last in memory."""
    dtype = value.dtype if isinstance(value, Tensor) else None
    if dtype and not value.is_contiguous() and value.dim() > axis and value.stride(axis) == 1:
        return dense(name, value.movedim(axis, -1), None, beside, dtype).movedim(-1, axis)
    return dense(name, value, None, beside, dtype)


def ensemble_of(
    members: Tensor, target: Tensor, mask: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Check `(E, B, C, ...)` members against their `(B, C, ...)` target and mask, and `(B or 1, 1, ...)` weights."""
    target = planes("target", target, 1)
    members = planes("members", members, 2, target)
    if target.dim() < 2 or members.shape[1:] != target.shape or not members.shape[0]:
        raise ValueError(
            f"members have shape {tuple(members.shape)} and the target {tuple(target.shape)}; "
            "expected (E, B, C, ...) with E > 0, and (B, C, ...)."
        )
    if members.is_complex() and not target.is_complex():
        raise TypeError(f"the prediction is {members.dtype} and the target {target.dtype}; pass its real part.")
    if weights is not None:
        shape = 1 if weights.shape[:1] == (1,) else len(target), 1, *target.shape[2:]
        weights = dense("weights", weights, shape, None if target.is_mps else target, torch.float64)
    return members, target, optional("mask", mask, target.shape, target, torch.bool), weights
