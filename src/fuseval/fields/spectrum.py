"""The squared error by spectral band."""

import functools

import torch
from torch import Tensor

from ..ops.fallback import wide


def band_sums(error: Tensor, axes: int, edges: tuple[float, ...]) -> Tensor:
    """Split Σe² of `(B, planes, ...)` errors into `(B, planes, 3)` by the wavenumber over the last `axes` axes.

    By Parseval's theorem the three add up to Σe².
    """
    grid = error.shape[-axes:]
    power = wide(torch.fft.rfftn(error, dim=tuple(range(-axes, 0)), norm="ortho").abs()).square_()
    weights = _weights(grid, edges, power.device)
    return (power.reshape(*error.shape[:2], -1, len(weights)) @ weights).sum(2)


@functools.lru_cache(4)
@torch.inference_mode(False)
def _weights(grid: torch.Size, edges: tuple[float, ...], device: torch.device) -> Tensor:
    """`(modes, 3)`: how often each mode of the half spectrum counts in each band."""
    along = [torch.arange(n, device=device) for n in grid]
    along = [torch.minimum(k, n - k) for k, n in zip(along, grid, strict=True)]
    along[-1] = along[-1][: grid[-1] // 2 + 1]
    modes = torch.stack(torch.meshgrid(*along, indexing="ij")).flatten(1)
    squared, mirrored = modes.square().sum(0), (modes[-1] > 0) & (2 * modes[-1] < grid[-1])
    low, high = squared < edges[0] ** 2, squared >= edges[1] ** 2
    return torch.stack([low, ~(low | high), high], 1).double() * (1 + mirrored[:, None])
