"""Real Fourier transforms of which only a few modes matter, as in a neural operator, become matrix products.

That takes the last two axes; torch transforms any others. Forwards, the graph shows which modes are read. Backwards,
models fill their spectrum in too many ways, so each call looks which modes are not zero.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ...ops.nn import layers
from ..internals import INVERSE_RFFT, RFFT, aten
from ..nodes import added, instead, shape_of, typed
from ..sizes import contiguous, is_static
from .rules import rewrite

Modes = Sequence[Sequence[int]]  # for each transformed axis
Matrices = tuple[Tensor | None, Tensor]  # for the last axis but one, if it is transformed; and packed, for the last


def _pays(grid: Sequence[int], modes: Modes) -> bool:
    """An FFT takes about as long as 8 n log₂ n multiplications in a matrix product."""
    (height, width), (rows, columns) = (1, *grid)[-2:], (0, *map(len, modes))[-2:]
    products = 2 * width * (rows * (height + 2 * columns) or columns)
    return all(modes) and products < 8 * height * width * math.log2(height * width)


def _matrices(grid: Sequence[int], modes: Modes, normalization: int, inverse: bool) -> Matrices:
    """Real matrices that pair each real part with its imaginary one. The inverse's are their transposes."""

    def waves(axis: int) -> Tensor:
        turns = torch.arange(grid[axis], device="cpu").outer(torch.tensor(modes[axis], device="cpu")) % grid[axis]
        return torch.exp(turns.double() * (-2j * math.pi / grid[axis]))

    last = waves(-1) / math.prod(grid) ** (normalization / 2)
    if inverse:  # a mode stands for its mirror image too
        last *= torch.tensor([2 if 2 * mode % grid[-1] else 1 for mode in modes[-1]], device="cpu")
    across = torch.view_as_real(torch.cat([last, 1j * last][: len(grid)])).flatten(1).float()
    down = torch.view_as_real(waves(-2)).flatten(1).float() if len(grid) > 1 else None
    return down if inverse or down is None else down.T.contiguous(), layers.pack(across.T if inverse else across)


def _mixed(x: Tensor, matrix: Tensor | None) -> Tensor:
    """`matrix @ x`."""
    if matrix is None:
        return x
    shape = [*x.shape[:-2], len(matrix), x.shape[-1]]
    return layers.mix_planes((shape, contiguous(shape), None, ()), x.reshape(-1, *x.shape[-2:]), matrix, None)


def _times(x: Tensor, packed: Tensor, rows: Sequence[int], columns: int) -> Tensor:
    shape = [*rows, columns]
    return layers.linear((shape, contiguous(shape), None, ()), x.reshape(math.prod(rows), -1), packed, None, columns)


def _some_modes(x: Tensor, matrices: Matrices, modes: Modes) -> Tensor:
    sizes = [len(along) for along in modes[-2:]]
    parts = _times(_mixed(x, matrices[0]), matrices[1], [*x.shape[: -len(sizes)], *sizes[:-1]], 2 * sizes[-1])
    out = parts.view(torch.complex64)
    for axis in range(-len(modes), -2):
        out = torch.fft.fft(out, dim=axis).index_select(axis, torch.tensor(modes[axis], device="cpu"))
    return out


def _from_few_modes(spectrum: Tensor, known: dict[Any, Matrices], axes: Any, normalization: int, width: int) -> Tensor:
    spectrum, grid = spectrum.resolve_conj(), [*spectrum.shape[-len(axes) : -1], width]
    planes = torch.view_as_real(spectrum).flatten(0, -2 - len(grid[-2:]))
    used = np.atleast_2d(np.logical_or(planes.amax(0).numpy(), planes.amin(0).numpy()).any(-1))
    rows, columns = np.flatnonzero(used.any(1)).tolist(), int(np.flatnonzero(used.any(0)).max(initial=-1)) + 1
    if not _pays(grid, modes := (tuple(rows), range(columns))[-len(axes) :]):
        return INVERSE_RFFT(spectrum, axes, normalization, width)
    if len(known) > 8:  # the zeros follow the data
        known.clear()
    down, across = known[modes] = known.get(modes) or _matrices(grid, modes, normalization, inverse=True)
    block = spectrum[..., :columns]
    if down is None:
        return _times(torch.view_as_real(block), across, block.shape[:-1], width)
    block = block.narrow(-2, rows[0], len(rows)) if rows[-1] - rows[0] < len(rows) else block[..., rows, :]
    block = torch.fft.ifftn(block, dim=axes[:-2], norm="forward") if len(axes) > 2 else block
    parts = _times(torch.view_as_real(block), across, block.shape[:-1], 2 * width)
    return _mixed(parts.view(*block.shape[:-2], -1, width), down)


def _takes(image: fx.Node, axes: Sequence[int]) -> bool:
    rank = len(shape_of(image))
    last = len(axes) < rank and [*axes] == [*range(rank - len(axes), rank)]
    return last and typed(image) and is_static(shape_of(image)[1:])


def _kept(transform: fx.Node, picks: Sequence[Any]) -> list[list[int]]:
    """For each axis, the positions in the spectrum that these slices and shifts leave."""
    kept = [torch.arange(extent, device="cpu") for extent in (1, *shape_of(transform)[1:])]
    for pick in picks:
        if pick.target is aten.slice.Tensor:
            axis, *bounds = pick.args[1:] or [0]
            kept[axis] = aten.slice(kept[axis], 0, *bounds)
        else:
            for shift, axis in zip(*pick.args[1:], strict=True):
                kept[axis] = kept[axis].roll(shift)
    return [along.tolist() for along in kept]


def _is_pick(node: Any) -> bool:
    """Whether it is a slice or a shift that leaves the first axis alone."""
    if node.target is aten.slice.Tensor:
        return node.args[1] != 0
    return (
        node.target is aten.roll.default and len(node.args) == 3 and all(a % len(shape_of(node)) for a in node.args[2])
    )


def _forward(node: fx.Node, *_: Any) -> fx.Node | None:
    """`node` may be the last of some slices and shifts of a spectrum."""
    chain: list[Any] = [node]
    while _is_pick(chain[0]):
        chain.insert(0, chain[0].args[0])
    if chain[0].target is not RFFT or any(map(_is_pick, node.users)):
        return None
    x, axes, normalization = chain[0].args[:3]
    if not _takes(x, axes):
        return None
    kept, first = _kept(chain[0], chain[1:]), axes[0]
    grid, modes = shape_of(x)[first:], kept[first:]
    if kept[:first] != _kept(chain[0], [])[:first] or not _pays(grid, modes):
        return None
    return instead(node, _some_modes, x, added(node, _matrices, grid, modes, normalization, False), modes)


def _inverse(node: fx.Node, spectrum: fx.Node, axes: Sequence[int], *args: int) -> fx.Node | None:
    return instead(node, _from_few_modes, spectrum, added(node, dict), axes, *args) if _takes(node, axes) else None


def truncate_transforms(graph: fx.Graph) -> None:
    rewrite(graph, {aten.slice.Tensor: _forward, INVERSE_RFFT: _inverse})
