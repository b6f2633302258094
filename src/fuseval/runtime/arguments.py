"""What is guessed about a module's tensors from their shapes. A wrong guess costs speed, and changes no value."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..compiler import Input, Rows, Unsupported
from ..compiler.program import Tensors

# With more rows than this, a tensor holds atoms or edges rather than samples: its count keeps changing, and its work
# is fused along the rows.
_MANY_ROWS = 256
_NARROW = 1024  # values in such a row, at most
_SHORT_AXIS = 3  # an axis as short as this may be one of coordinates, or the two ends of an edge
_FEW_SAMPLES = 2, 3  # the rows of the two pieces that are traced first
_FEW_EDGES = 7, 11


def _row_axis(tensor: Tensor) -> int:
    """The axis whose length may change from call to call: the first, or the last of a list of edges."""
    return int(tensor.dim() == 2 and len(tensor) <= _SHORT_AXIS and tensor.dtype in (torch.int64, torch.int32))


def row_count(tensor: Tensor) -> int:
    return tensor.shape[_row_axis(tensor)] if tensor.dim() else 0


def has_many_rows(tensor: Tensor) -> bool:
    return row_count(tensor) > _MANY_ROWS


def is_graph(tensors: Tensors) -> bool:
    """Whether they hold atoms and edges, or lists of neighbours, rather than samples."""
    return any(_row_axis(tensor) or (has_many_rows(tensor) and tensor.dim() <= 3) for tensor in tensors)


def has_narrow_rows(tensors: Tensors) -> bool:
    return is_graph(tensors) and all(tensor.numel() <= _NARROW * max(row_count(tensor), 1) for tensor in tensors)


def device_of(tensors: Tensors) -> torch.device:
    """A GPU's call may take some of them on the host, such as a time step."""
    return next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]).device


def kinds_of(tensors: Tensors) -> list[Hashable]:
    """Equal for the tensors that one program can take."""
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
            raise Unsupported(f"it takes a {type(tensor).__name__} of layout {tensor.layout}")
    return [(t.dtype, t.device, _row_shape(t), t.dim(), t.requires_grad, t.is_leaf) for t in tensors]


def _row_shape(tensor: Tensor) -> torch.Size:
    return tensor.shape[:1] if _row_axis(tensor) else tensor.shape[1:]


def inputs_of(tensors: Tensors, counted: Sequence[int]) -> list[Input]:
    """The module is told the number of rows of the `counted` tensors, so each of those numbers is verified."""
    most = max(map(row_count, tensors))
    exact = {row_count(tensors[number]) for number in counted}
    return [
        Input(
            rows=Rows("samples", _row_axis(tensor)) if row_count(tensor) == most > 0 else None,
            ranged=has_many_rows(tensor) and row_count(tensor) not in exact,
        )
        for tensor in tensors
    ]


def pieces_of(tensors: Tensors) -> tuple[Tensors, Tensors] | None:
    """Two small inputs of different sizes, which are traced in a fraction of the time."""
    most = max(map(row_count, tensors))
    first, second = _FEW_EDGES if is_graph(tensors) else _FEW_SAMPLES
    if most <= second:
        return None
    others = _growth(tensors) if is_graph(tensors) else {}
    return _resized(tensors, {most: first}), _resized(tensors, others | {most: second})


def grown(tensors: Tensors) -> Tensors | None:
    """With a few more rows."""
    lengths = _growth(tensors)
    return _resized(tensors, lengths) if lengths else None


def _growth(tensors: Tensors) -> dict[int, int]:
    """Each length grows by another amount, unless it is twice another. Beside atoms, the structures stay."""
    lengths = sorted({length for length in map(row_count, tensors) if length > _SHORT_AXIS})
    growing = [length for length in lengths if length > _MANY_ROWS] or lengths
    new: dict[int, int] = {}
    for rank, length in enumerate(growing):
        doubled = length % 2 == 0 and length // 2 in new
        new[length] = 2 * new[length // 2] if doubled else length + len(growing) - rank
    return new


def _resized(tensors: Tensors, lengths: Mapping[int, int]) -> Tensors:
    """Rows are cut, or the last is repeated. Counts of rows follow where they grow, and indices where they shrink."""

    def resized(tensor: Tensor) -> Tensor:
        axis = _row_axis(tensor)
        length = row_count(tensor)
        if length in lengths:
            return tensor.index_select(axis, torch.arange(lengths[length], device=tensor.device).clamp(max=length - 1))
        if tensor.dim() != 1 or not length or tensor.dtype not in (torch.int64, torch.int32):
            return tensor
        counted = next((total for total in (int(tensor.sum()), int(tensor[-1])) if lengths.get(total, 0) > total), 0)
        return torch.cat([tensor[:-1], tensor[-1:] + lengths.get(counted, 0) - counted])

    def in_range(tensor: Tensor) -> Tensor:
        """Indices are taken to point into the shortest tensor that has room for them."""
        if tensor.dtype not in (torch.int64, torch.int32) or not tensor.numel():
            return tensor
        highest = int(tensor.max())
        target = min((length for length in map(row_count, tensors) if length > highest), default=0)
        return tensor % lengths[target] if lengths.get(target, target) <= highest and target else tensor

    return [in_range(resized(tensor.detach())) for tensor in tensors]
