"""Masked error sums by group."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import dense, optional
from ..dispatch import Op, cpu_kernels, cuda_kernels, ramp
from ..fallback import CACHED, pieces, sums_by_group, wide


class ErrorStats(NamedTuple):
    """The columns of `error_stats`, for the error `e = p - y`."""

    components: Any  # how many are scored
    error: Any  # Σ e
    absolute: Any  # Σ |e|
    squared: Any  # Σ e²
    maximum: Any  # max |e|
    label: Any  # Σ y
    label_squared: Any  # Σ y²
    vectors: Any  # how many rows are scored whole; this and the next two are 0 unless asked for
    norm: Any  # Σ |e|₂ over those rows
    cosine: Any  # Σ (1 - cos(p, y)); a zero vector is at right angles to every vector but zero


COLUMNS, MAXIMUM = len(ErrorStats._fields), ErrorStats._fields.index("maximum")


def error_stats(
    prediction: Tensor,
    label: Tensor,
    keep: Tensor | None = None,
    group: Tensor | None = None,
    groups: int = 1,
    vectors: bool = False,
) -> Tensor:
    """Return `ErrorStats` for each group of rows, `(groups, 10)` in float64.

    Args:
        prediction, label: `(rows, width)`. A NaN label is not scored; a NaN prediction shows.
        keep: `(rows,)` boolean; only the rows that are True are scored.
        group: `(rows,)` int64 in `[0, groups)`, in any order. None puts every row in group 0.
            A GPU leaves out the rows of other groups, because a check would make the host wait.
        vectors: also compare the rows as vectors.
    """
    label = dense("label", label)
    if label.dim() != 2 or groups < 1:
        raise ValueError(f"expected (rows, width) labels and groups > 0; got {tuple(label.shape)} and {groups}.")
    prediction = dense("prediction", prediction, label.shape, label)
    keep = optional("keep", keep, label.shape[:1], label, torch.bool)
    group = optional("group", group, label.shape[:1], label, torch.int64)
    if not label.numel():
        return wide(label.new_zeros(groups, COLUMNS))
    return _OP.pick(prediction, label)(prediction, label, keep, group, groups, vectors)


def _out_of_range(group: Any, groups: int) -> ValueError:
    return ValueError(f"group runs from {int(group.min())} to {int(group.max())}; expected 0 to {groups - 1}.")


def merged(sums: Tensor) -> Tensor:
    """Combine `(n, groups, columns)` error sums along the first axis."""
    out = sums.sum(0)
    out[:, MAXIMUM] = sums[..., MAXIMUM].amax(0)
    return out


def _torch(
    prediction: Tensor, label: Tensor, keep: Tensor | None, group: Tensor | None, groups: int, vectors: bool
) -> Tensor:
    rows = max(CACHED // label.shape[1], 8 * groups)
    if label.is_cpu and rows < len(label):
        parts = zip(prediction.split(rows), label.split(rows), pieces(keep, rows), pieces(group, rows), strict=False)
        return merged(torch.stack([_torch(*part, groups, vectors) for part in parts]))

    def total(values: Tensor, times: Tensor | None = None) -> Tensor:
        """Over each row; or over everything, which is far faster, if there are no groups."""
        if group is None:
            return values.sum() if times is None else values.flatten() @ times.flatten()
        return (values if times is None else values * times).sum(0)

    p, y = wide(prediction.T.contiguous()), wide(label.T.contiguous())  # torch is slow along a short last axis
    y = y if keep is None else y.where(keep.to(y.device), torch.nan)
    e, labels, missing = p - y, total(y), None
    if not y.is_cpu or labels.sum().isnan():
        missing = y.isnan()
        e, y = e.masked_fill_(missing, 0), y.masked_fill(missing, 0)
        labels = total(y)
    count = torch.full_like(labels, y.numel() // labels.numel()) - (0 if missing is None else total(missing))
    errors, squares, size = total(e), total(e, e), e.abs_()
    largest = size.amax(() if group is None else 0)
    columns = [count, errors, total(size), squares, largest, labels, total(y, y)]
    if vectors:
        gaps, lengths = e.square().sum(0), (p.square().sum(0) * y.square().sum(0)).sqrt()
        each = torch.stack(
            [torch.ones_like(gaps), gaps.sqrt(), (1 - (p * y).sum(0) / lengths).where(lengths != 0, gaps != 0)]
        )
        each = each if missing is None else each.masked_fill_(missing.any(0), 0)
        columns += each.sum(1) if group is None else each
    out = torch.stack(columns)
    if group is not None:
        group = group.to(y.device)
        if group.is_cpu and not 0 <= int(group.min()) <= int(group.max()) < groups:
            raise _out_of_range(group, groups)
        group = group if group.is_cpu else group.where((group >= 0) & (group < groups), groups)
        out = sums_by_group(out, group, groups + 1)
        out[MAXIMUM] = y.new_zeros(groups + 1).scatter_reduce_(0, group, largest, "amax")
    return torch.nn.functional.pad(out.view(len(out), -1).T[:groups], (0, COLUMNS - len(out))).contiguous()


def _cpu(
    prediction: Tensor, label: Tensor, keep: Tensor | None, group: Tensor | None, groups: int, vectors: bool
) -> Tensor:
    out = label.new_empty((groups, COLUMNS), dtype=torch.float64)
    if not cpu_kernels().error_stats(out, prediction, label, keep, group, *label.shape, groups, vectors):
        raise _out_of_range(group, groups)
    return out


def _cuda(
    prediction: Tensor, label: Tensor, keep: Tensor | None, group: Tensor | None, groups: int, vectors: bool
) -> Tensor:
    order = bounds = None
    if group is not None:
        group, order = group.sort(stable=True)
        bounds = torch.searchsorted(group, torch.arange(groups + 1, device=group.device))
    filled = 1 if group is None else groups
    splits = max(1, min(len(label) // 256, 8192 // filled))
    parts = label.new_zeros((groups, splits, COLUMNS), dtype=torch.float64)
    sizes, stream = (*label.shape, filled, splits), torch.cuda.current_stream().cuda_stream
    cuda_kernels().error_stats(parts, prediction, label, keep, order, bounds, *sizes, vectors, stream)
    return parts[:, 0] if splits == 1 else merged(parts.transpose(0, 1))


def _example(device: torch.device) -> tuple[Any, ...]:
    rows = torch.arange(600, device=device)
    return *ramp(device, 2, 600, 3), rows % 5 > 0, rows % 3, 3, True


_OP = Op("error_stats", _torch, _cpu, _example, _cuda)
