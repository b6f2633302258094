"""The squared error by spectral band, and power spectra."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops.fallback import sums_by_group, wide


def band_sums(error: Tensor, axes: int, edges: tuple[float, ...]) -> Tensor:
    """Split Σe² of `(B, planes, ...)` errors into `(B, planes, 3)` by the wavenumber over the last `axes` axes.

    By Parseval's theorem the three add up to Σe².
    """
    grid = error.shape[-axes:]
    power = _power(error, axes)
    weights = _weights(grid, error.is_complex(), edges, power.device)
    return (power.reshape(*error.shape[:2], -1, len(weights)) @ weights).sum(2)


def power_spectra(members: Tensor, target: Tensor, mask: Tensor | None, parts: int) -> Tensor:
    """`(3, C, wavenumbers)`: the members' mean power and the target's, summed over samples, and how many those are.

    A shell holds the modes whose wavenumber rounds to its number, so a field's shells add up to its mean square.
    A sample whose prediction is not finite is left out of all three. A flat target is a line for each of its `parts`.
    """
    fields = torch.cat([members, target[None]]).to(
        torch.promote_types(torch.result_type(members, target), torch.float32)
    )
    fields = fields if mask is None else fields.where(mask, 0)
    fields = fields if target.dim() > 2 else fields.reshape(len(fields), len(target), parts, -1)
    grid = fields.shape[3:]
    power = _power(fields, len(grid)).flatten(3)
    finite = power.sum((0, 2, 3)).isfinite()
    sides = torch.stack([power[:-1].mean(0), power[-1]]).where(finite[:, None, None], 0).sum(1)
    squared, copies = _modes(grid, fields.is_complex(), power.device)
    shells = round(sum((n // 2) ** 2 for n in grid) ** 0.5) + 1
    sums = sums_by_group((sides * copies / grid.numel()).flatten(0, 1), squared.double().sqrt().round().long(), shells)
    sums = sums.reshape(2, -1, shells)
    return torch.cat([sums, finite.sum().expand_as(sums[:1])])


def added(total: Tensor | None, more: Tensor | None) -> Tensor | None:
    """The sum of two `power_spectra`, of which one may reach further."""
    if total is None or more is None:
        return more if total is None else total
    shells = max(total.shape[2], more.shape[2])
    return pad(total, (0, shells - total.shape[2])) + pad(more, (0, shells - more.shape[2]))


def _power(fields: Tensor, axes: int) -> Tensor:
    transform = torch.fft.fftn if fields.is_complex() else torch.fft.rfftn
    return wide(transform(fields, dim=tuple(range(-axes, 0)), norm="ortho").abs()).square_()


@functools.lru_cache(4)
@torch.inference_mode(False)
def _modes(grid: torch.Size, whole: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each mode's squared wavenumber, and how often it counts. A real field has only half of the `whole` spectrum."""
    along = [torch.arange(n, device=device) for n in grid]
    along = [torch.minimum(k, n - k) for k, n in zip(along, grid, strict=True)]
    along[-1] = along[-1] if whole else along[-1][: grid[-1] // 2 + 1]
    modes = torch.stack(torch.meshgrid(*along, indexing="ij")).flatten(1)
    mirrored = (modes[-1] > 0) & (2 * modes[-1] < grid[-1]) & (not whole)
    return modes.square().sum(0), 1 + mirrored


@functools.lru_cache(4)
@torch.inference_mode(False)
def _weights(grid: torch.Size, whole: bool, edges: tuple[float, ...], device: torch.device) -> Tensor:
    """`(modes, 3)`: how often each mode counts in each band."""
    squared, copies = _modes(grid, whole, device)
    low = squared < edges[0] ** 2
    high = squared >= edges[1] ** 2
    return torch.stack([low, ~(low | high), high], 1).double() * copies[:, None]
