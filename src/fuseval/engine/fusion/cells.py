"""Tensors as arrangements of cells.

A tensor with a row for each of R edges is modelled by an integer tensor of the same shape, but with
two rows. Each entry names a cell: `2 * cell + row`, or `-cell` for one that is the same in all rows. A
view or a concatenation is applied to the model and costs nothing at run time. R is prime, which is how
the row axis is told from the others. Cell 0 is zero.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.nn.row_program import Instruction, Opcode
from .regions import Region

MOST_CELLS = 1 << 15  # in one tensor


class Unfusable(Exception):
    """The node is left to torch."""


class Rows:
    """The cells and the programs over one count of rows."""

    def __init__(self, count: int) -> None:
        self.count, self.cells = count, 1
        self.regions: list[Region] = []

    @property
    def region(self) -> Region:
        """The one that takes new instructions."""
        if not self.regions or self.regions[-1].node is not None:
            self.regions.append(Region(self.count))
        return self.regions[-1]

    def shrunk(self, shape: Sequence[int]) -> list[int]:
        return [2 * size // self.count if size > 0 and size % self.count == 0 else size for size in shape]

    def axis(self, shape: Sequence[int]) -> int | None:
        """The one axis along which the rows run."""
        axes = [axis for axis, size in enumerate(shape) if size % self.count == 0]
        return axes[0] if len(axes) == 1 and 0 < math.prod(shape) <= MOST_CELLS * self.count else None

    def outer(self, shape: Sequence[int]) -> int:
        """`a`, for a tensor that is laid out as `(a, rows, b)`."""
        if (axis := self.axis(shape)) is None:
            raise Unfusable
        return math.prod(shape[:axis])

    def cells_of(self, model: Tensor, shape: Sequence[int], depth: int | None = None) -> np.ndarray:
        """`(cells, depth)`: what one row of a result of `shape` takes from `model`, which may have a last axis more."""
        extent = [*self.shrunk(shape), *([depth] if depth else [])]
        first, second = model.expand(extent).reshape(self.outer(shape), 2, -1).numpy().transpose(1, 0, 2)
        if (
            first.size > 8 * MOST_CELLS
            or not np.where(first > 0, (second == first + 1) & (first % 2 == 0), second == first).all()
        ):
            raise Unfusable  # it would take values from other rows
        return np.where(first > 0, first // 2, -first).reshape(-1, depth or 1)

    def new(self, count: int) -> np.ndarray:
        self.cells += count
        return np.arange(self.cells - count, self.cells)

    def model(self, cells: np.ndarray, shape: Sequence[int]) -> Tensor:
        first = 2 * cells.reshape(self.outer(shape), 1, -1)
        return torch.from_numpy(np.hstack([first, first + 1]).reshape(self.shrunk(shape)))

    def emit(
        self, opcode: Opcode, shape: Sequence[int], operands: np.ndarray, width: int = 1, **details: Any
    ) -> Tensor:
        """Add an instruction with `width` results for each row of `operands`, and return their model."""
        results = self.new(len(operands) * width).reshape(-1, width)
        self.region.instructions.append(Instruction(opcode, results, operands, **details))
        return self.model(results, shape)

    def number(self, value: float) -> Tensor:
        return self.splat(float(value), ()) if value else torch.tensor(0)

    def splat(self, source: Any, shape: Sequence[int]) -> Tensor:
        """The model of a tensor, or of a number, that is the same for all rows."""
        region, count = self.region, math.prod(shape)
        if count > MOST_CELLS:
            raise Unfusable
        if source not in region.splats:
            cells = self.new(count)[:, None]
            splat = Instruction(Opcode.splat, cells, cells[:, :0], tensor=region.input(source), places=np.arange(count))
            region.instructions.append(splat)
            region.splats[source] = torch.from_numpy(-cells).view(tuple(shape))
        return region.splats[source]


class Cells:
    """An operand or a result of elementwise arithmetic for a tensor of `shape`, which emits instructions."""

    def __init__(self, rows: Rows, shape: Sequence[int], model: Tensor) -> None:
        self.rows, self.shape, self.model = rows, shape, model

    def apply(self, opcode: Opcode, *operands: "Cells | float") -> "Cells":
        rows = self.rows
        models = [v.model if isinstance(v, Cells) else rows.number(v) for v in operands]
        cells = np.hstack([rows.cells_of(model, self.shape) for model in models])
        if opcode == Opcode.add and not cells.all(1).any():  # gradients of slices are padded with zeros, and added
            return Cells(rows, self.shape, sum(m.expand(rows.shrunk(self.shape)) for m in models))  # type: ignore[arg-type]
        return Cells(rows, self.shape, rows.emit(opcode, self.shape, cells))

    def __add__(self, other: "Cells | float") -> "Cells":
        return self.apply(Opcode.add, self, other)

    def __sub__(self, other: "Cells | float") -> "Cells":
        return self.apply(Opcode.sub, self, other)

    def __rsub__(self, other: float) -> "Cells":
        return self.apply(Opcode.sub, other, self)

    def __mul__(self, other: "Cells | float") -> "Cells":
        return self if other == 1 else self.apply(Opcode.mul, self, other)

    def __truediv__(self, other: "Cells | float") -> "Cells":
        return self.apply(Opcode.div, self, other)

    def __rtruediv__(self, other: float) -> "Cells":
        return self.apply(Opcode.div, other, self)

    def __gt__(self, other: "Cells | float") -> "Cells":
        return self.apply(Opcode.greater, self, other)

    def __lt__(self, other: "Cells | float") -> "Cells":
        return self.apply(Opcode.greater, other, self)

    def __ge__(self, other: "Cells | float") -> "Cells":
        return self.apply(Opcode.at_least, self, other)

    def __le__(self, other: "Cells | float") -> "Cells":
        return self.apply(Opcode.at_least, other, self)

    def choose(self, chosen: "Cells | float", otherwise: "Cells | float") -> "Cells":
        return self.apply(Opcode.choose, self, chosen, otherwise)

    def of(self, opcode: Opcode) -> "Cells":
        return self.apply(opcode, self)
