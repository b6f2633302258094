"""The rule for interpolation. It is linear, and treats each axis by itself, so it is a matrix product for each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn import layers
from ..analyses.rounding import is_delicate
from ..internals import aten
from ..nodes import instead, shape_of, typed
from .layer_nodes import fixed_grids

# By op, the longest axis at which a dense matrix is still faster than torch's few taps.
_LONGEST = {
    "upsample_linear1d": 128,
    "upsample_bilinear2d": 64,
    "upsample_trilinear3d": 64,
    "upsample_bicubic2d": 512,
    "_upsample_bilinear2d_aa": 256,
    "_upsample_bicubic2d_aa": 512,
}
RESAMPLINGS = {getattr(aten, name).default: longest for name, longest in _LONGEST.items()}


def resampling(node: fx.Node, x: Any, size: list[int], align_corners: bool, *scales: float | None) -> fx.Node | None:
    grid = shape_of(x)[2:]
    if not (typed(x) and fixed_grids(x, node)) or max(grid) > RESAMPLINGS[node.target]:
        return None
    if is_delicate(node) or min(size) < 2:  # torch's antialiasing treats a single row apart
        return None
    op: Any = node.target
    options = list(size), align_corners, *scales
    matrices = [_matrix(op, axis, grid[axis], size, align_corners, scales) for axis in range(len(grid))]
    moved = [None if _is_identity(matrix) else matrix for matrix in matrices]
    return instead(node, _interpolated, x, moved, lambda values: op(values, *options))


def _matrix(op: Any, axis: int, length: int, size: list[int], align_corners: bool, scales: Any) -> Tensor:
    """What the op makes of each point of an axis. Some kernels need the other axes to have two points."""
    axes = range(len(size))
    points = torch.eye(length, dtype=torch.float32, device="cpu")
    image = points.view(1, length, *[length if a == axis else 1 for a in axes])
    image = image.expand(-1, -1, *[length if a == axis else 2 for a in axes]).contiguous()
    own = [scale if a == axis else None for a, scale in enumerate(scales)]
    moved = op(image, [size[a] if a == axis else 2 for a in axes], align_corners, *own)
    return moved[0].movedim(axis + 1, 0).reshape(size[axis], length, -1)[..., 0].contiguous()


def _is_identity(matrix: Tensor) -> bool:
    return torch.equal(matrix, torch.eye(len(matrix), dtype=matrix.dtype, device="cpu"))


def _interpolated(x: Tensor, matrices: list[Tensor | None], in_torch: Callable[[Tensor], Tensor]) -> Tensor:
    if not x.sum().isfinite():  # the matrices' zeros would spread a NaN over the whole image
        return in_torch(x)
    for axis, matrix in enumerate(matrices, 2):
        x = x if matrix is None else layers.along(x, matrix, axis)
    return x
