"""Energies less their atoms' reference energies, per atom."""

import math
from typing import Any

import torch
from torch import Tensor

from ..checks import dense, float64_map
from ..dispatch import Op, cpu_kernels, cuda_kernels, ramp
from ..fallback import sums_by_group, wide


def atomization(
    prediction: Tensor,
    label: Tensor,
    counts: Tensor,
    numbers: Tensor | None = None,
    owner: Tensor | None = None,
    table: Tensor | None = None,
    per_atom: bool = True,
) -> Tensor:
    """Return `(3, B)` float64: `(E - Σ table[Z]) / atoms` of the prediction and the label, and what was missing.

    The last row is NaN, or the largest atomic number in that structure for which the table is NaN or
    too short. Such atoms add nothing; the caller raises, since a GPU can't.

    Args:
        prediction, label: `(B,)` total energies.
        counts: `(B,)` int64, the atoms in each structure.
        numbers, owner: `(N,)` int64, each atom's element and structure. Needed with a table.
        table: `(Z,)` float64 reference energies, or None to subtract nothing.
    """
    label = dense("label", label, (label.numel(),))
    prediction = dense("prediction", prediction, label.shape, label)
    counts = dense("counts", counts, label.shape, label, torch.int64)
    if table is not None:
        if numbers is None or owner is None:
            raise ValueError("a table of reference energies needs the atoms' numbers and owners.")
        table = float64_map("table", table, max(table.numel(), 1), label)
        numbers = dense("numbers", numbers, (numbers.numel(),), label, torch.int64)
        owner = dense("owner", owner, numbers.shape, label, torch.int64)
    return _OP.pick(prediction, label)(prediction, label, counts, numbers, owner, table, per_atom)


def _torch(
    prediction: Tensor, label: Tensor, counts: Tensor, numbers: Any, owner: Any, table: Tensor | None, per_atom: bool
) -> Tensor:
    out = torch.stack([wide(prediction), wide(label), torch.full_like(wide(label), math.nan)])
    if table is not None and len(label):
        numbers, owner = numbers.to(table.device), owner.to(table.device)
        ends = table.new_full((1,), math.nan)
        e0 = torch.cat([ends, table, ends]).index_select(0, numbers.clamp(-1, len(table)).add_(1))
        if not e0.is_cpu or e0.sum().isnan():
            absent = e0.isnan()
            named = numbers.double().where(absent, -math.inf)
            worst = out.new_full(label.shape, -math.inf).scatter_reduce_(0, owner, named, "amax")
            out[2], e0 = worst.where(worst > -math.inf, math.nan), e0.masked_fill_(absent, 0)
        out[:2] -= sums_by_group(e0[None], owner, len(label))
    if per_atom:
        out[:2] /= counts.to(out.device)
    return out


def _launch(kernel: Any, prediction: Tensor, label: Tensor, counts: Tensor, *rest: Any) -> Tensor:
    numbers, owner, table, *flags = rest
    out = label.new_empty((3, label.shape[0]), dtype=torch.float64)
    ends, atoms, elements = (None, 0, 0) if table is None else (counts.cumsum(0), numbers.shape[0], table.shape[0])
    kernel(out, prediction, label, numbers, owner, counts, ends, table, label.shape[0], atoms, elements, *flags)
    return out


def _cpu(*arguments: Any) -> Tensor:
    return _launch(cpu_kernels().atomization, *arguments)


def _cuda(*arguments: Any) -> Tensor:
    return _launch(cuda_kernels().atomization, *arguments, torch.cuda.current_stream().cuda_stream)


def _example(device: torch.device) -> tuple[Any, ...]:
    atoms = torch.arange(100, device=device)
    counts = torch.full((2,), 50, device=device)
    return *ramp(device, 2, 2), counts, atoms % 7, atoms // 50, ramp(device, 7).double(), True


_OP = Op("atomization", _torch, _cpu, _example, _cuda)
