"""A C++ kernel that runs a list of instructions over the rows of some tensors, a tile at a time.

Instructions read and write *registers*: one float32, or float64, for each row. Its torch version is the graph that the
instructions were made from, so like the layer kernels it has no checks of its own.
"""

import enum
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..dispatch import cpu_kernels
from .primitives import Primitive

_WIDEST_TILE = 32
_CACHE_LINE = 64
_COLUMN_UNIT = 8  # `column_unit` in compressed.h
_SAVED = threading.local()

# The instructions that are no `Primitive`.
Opcode = enum.IntEnum(
    "Opcode",
    ["dot", "shared_dot", "product", "splat", "read", "write", "accumulate", "save", "restore"],
    start=len(Primitive),
)


@dataclass
class Instruction:
    """Each row of `results` is computed from the same row of `operands`. Both hold registers.

    | opcode | results | operands | |
    |---|---|---|---|
    | a `Primitive` | 1 | 1 to 3 | pointwise |
    | `dot` | 1 | 2 × depth | the first half times the second, summed |
    | `shared_dot` | 1 | 2 × depth | the same, where each four rows have one first half |
    | `product` | width | depth | times panel `places` of the `compressed` matrices in `index` and `tensor` |
    | `splat` | 1 | | the value at `places` in `tensor`, for all rows |
    | `read` | width | | from `tensor`: `(count, rows, width)`, or `(any, width)` through `index` |
    | `write`, `accumulate` | | width | the reverse |
    | `save`, `restore` | | | a register to or from the slot `places`, for a later program |
    """

    opcode: int
    results: np.ndarray
    operands: np.ndarray
    depth: int = 0
    tensor: int = -1
    index: int = -1
    places: np.ndarray | None = None

    def encoded(self) -> np.ndarray:
        body = np.hstack([self.results, self.operands, *([] if self.places is None else [self.places[:, None]])])
        width = self.results.shape[1] or self.operands.shape[1]
        return np.append([self.opcode, len(body), self.depth, width, self.tensor, self.index, body.size], body)


def compressed(matrices: Tensor, panel: int) -> tuple[Tensor, Tensor]:
    """`(..., depth, width)` matrices without their zeros, as an index and values.

    Each is cut into panels of `panel` columns, which are numbered throughout. That is the whole width, or a multiple
    of eight.
    """
    *_, depth, width = matrices.shape
    panel += -panel % _COLUMN_UNIT
    whole = torch.nn.functional.pad(matrices, (0, -width % panel)) if width % panel else matrices
    size = whole.numel()
    index = torch.empty(3 + size // depth + size, dtype=torch.int32, device="cpu")
    values = whole.new_empty(size)
    cpu_kernels().compress(index, values, whole.contiguous(), size // whole.shape[-1] // depth, depth, whole.shape[-1])
    return index, values


def saved_registers(rows: int, slots: int, dtype: torch.dtype) -> Tensor:
    """The memory through which programs over the same rows pass registers on. Its dtype is the programs'.

    Once the tensor is gone, its thread reuses the memory: it may be large, and fresh pages are slow.
    """
    spare: list[Tensor] = vars(_SAVED).setdefault(str(dtype), [])
    size = -(-rows // _WIDEST_TILE) * _WIDEST_TILE * slots
    if not size:
        return torch.empty(0, dtype=dtype, device="cpu")
    lengths = [memory.numel() for memory in spare]
    nearest = min((length for length in lengths if length >= size), default=max(lengths, default=0))
    memory = spare.pop(lengths.index(nearest)) if lengths else None
    if memory is None or nearest < size:
        memory = _in_huge_pages((size + size // 4) * dtype.itemsize).view(dtype)
    lent = memory[:size]
    weakref.finalize(lent, spare.append, memory)
    return lent


def _in_huge_pages(size: int) -> Tensor:
    """That many bytes. NumPy asks Linux for huge pages, which come in a fifth of the time; torch does not."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _CACHE_LINE :][:size])


def release_saved_registers() -> None:
    vars(_SAVED).clear()


def row_program(
    code: Tensor, tensors: Sequence[Tensor], depths: Sequence[int], saved: Tensor, slots: int, rows: int, registers: int
) -> None:
    """`depths` has the number of rows of each tensor that is reached through an index."""
    if not cpu_kernels().row_program(code, len(code), tensors, depths, saved, slots, rows, registers):
        raise IndexError("an index is out of range")
