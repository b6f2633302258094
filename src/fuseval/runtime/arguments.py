"""What is guessed about a module's tensors from their shapes. A wrong guess costs speed, and changes no value."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from ..compiler import Input, Rows, Unsupported
from ..compiler.program import Tensors

# With more rows than this, a tensor holds atoms or edges rather than samples: its count keeps changing, and its work
# is fused along the rows.
MANY_ROWS = 256
_NARROW = 1024  # values in such a row, at most
SHORT_AXIS = 3  # an axis as short as this may be one of coordinates, or the two ends of an edge


def is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def varying_axis(tensor: Tensor) -> int:
    """The axis whose length may change from call to call: the first, or the last of a list of edges."""
    return int(tensor.dim() == 2 and len(tensor) <= SHORT_AXIS and is_index(tensor))


def row_count(tensor: Tensor) -> int:
    return tensor.shape[varying_axis(tensor)] if tensor.dim() else 0


def has_many_rows(tensor: Tensor) -> bool:
    return row_count(tensor) > MANY_ROWS


def is_graph(tensors: Tensors) -> bool:
    """Whether they hold atoms and edges, or lists of neighbours, rather than samples."""
    return any(varying_axis(tensor) or (has_many_rows(tensor) and tensor.dim() <= 3) for tensor in tensors)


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
    return tensor.shape[:1] if varying_axis(tensor) else tensor.shape[1:]


def inputs_of(tensors: Tensors, counted: Sequence[int]) -> list[Input]:
    """The module is told the number of rows of the `counted` tensors, so each of those numbers is verified."""
    most = max(map(row_count, tensors))
    exact = {row_count(tensors[number]) for number in counted}
    return [
        Input(
            rows=Rows("samples", varying_axis(tensor)) if row_count(tensor) == most > 0 else None,
            ranged=has_many_rows(tensor) and row_count(tensor) not in exact,
        )
        for tensor in tensors
    ]
