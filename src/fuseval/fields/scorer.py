"""Turns members and targets into statistics on their device, and statistics into metrics on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops import ensemble_stats, field_stats
from ..ops.fallback import wide
from ..report.measure import Measure, ratio
from .channels import MOST_PLANES, Channels, TargetFields
from .functions import declared, mapped, user_columns
from .layouts import Layout, ask_for_layout
from .metrics import ENSEMBLE_METRICS, FIELD_METRICS, Sums, coverage, coverage_level, resolve
from .spectrum import band_sums
from .truth import Truth
from .units import Units, units_of

_NEEDS_A_GRID = {"differences", "spacing", "spectrum", "spectra"}


class Scorer:
    """`needs` holds what the metrics need; also "spectra" if those are kept, and "layout" if all depends on it."""

    ensembles_by_field = False
    threshold: Mapping[str, float] = {}  # by metric, for `valid_leads`

    def __init__(
        self,
        metrics: Any,
        normalizer: Any,
        fields: TargetFields,
        denormalize: Callable[..., Tensor] | None,
        target_normalized: bool,
        spacing: float | Sequence[float] | None,
        bands: Sequence[float],
    ) -> None:
        self.metrics = resolve(metrics)
        self.channels = Channels(fields)
        self.units = units_of(normalizer, self.channels, denormalize)
        self.target_normalized = target_normalized
        self.spacing = spacing
        self.bands = tuple(bands)
        self.needs: set[str] = set()
        self.of_ensemble: list[str] = []
        self.functions: dict[str, Callable[..., Any]] = {}
        for name, function in self.metrics.items():
            if function is not None:
                self.functions[name] = function
            elif name in FIELD_METRICS:
                self.needs.add(FIELD_METRICS[name].needs)
            else:
                self.of_ensemble.append(name)
        self.keywords = {name: declared(function) for name, function in self.functions.items()}
        self.takes_condition = self.units.takes_condition or any("condition" in own for own in self.keywords.values())
        if len(self.bands) != 2 or not 0 < self.bands[0] <= self.bands[1]:
            raise ValueError(
                f"bands is {bands}; expected the two wavenumbers at which the middle band starts and ends."
            )

    def check_members(self, members: int) -> None:
        if members < 2 and self.of_ensemble:
            raise ValueError(
                f"{', '.join(self.of_ensemble)} need at least 2 ensemble members; got {members}. Set ensemble_size=."
            )

    def check_layout(self, layout: Layout, target: Tensor) -> None:
        """Raise if the result would rest on a guess about the target's axes."""
        if layout.doubtful and (self.needs - {""} or len(self.channels.parts) > 1 or len(self.units.scale) > 1):
            raise ask_for_layout(target.shape)
        if layout.mesh and self.needs & _NEEDS_A_GRID:
            raise ValueError(
                "derivatives and spectra need a grid; got meshes. Leave out h1, h1_physical, the spectral metrics and "
                "spectra=, or pass a function as a metric."
            )

    def physical(self, members: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
        self._planes(truth)
        target = self.units.physical(truth.target[None], truth)[0] if self.target_normalized else truth.target
        return self.units.physical(members, truth), target

    def _planes(self, truth: Truth) -> tuple[int, ...]:
        """The target's shape as the kernels take it: `(B, planes, ...)`, with the grid's axes last."""
        target = truth.target
        samples, channels, *grid = target.shape if target.dim() > 1 else (len(target), 1)
        planes = len(self.channels.parts) or 1
        self.channels.check(channels)
        if not target.numel():
            raise ValueError(f"the target has shape {tuple(target.shape)}, so there is nothing to score.")
        self.units.check(channels)
        apart = self.units.per_channel and len(self.units.scale) > 1
        few = channels <= MOST_PLANES and not truth.layout.doubtful
        each = few or truth.layout.channels_last or truth.weights is not None or self.needs & {"channels", "error_sum"}
        if apart or (grid and each):
            return samples, channels, *(grid or [1])
        return samples, planes, channels // planes, *grid

    def measure(self, members: Tensor, truth: Truth) -> dict[str, Tensor]:
        """Per-sample statistics of `(E, B, C, *grid)` members, on their device."""
        shape = self._planes(truth)
        target = truth.target
        weights = truth.weights
        units = self.units
        prediction = members
        if units.function or not self.target_normalized:
            members = members.detach()
            # As in flowpde, a map that is not affine applies to the members' mean.
            mean = units.physical(members.mean(0)[None], truth) if units.function and len(members) > 1 else None
            members, target = self.physical(members, truth._replace(target=target.detach()))
            units = Units()
            prediction = members if mean is None else mean
        grid = shape[-max(1, target.dim() - 2) :]
        axes = len(grid) if "spacing" in self.needs or ("differences" in self.needs and len(grid) > 1) else 0
        scale, shift = units.maps(shape[1], target.device)
        x = prediction
        y = target
        keep = truth.mask
        if target.shape != shape:
            x = x.reshape(-1, *shape)
            y = y.reshape(shape)
            keep = None if keep is None else keep.reshape(shape)
        columns = {"field": field_stats(x, y, scale, shift, keep, axes, weights)}
        if prediction is not members:
            columns["members"] = field_stats(members.reshape(-1, *shape), y, mask=keep, weights=weights)
        if self.of_ensemble:
            columns |= self._ensemble(members.reshape(-1, *shape), y, scale, keep, weights)
        if "spacing" in self.needs:
            columns["spacing"] = self._spacing(grid).expand(len(target), -1)
        if self.needs & {"spectrum", "error_sum"}:
            columns |= self._of_error(x, y, scale, keep, weights, len(grid))
        if self.functions:
            pair = units.physical(prediction.mean(0)[None], truth)[0], units.physical(target[None], truth)[0]
            columns |= self._of_functions(*pair, truth)
        return columns

    def _of_error(
        self, x: Tensor, y: Tensor, scale: Tensor | None, mask: Tensor | None, weights: Tensor | None, axes: int
    ) -> dict[str, Tensor]:
        """The statistics that need the error at every point."""
        error = (x.to(torch.promote_types(torch.result_type(x, y), torch.float32)) - y).mean(0)
        error = error if mask is None else error.where(mask, 0)
        columns = {}
        if "spectrum" in self.needs:
            sums = band_sums(error if weights is None else wide(error) * weights.sqrt(), axes, self.bands)
            columns["spectrum"] = sums if scale is None else sums * scale[:, None] ** 2
        if "error_sum" in self.needs:
            sums = (wide(error) if weights is None else wide(error) * weights).flatten(2).sum(2)
            columns["error_sum"] = sums if scale is None else sums * scale
        return columns

    @torch.no_grad()
    def _of_functions(self, prediction: Tensor, target: Tensor, truth: Truth) -> dict[str, Tensor]:
        """The user's metrics get copies, in the loader's layout."""

        def copy(values: Tensor) -> Tensor:
            return truth.layout.as_given(values).clone(memory_format=torch.contiguous_format)

        columns: dict[str, Tensor] = {}
        for name, function in self.functions.items():
            keywords: dict[str, Any] = {} if truth.mask is None else {"mask": copy(truth.mask)}
            if "weights" in self.keywords[name] and truth.weights is not None:
                keywords["weights"] = copy(truth.weights)
            if "condition" in self.keywords[name]:
                keywords["condition"] = mapped(Tensor.clone, truth.condition)
            if "previous" in self.keywords[name] and truth.previous is not None:
                keywords["previous"] = copy(self.units.physical(truth.previous.mean(0)[None], truth)[0])
            columns |= user_columns(name, function(copy(prediction), copy(target), **keywords), len(target))
        return columns

    def _ensemble(
        self, members: Tensor, target: Tensor, scale: Tensor | None, mask: Tensor | None, weights: Tensor | None
    ) -> dict[str, Tensor]:
        def of(planes: Any) -> dict[str, Tensor]:
            factors = scale if scale is None else scale[planes]
            keep = mask if mask is None else mask[:, planes]
            columns = ensemble_stats(members[:, :, planes], target[:, planes], factors, keep, weights)._asdict()
            covered = columns.pop("levels").cumsum(1)
            columns |= {name: covered[:, at].clone() for name in self.of_ensemble if (at := coverage_level(name))}
            return columns | {"ranks": columns["ranks"].sum(0)[None], "covered": covered[:, 10:100:10].sum(0)[None]}

        columns = of(slice(None))
        for field, planes in self.channels.planes_by_field(target.shape[1]).items() if self.ensembles_by_field else ():
            run = slice(int(planes[0]), int(planes[-1]) + 1)  # indexing by a list makes the host wait for a GPU
            own = of(run if run.stop - run.start == len(planes) else planes.tolist())
            columns |= {f"field/{field}/{name}": own[name] for name in own if name not in ("ranks", "covered")}
        return columns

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
        out = {}
        scored = np.sign(sums.all.points)
        even = weights is None and np.count_nonzero(scored) == len(scored)
        weights = scored if weights is None else scored * weights

        def mean(values: np.ndarray) -> Measure:
            return Measure(ratio, (values if even else np.where(scored, values, 0) * weights, weights))

        for name, function in self.metrics.items():
            if function is None and name in FIELD_METRICS:
                out[name] = mean(FIELD_METRICS[name].per_sample(sums))
            elif function is None and sums.has_ensemble:
                out[name] = ENSEMBLE_METRICS[name](sums, members) if name in ENSEMBLE_METRICS else coverage(sums, name)
            elif function is not None and sums.planes is None:
                for key, column in sums.columns.items():
                    kind, _, label = key.partition("/")
                    if kind in ("sample", "batch") and f"{label}/".startswith(f"{name}/"):
                        measure = mean(column)
                        out[label] = measure if kind == "sample" else Measure(weighted_mean, measure.terms, False)
        return out


def weighted_mean(products: np.ndarray, weights: np.ndarray) -> float:
    """For values that belong to a batch: its samples are not independent, so there is no standard error."""
    return products.sum() / weights.sum()


def on_host(columns: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: column.numpy(force=not column.is_cpu or column.requires_grad) for name, column in columns.items()}
