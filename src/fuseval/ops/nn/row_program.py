"""A C++ kernel that runs a list of instructions over the rows of some tensors, a tile at a time.

Instructions read and write *cells*: one float32, or float64, for each row. Its torch version is the graph that the
instructions were made from, so like the layer kernels it has no checks of its own.
"""

import enum
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..dispatch import cpu_kernels

_WIDEST_TILE = 32
_SAVED = threading.local()

# fmt: off
Opcode = enum.IntEnum("Opcode", [
    "add", "sub", "mul", "div", "greater", "at_least", "equal", "choose", "root", "exp", "log1p",
    "dot", "product", "splat", "read", "write", "accumulate", "save", "restore",
], start=0)
# fmt: on


@dataclass
class Instruction:
    """Each row of `results` is computed from the same row of `operands`. Both hold cells.

    | opcode | results | operands | |
    |---|---|---|---|
    | `add` to `log1p` | 1 | 1 to 3 | elementwise; comparisons give 0 or 1, and `choose` is `where` |
    | `dot` | 1 | 2 × depth | the first half times the second, summed |
    | `product` | width | depth | times the packed matrix `tensor` |
    | `splat` | 1 | | the value at `places` in `tensor`, for all rows |
    | `read` | width | | from `tensor`: `(count, rows, width)`, or `(depth, width)` through `index` |
    | `write`, `accumulate` | | width | the reverse |
    | `save`, `restore` | | | a cell to or from the slot `places`, for a later program |
    """

    opcode: Opcode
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


def saved_cells(rows: int, slots: int, dtype: torch.dtype) -> Tensor:
    """The memory through which programs over the same rows pass cells on. Its dtype is the programs'.

    A thread reuses it from call to call: it may be large, and fresh pages are slow.
    """
    kept, size = vars(_SAVED).setdefault("by_rows", {}), -(-rows // _WIDEST_TILE) * _WIDEST_TILE * slots
    if (rows, dtype) not in kept or len(kept[rows, dtype]) < size:
        kept[rows, dtype] = torch.empty(size, dtype=dtype, device="cpu")
    return kept[rows, dtype]


def release_saved_cells() -> None:
    vars(_SAVED).clear()


def row_program(code: Tensor, tensors: Sequence[Tensor], saved: Tensor, slots: int, rows: int, cells: int) -> None:
    if not cpu_kernels().row_program(code, len(code), tensors, saved, slots, rows, cells):
        raise IndexError("an index is out of range")
