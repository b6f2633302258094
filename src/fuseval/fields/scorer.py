"""Turns members and targets into statistics on their device, and statistics into metrics on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops import ensemble_stats, field_stats
from ..report.measure import Measure, ratio
from .channels import Channels, TargetFields
from .metrics import ENSEMBLE_METRICS, FIELD_METRICS, Sums, coverage, coverage_level, resolve
from .spectrum import band_sums
from .units import Units, units_of

MOST_PLANES = 16  # further channels are scored together unless a metric or the normalizer tells them apart


class Scorer:
    def __init__(
        self,
        metrics: Any,
        normalizer: Any,
        fields: TargetFields,
        denormalize: Callable[[Tensor], Tensor] | None,
        target_normalized: bool,
        spacing: float | Sequence[float] | None,
        bands: Sequence[float],
    ) -> None:
        self.metrics = resolve(metrics)
        self.channels = Channels(fields)
        self.units = units_of(normalizer, self.channels, denormalize)
        self.target_normalized = target_normalized
        self.spacing, self.bands = spacing, tuple(bands)
        self.needs, self.of_ensemble, self.functions = set(), [], {}
        for name, function in self.metrics.items():
            if function is not None:
                self.functions[name] = function
            elif name in FIELD_METRICS:
                self.needs.add(FIELD_METRICS[name].needs)
            else:
                self.of_ensemble.append(name)
        if len(self.bands) != 2 or not 0 < self.bands[0] <= self.bands[1]:
            raise ValueError(
                f"bands is {bands}; expected the two wavenumbers at which the middle band starts and ends."
            )

    def check_members(self, members: int) -> None:
        if members < 2 and self.of_ensemble:
            raise ValueError(
                f"{', '.join(self.of_ensemble)} need at least 2 ensemble members; got {members}. Set ensemble_size=."
            )

    def physical(self, members: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        self._planes(target)
        members = self.units.physical(members.flatten(0, 1)).view(members.shape)
        return members, self.units.physical(target) if self.target_normalized else target

    def _planes(self, target: Tensor) -> tuple[int, ...]:
        """The target's shape as the kernels take it: `(B, planes, ...)`, with the grid's axes last."""
        samples, channels, *grid = target.shape if target.dim() > 1 else (len(target), 1)
        planes = len(self.channels.parts) or 1
        self.channels.check(channels)
        if not target.numel():
            raise ValueError(f"the target has shape {tuple(target.shape)}, so there is nothing to score.")
        self.units.check(channels)
        apart = self.units.per_channel and len(self.units.scale) > 1
        if apart or (grid and (channels <= MOST_PLANES or "channels" in self.needs)):
            return samples, channels, *(grid or [1])
        return samples, planes, channels // planes, *grid

    def measure(self, members: Tensor, target: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Per-sample statistics of `(E, B, C, *grid)` members, on their device. `mask` has the target's shape."""
        shape, units, prediction = self._planes(target), self.units, members
        if units.function or not self.target_normalized:
            members, target = members.detach(), target.detach()
            # As in flowpde, a map that is not affine applies to the members' mean.
            mean = units.physical(members.mean(0))[None] if units.function and len(members) > 1 else None
            (members, target), units = self.physical(members, target), Units()
            prediction = members if mean is None else mean
        grid = shape[-max(1, target.dim() - 2) :]
        axes = len(grid) if "spacing" in self.needs or ("differences" in self.needs and len(grid) > 1) else 0
        scale, shift = units.maps(shape[1], target.device)
        x, y, keep = prediction, target, mask
        if target.shape != shape:
            x, y, keep = x.reshape(-1, *shape), y.reshape(shape), mask if mask is None else mask.reshape(shape)
        columns = {"field": field_stats(x, y, scale, shift, keep, axes)}
        if prediction is not members:
            columns["members"] = field_stats(members.reshape(-1, *shape), y, mask=keep)
        if self.of_ensemble:
            columns |= self._ensemble(members.reshape(-1, *shape), y, scale, keep)
        if "spacing" in self.needs:
            columns["spacing"] = self._spacing(grid).expand(len(target), -1)
        if "spectrum" in self.needs:
            dtype = torch.promote_types(torch.result_type(x, y), torch.float32)
            error = (x.to(dtype) - y).mean(0)
            sums = band_sums(error if keep is None else error.where(keep, 0), len(grid), self.bands)
            columns["spectrum"] = sums if scale is None else sums * scale[:, None] ** 2
        if self.functions:
            pair = units.physical(prediction.mean(0)), units.physical(target)
            for name, function in self.functions.items():
                with torch.no_grad():
                    value = function(*(v.clone() for v in pair), **{} if mask is None else {"mask": mask.clone()})
                columns |= _user_column(name, value, len(target))
        return columns

    def _ensemble(
        self, members: Tensor, target: Tensor, scale: Tensor | None, mask: Tensor | None
    ) -> dict[str, Tensor]:
        columns = ensemble_stats(members, target, scale, mask)._asdict()
        covered = columns.pop("levels").cumsum(1)
        columns |= {name: covered[:, level].clone() for name in self.of_ensemble if (level := coverage_level(name))}
        return columns | {"ranks": columns["ranks"].sum(0)[None], "covered": covered[:, 10:100:10].sum(0)[None]}

    def _spacing(self, grid: Sequence[int]) -> Tensor:
        given = [1 / n for n in grid] if self.spacing is None else self.spacing
        spacing = torch.as_tensor(given, dtype=torch.float64, device="cpu").flatten()
        if len(spacing) not in (1, len(grid)) or not (spacing > 0).all():
            raise ValueError(
                f"spacing is {self.spacing}; expected a positive number, or one for each of {len(grid)} axes."
            )
        return spacing.expand(len(grid))

    def measures(self, sums: Sums, members: int, weights: np.ndarray | None = None) -> dict[str, Measure]:
        """The metrics in the order asked for. `weights` is each sample's weight in a mean over samples."""
        out, scored = {}, np.sign(sums.all.points)
        even = weights is None and np.count_nonzero(scored) == len(scored)
        weights = scored if weights is None else scored * weights

        def mean(values: np.ndarray) -> Measure:
            return Measure(ratio, (values if even else np.where(scored, values, 0) * weights, weights))

        for name, function in self.metrics.items():
            if function is None and name in FIELD_METRICS:
                out[name] = mean(FIELD_METRICS[name].per_sample(sums))
            elif sums.planes is not None:
                continue  # the others are not kept by field
            elif function is None:
                out[name] = ENSEMBLE_METRICS[name](sums, members) if name in ENSEMBLE_METRICS else coverage(sums, name)
            elif f"sample/{name}" in sums.columns:
                out[name] = mean(sums.columns[f"sample/{name}"])
            else:
                out[name] = Measure(weighted_mean, mean(sums.columns[f"batch/{name}"]).terms, additive=False)
        return out


def weighted_mean(products: np.ndarray, weights: np.ndarray) -> float:
    """For values that belong to a batch: its samples are not independent, so there is no standard error."""
    return products.sum() / weights.sum()


def on_host(columns: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: column.numpy(force=not column.is_cpu or column.requires_grad) for name, column in columns.items()}


def _user_column(name: str, value: Any, samples: int) -> dict[str, Tensor]:
    value = value.detach() if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
    if value.shape not in ((), (samples,)):
        raise ValueError(f"metric {name!r} returned shape {tuple(value.shape)}; expected ({samples},) or one number.")
    value = value.to(torch.float32 if value.is_mps else torch.float64)
    return {f"{'sample' if value.dim() else 'batch'}/{name}": value.expand(samples).clone()}
