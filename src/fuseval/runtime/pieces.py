"""A module's tensors with other numbers of rows, to trace it on. A poor one costs speed, and changes no value."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..compiler.program import Tensors
from .arguments import MANY_ROWS, SHORT_AXIS, is_graph, is_index, row_count, varying_axis

# The rows of two pieces. For a graph there is a pair for each long tensor, such as bonds, edges and triplets.
_FEW_SAMPLES = 2, 3
_FEW_EDGES = (7, 11), (13, 23), (19, 37)
_LONG = 4096  # rows. Shorter tensors cost little as they are, and those of atoms have to fit the counts of atoms


def pieces_of(tensors: Tensors) -> tuple[Tensors, Tensors] | None:
    """Two small inputs of different sizes, which are traced in a fraction of the time."""
    most, *others = sorted(set(map(row_count, tensors)), reverse=True)
    if is_graph(tensors):
        long = [most, *(length for length in others if length > _LONG)][: len(_FEW_EDGES)]
        cuts = dict(zip(reversed(long), _FEW_EDGES, strict=False))
        growth = _growth(tensors)
    else:
        cuts = {most: _FEW_SAMPLES}
        growth = {}
    if most <= max(cuts[most]):
        return None
    first, second = ({length: pair[piece] for length, pair in cuts.items()} for piece in (0, 1))
    return _resized(tensors, first), _resized(tensors, growth | second)


def grown(tensors: Tensors) -> Tensors | None:
    """With a few more rows."""
    lengths = _growth(tensors)
    return _resized(tensors, lengths) if lengths else None


def _growth(tensors: Tensors) -> dict[int, int]:
    """Each length grows by another amount, unless it is twice another. Beside atoms, the structures stay."""
    lengths = sorted({length for length in map(row_count, tensors) if length > SHORT_AXIS})
    growing = [length for length in lengths if length > MANY_ROWS] or lengths
    new: dict[int, int] = {}
    for rank, length in enumerate(growing):
        doubled = length % 2 == 0 and length // 2 in new
        new[length] = 2 * new[length // 2] if doubled else length + len(growing) - rank
    return new


def _resized(tensors: Tensors, lengths: Mapping[int, int]) -> Tensors:
    """Rows are cut, or the last is repeated. Indices follow, and so do counts of rows that grow."""

    def resized(tensor: Tensor) -> Tensor:
        length = row_count(tensor)
        if tensor.dim() == 1 and length and length not in lengths and is_index(tensor):
            totals = int(tensor.sum()), int(tensor[-1])
            if counted := next((total for total in totals if lengths.get(total, 0) > total), 0):
                return torch.cat([tensor[:-1], tensor[-1:] + lengths[counted] - counted])
        rows = tensor
        if length in lengths:
            picks = torch.arange(lengths[length], device=tensor.device).clamp(max=length - 1)
            rows = tensor.index_select(varying_axis(tensor), picks)
        return redirected(rows, tensor) if length and tensor.numel() and is_index(tensor) else rows

    def redirected(index: Tensor, original: Tensor) -> Tensor:
        """Each column of a narrow list may point into another tensor."""
        axis = varying_axis(original)
        index = index.clone()
        is_list = index.dim() == 2 and index.shape[1 - axis] <= SHORT_AXIS
        pairs = zip(index.unbind(1 - axis), original.unbind(1 - axis), strict=True) if is_list else [(index, original)]
        for column, whole in pairs:
            highest = int(whole.max())
            top = new_highest(highest)
            if highest >= 0 and (top != highest or len(column) != len(whole)):
                column.fmod_(top + 1)[-1] = top
        return index

    def new_highest(highest: int) -> int:
        """Indices are taken to point into the shortest tensor that has room for them.

        Sizes are read off the highest, as by `bincount`. It stays on the last row, or else moves apart from that.
        """
        target = min((length for length in map(row_count, tensors) if length > highest), default=0)
        if target not in lengths:
            return highest
        if highest == target - 1 and (target > MANY_ROWS or lengths[target] < target):
            return lengths[target] - 1
        return min(highest - (highest > MANY_ROWS), lengths[target] * 2 // 3 if lengths[target] < target else highest)

    return [resized(tensor.detach()) for tensor in tensors]
