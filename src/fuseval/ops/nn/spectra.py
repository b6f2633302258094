"""Some modes of a real Fourier transform over the last two axes, and its inverse, in float32 on the CPU.

Their torch versions are `rfft2` and `irfft2`. In memory the modes come first and the planes last, which is how a
neural operator's product for each mode takes them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import cpu_kernels
from .copies import contiguous

PLANES = 16  # that the kernels take at a time. Fewer take as long


class Waves(NamedTuple):
    """What the kernels need for some rows and columns of a spectrum."""

    tables: tuple[Tensor, Tensor]  # down and across: `(frequencies, length)`, or transposed for the inverse
    sizes: tuple[int, int, int, int]  # the length and the number of frequencies, down and then across
    rows: Tensor  # for each row of the spectrum: its frequency's place in the table, and its sign


def waves(grid: Sequence[int], rows: Sequence[int], columns: Sequence[int], scale: float, inverse: bool) -> Waves:
    """A row and its mirror image share their frequency."""
    height, width = grid
    frequencies = sorted({min(row, height - row) for row in rows})
    places = [(frequencies.index(min(row, height - row)), 1 if 2 * row <= height else -1) for row in rows]
    # In the inverse, a column stands for its mirror image too.
    weights = [scale * (2 if inverse and 2 * column % width else 1) for column in columns]
    down = _table(height, frequencies)
    across = _table(width, columns) * down.new_tensor(weights)[:, None]
    tables = [(table.T if inverse else table).float().contiguous() for table in (down, across)]
    sizes = height, len(frequencies), width, len(columns)
    return Waves((tables[0], tables[1]), sizes, torch.tensor(places, device="cpu"))


def _table(length: int, frequencies: Sequence[int]) -> Tensor:
    """Cosines up to the middle, and sines beyond it."""
    points = torch.arange(length, device="cpu")
    angles = (points.new_tensor(frequencies).outer(points) % length).double() * (2 * math.pi / length)
    return torch.where(2 * points <= length, angles.cos(), angles.sin())


def to_modes(x: Tensor, waves: Waves) -> Tensor:
    """`(..., height, width)` to `(..., rows, columns)`."""
    planes = x.shape[:-2]
    out = x.new_empty(len(waves.rows), waves.sizes[3], *planes, dtype=torch.complex64)
    cpu_kernels().to_modes(out, contiguous(x), *waves, len(waves.rows), math.prod(planes))
    return out.movedim((0, 1), (-2, -1))


def from_modes(modes: Tensor, waves: Waves) -> Tensor:
    """`(..., rows, columns)` to `(..., height, width)`."""
    planes = modes.shape[:-2]
    out = modes.new_empty(*planes, waves.sizes[0], waves.sizes[2], dtype=torch.float32)
    dense = modes.movedim((-2, -1), (0, 1)).resolve_conj().resolve_neg().contiguous()
    cpu_kernels().from_modes(out, dense, *waves, len(waves.rows), math.prod(planes))
    return out
