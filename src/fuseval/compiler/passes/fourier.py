"""Real Fourier transforms of which only a few modes matter, as in a neural operator, become matrix products.

That takes the last two axes; torch transforms any others. The graph shows which modes of a forward transform are read,
and which are written before an inverse one.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn import spectra
from ..emitter import FULL
from ..internals import INVERSE_RFFT, RFFT, aten
from ..nodes import added, arguments_of, instead, is_tensor, name_of, shape_of, typed
from ..sizes import is_static
from .layer_nodes import part_of
from .rules import rewrite

Modes = Sequence[Sequence[int]]  # for each transformed axis

_MOVING = 11  # multiplications that take as long as reading or writing a point


def _pays(image: fx.Node, modes: Modes) -> bool:
    """An FFT takes about as long as 4 n log₂ n multiplications in a matrix product, and moving the points on top."""
    samples, *others = shape_of(image)[: -len(modes[-2:])]
    planes = math.prod(others) * (samples if isinstance(samples, int) else samples.factor)
    height, width = (1, *shape_of(image)[-len(modes) :])[-2:]
    rows, columns = (1, *map(len, modes))[-2:]
    products = columns * (1 + 2 * min(rows, height // 2 + 1) / width)  # for each point
    ours = (products + _MOVING) * max(1, spectra.PLANES / planes)
    return all(modes) and ours < 4 * math.log2(height * width) + _MOVING


def _waves(grid: Sequence[int], modes: Modes, normalization: int, inverse: bool) -> spectra.Waves:
    """A line is a plane of one row."""
    scale = math.prod(grid) ** (-normalization / 2)
    rows, columns = ([0], *modes)[-2:]
    return spectra.waves((1, *grid)[-2:], rows, columns, scale, inverse)


def _some_modes(x: Tensor, waves: spectra.Waves, modes: Modes) -> Tensor:
    if len(modes) == 1:
        return spectra.to_modes(x.unsqueeze(-2), waves).squeeze(-2)
    out = spectra.to_modes(x, waves)
    for axis in range(-len(modes), -2):
        out = torch.fft.fft(out, dim=axis).index_select(axis, torch.tensor(modes[axis], device="cpu"))
    return out


def _from_few_modes(
    blocks: Sequence[Tensor], picks: Tensor | None, waves: spectra.Waves, sizes: Sequence[int]
) -> Tensor:
    """`picks` counts through the blocks' modes from 1, with 0 for a zero. It gives a spectrum of these `sizes`."""
    parts = [block.flatten(-len(sizes)).movedim(-1, 0) for block in blocks]
    if picks is None:
        modes = torch.cat(parts) if len(parts) > 1 else parts[0]
    else:
        modes = torch.cat([torch.zeros_like(parts[0][:1]), *parts]).index_select(0, picks)
    spectrum = modes.movedim(0, -1).unflatten(-1, sizes)
    if len(sizes) == 1:
        return spectra.from_modes(spectrum.unsqueeze(-2), waves).squeeze(-2)
    if len(sizes) > 2:
        spectrum = torch.fft.ifftn(spectrum, dim=tuple(range(-len(sizes), -2)), norm="forward")
    return spectra.from_modes(spectrum, waves)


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


def _ends(chain: list[Any]) -> Iterator[list[Any]]:
    """Each way from a transform through slices and shifts to a node that something else reads."""
    picks = [user for user in chain[-1].users if _is_pick(user)]
    if len(picks) < len(chain[-1].users):
        yield chain
    for pick in picks:
        yield from _ends([*chain, pick])


def _truncate(transform: Any) -> None:
    """One kernel gives all the blocks of modes that are read, and each reader gets its slice of that."""
    x, axes, normalization = transform.args[:3]
    if not _takes(x, axes):
        return
    first = axes[0]
    blocks = {chain[-1]: _kept(transform, chain[1:]) for chain in _ends([transform])}
    if transform in blocks or any(kept[:first] != _kept(transform, [])[:first] for kept in blocks.values()):
        return
    runs = [list(dict.fromkeys(tuple(kept[axis]) for kept in blocks.values())) for axis in axes]
    modes = [list(itertools.chain(*along)) for along in runs]
    grid = shape_of(x)[first:]
    if not _pays(x, modes):
        return
    with transform.graph.inserting_before(transform):
        waves = added(transform, _waves, grid, modes, normalization, False)
        shape = *shape_of(x)[:first], *map(len, modes)
        whole = added(transform, _some_modes, x, waves, modes, shape=shape)
        for node, kept in blocks.items():
            block = whole
            for axis, along in zip(axes, runs, strict=True):
                start = sum(map(len, along[: along.index(tuple(kept[axis]))]))
                block = part_of(block, axis, start, start + len(kept[axis])) if len(along) > 1 else block
            node.replace_all_uses_with(block)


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
    if not _pays(node, modes) or not typed(*blocks, dtype=torch.complex64):
        return None
    count = sum(math.prod(shape_of(block)[axes[0] :]) for block in blocks)
    in_order = torch.equal(picks.flatten(), torch.arange(count, device="cpu") + 1)
    waves = added(node, _waves, grid, modes, normalization, True)
    return instead(node, _from_few_modes, blocks, None if in_order else picks.flatten(), waves, [*picks.shape])


def truncate_transforms(graph: fx.Graph) -> None:
    for transform in graph.find_nodes(op="call_function", target=RFFT):
        _truncate(transform)
    rewrite(graph, {INVERSE_RFFT: _inverse})
