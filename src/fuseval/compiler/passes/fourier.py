"""Real Fourier transforms of which only a few modes matter, as in a neural operator, become matrix products.

That takes the last two axes; torch transforms any others. The graph shows which modes of a forward transform are read,
and which are written before an inverse one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn import layers
from ..emitter import FULL
from ..internals import INVERSE_RFFT, RFFT, aten
from ..nodes import added, arguments_of, instead, is_tensor, name_of, shape_of, typed
from ..sizes import is_static
from .rules import rewrite

Modes = Sequence[Sequence[int]]  # for each transformed axis
Matrices = tuple[Tensor | None, Tensor]  # for the last axis but one, if it is transformed; and packed, for the last


def _pays(grid: Sequence[int], modes: Modes) -> bool:
    """An FFT takes about as long as 8 n log₂ n multiplications in a matrix product."""
    height, width = (1, *grid)[-2:]
    rows, columns = (0, *map(len, modes))[-2:]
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
    return x if matrix is None else layers.along(x, matrix, -2)


def _times(x: Tensor, packed: Tensor, rows: Sequence[int], columns: int) -> Tensor:
    return layers.linear(layers.dense([*rows, columns]), x.reshape(math.prod(rows), -1), packed, None, columns)


def _some_modes(x: Tensor, matrices: Matrices, modes: Modes) -> Tensor:
    sizes = [len(along) for along in modes[-2:]]
    parts = _times(_mixed(x, matrices[0]), matrices[1], [*x.shape[: -len(sizes)], *sizes[:-1]], 2 * sizes[-1])
    out = parts.view(torch.complex64)
    for axis in range(-len(modes), -2):
        out = torch.fft.fft(out, dim=axis).index_select(axis, torch.tensor(modes[axis], device="cpu"))
    return out


def _from_few_modes(
    blocks: Sequence[Tensor], picks: Tensor | None, matrices: Matrices, sizes: Sequence[int], width: int
) -> Tensor:
    """`picks` counts through the blocks' modes from 1, with 0 for a zero. It gives a spectrum of these `sizes`."""
    modes = torch.cat([block.resolve_conj().flatten(-len(sizes)) for block in blocks], -1)
    if picks is not None:
        modes = torch.nn.functional.pad(modes, (1, 0)).index_select(-1, picks)
    spectrum = modes.unflatten(-1, sizes)
    down, across = matrices
    if down is None:
        return _times(torch.view_as_real(spectrum), across, spectrum.shape[:-1], width)
    if len(sizes) > 2:
        spectrum = torch.fft.ifftn(spectrum, dim=tuple(range(-len(sizes), -2)), norm="forward")
    parts = _times(torch.view_as_real(spectrum), across, spectrum.shape[:-1], 2 * width)
    return _mixed(parts.view(*spectrum.shape[:-2], -1, width), down)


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
    kept = _kept(chain[0], chain[1:])
    first = axes[0]
    grid = shape_of(x)[first:]
    modes = kept[first:]
    if kept[:first] != _kept(chain[0], [])[:first] or not _pays(grid, modes):
        return None
    return instead(node, _some_modes, x, added(node, _matrices, grid, modes, normalization, False), modes)


def _only_places(node: Any, first: int) -> bool:
    """Whether it moves values about, or adds zeros, along the axes from `first` on."""
    name = name_of(node)
    if name not in ("slice", "slice_scatter", "roll", "cat", "pad", "constant_pad_nd"):
        return False
    given = arguments_of(node)
    rank = len(shape_of(node))
    if "pad" in given:
        zeros = given.get("mode", "constant") == "constant" and not given.get("value")
        return zeros and len(given["pad"]) <= 2 * (rank - first)
    axes = given["dims"] if name == "roll" else [given["dim"]]
    alike = all(shape_of(source)[:first] == shape_of(node)[:first] for source in node.all_input_nodes)
    return alike and bool(axes) and all(axis % rank >= first for axis in axes)


def _is_plain_sum(node: Any) -> bool:
    return name_of(node) == "add" and not node.kwargs and list(map(shape_of, node.args)) == [shape_of(node)] * 2


def _origins(spectrum: fx.Node, first: int) -> tuple[list[fx.Node], Tensor]:
    """The blocks that were placed in a spectrum, and for each mode its number among theirs; 0 for a zero."""
    blocks: list[fx.Node] = []
    count = 0

    @functools.cache
    def numbered(node: Any) -> Tensor:
        nonlocal count
        shape = (1,) * first + shape_of(node)[first:]
        if node.target is FULL and node.args[1] == 0:
            return torch.zeros(shape, dtype=torch.int64, device="cpu")
        if _only_places(node, first) and all(map(is_tensor, node.all_input_nodes)):
            return node.target(*fx.map_arg(node.args, numbered), **node.kwargs)
        if _is_plain_sum(node):
            first_part, second_part = map(numbered, node.args)
            if not (first_part * second_part).any():
                return first_part + second_part
        blocks.append(node)
        count += math.prod(shape)
        return torch.arange(count - math.prod(shape), count, device="cpu").view(shape) + 1

    return blocks, numbered(spectrum)[(0,) * first]


def _inverse(node: fx.Node, spectrum: fx.Node, axes: Sequence[int], normalization: int, width: int) -> fx.Node | None:
    if not _takes(node, axes):
        return None
    grid = shape_of(node)[axes[0] :]
    blocks, picks = _origins(spectrum, axes[0])
    modes = []
    for axis in range(-min(2, len(axes)), 0):
        highest = picks.movedim(axis, 0).reshape(picks.shape[axis], -1).amax(1)
        used = highest.argsort()[int((highest == 0).sum()) :]  # in the blocks' order, which often spares the picking
        picks = picks.index_select(axis, used)
        modes.append(used.tolist())
    if not _pays(grid, modes) or not typed(*blocks, dtype=torch.complex64):
        return None
    count = sum(math.prod(shape_of(block)[axes[0] :]) for block in blocks)
    in_order = torch.equal(picks.flatten(), torch.arange(count, device="cpu") + 1)
    matrices = added(node, _matrices, grid, modes, normalization, True)
    return instead(
        node, _from_few_modes, blocks, None if in_order else picks.flatten(), matrices, [*picks.shape], width
    )


def truncate_transforms(graph: fx.Graph) -> None:
    rewrite(graph, {aten.slice.Tensor: _forward, INVERSE_RFFT: _inverse})
