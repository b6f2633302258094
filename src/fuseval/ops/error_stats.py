"""Masked error sums by group."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import dense, optional
from .dispatch import Op, cpu_kernels, cuda_kernels, ramp, wide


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


def _torch(
    prediction: Tensor, label: Tensor, keep: Tensor | None, group: Tensor | None, groups: int, vectors: bool
) -> Tensor:
    p, y = wide(prediction), wide(label)
    scored = ~y.isnan() if keep is None else ~y.isnan() & keep.to(y.device)[:, None]
    e, y = (p - y).where(scored, 0), y.where(scored, 0)
    size = e.abs()
    columns = [values.sum(1) for values in (scored.double(), e, size, e * e, y, y * y)]
    columns.insert(MAXIMUM, size.amax(1))
    if vectors:
        whole, lengths = scored.all(1), (p.square().sum(1) * columns[-1]).sqrt()
        cosine = (1 - (p * y).sum(1) / lengths).where(lengths != 0, columns[3] != 0)
        columns += [whole.double(), columns[3].sqrt().where(whole, 0), cosine.where(whole, 0)]
    rows, out = torch.stack(columns, 1), y.new_zeros(groups + 1, COLUMNS)
    if group is None:
        out[0, : len(columns)], out[0, MAXIMUM] = rows.sum(0), size.amax()
        return out[:groups]
    group = group.to(y.device)
    if group.is_cpu and not 0 <= int(group.min()) <= int(group.max()) < groups:
        raise _out_of_range(group, groups)
    group = group.where((group >= 0) & (group < groups), groups)
    # Unlike index_add_, this adds in a fixed order on a GPU.
    out[:, : len(columns)] = rows.new_zeros(groups + 1, len(columns)).index_put_((group,), rows, accumulate=True)
    out[:, MAXIMUM] = y.new_zeros(groups + 1).scatter_reduce_(0, group, columns[MAXIMUM], "amax")
    return out[:groups]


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
    if splits == 1:
        return parts[:, 0]
    out = parts.sum(1)
    out[:, MAXIMUM] = parts[..., MAXIMUM].amax(1)
    return out


def _example(device: torch.device) -> tuple[Any, ...]:
    rows = torch.arange(600, device=device)
    return *ramp(device, 2, 600, 3), rows % 5 > 0, rows % 3, 3, True


_OP = Op("error_stats", _torch, _cpu, _example, _cuda)
