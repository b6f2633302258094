"""Validation by sampling: integrate from fixed noise, denormalize, score."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from ..compiler.internals import unwrap
from ..fields.accumulator import Accumulator, Share, Truth, summarise
from ..fields.batches import Key, unpack
from ..fields.channels import TargetFields, checked_fields
from ..fields.masks import broadcast_mask
from ..fields.metrics import resolve
from ..fields.scorer import Scorer
from ..report import Sweep
from ..report.naming import listed
from ..runtime.evaluator import Evaluator
from ..runtime.loading import Batches, delivered
from ..runtime.runtime import Open, Results, Runtime
from .draws import Draws
from .noise import Noise
from .sampling import Sampling, ensembles
from .solvers import TABLES, check_steps


class MetricList(list[Any]):
    """A list that also answers to `.metrics`, as flowpde's `EvalMetrics` does."""

    @property
    def metrics(self) -> list[Any]:
        return list(self)


class FlowEvaluator(Evaluator):
    """Samples a flow from fixed noise and scores the result; a call returns `{metric: value}`.

    The arguments up to `ensemble_size`, and `solver_kwargs`, are those of flowpde's `FlowEvaluator`.
    All are attributes, read anew on each call.

    Args:
        objective: a `VelocityField`, a flowpde objective, or anything with
            `sample(condition=, n_steps=, solver=, x_init=)`.
        average: "sample" weighs every sample the same; "batch" every batch, as flowpde does.
        noise: "batch" draws flowpde's noise; "sample" seeds by sample, so the batch size stops mattering.
        times: the solver's time grid, rising or falling, in place of `n_steps` steps from 0 to 1.
        prepare: a function from a batch to `(condition, target)`, in place of the two keys.
        mask_key: where a batch holds a mask that is True or 1 at the points to score.
        denormalize: a function back to physical units, in place of `normalizer`.
        target_normalized: False if the loader's targets are already in physical units.
        spacing: of the grid, for `h1_physical`; by default that of a unit domain.
        bands: the wavenumbers at which the middle spectral band starts and ends.
        keep_worst: how many of the worst samples the report keeps whole, for its plot.
        ensemble_chunk_size: a cap on the batches of members that are merged into one model call.
        tune, compile, precision, graphs, process_group, progress: see `Options`.
    """

    def __init__(
        self,
        objective: Any,
        data_loader: Iterable[Any],
        target_key: Key | None = None,
        condition_key: Key | None = None,
        n_steps: int = 50,
        solver: str = "euler",
        max_batches: int | None = None,
        normalizer: Any = None,
        target_fields: TargetFields = None,
        metrics: Any = None,
        seed: int = 0,
        ensemble_size: int = 1,
        *,
        average: str = "sample",
        noise: str = "batch",
        times: Sequence[float] | None = None,
        prepare: Callable[[Any], tuple[Any, Tensor]] | None = None,
        mask_key: Key | None = None,
        denormalize: Callable[[Tensor], Tensor] | None = None,
        target_normalized: bool = True,
        spacing: float | Sequence[float] | None = None,
        bands: Sequence[float] = (4, 12),
        keep_worst: int = 0,
        ensemble_chunk_size: int | None = None,
        tune: bool = True,
        compile: bool = False,
        precision: str = "full",
        graphs: bool | None = None,
        process_group: Any = None,
        progress: bool | None = None,
        **solver_kwargs: Any,
    ) -> None:
        self.objective, self.data_loader, self.max_batches = objective, data_loader, max_batches
        self.target_key = getattr(unwrap(objective), "target_key", "target") if target_key is None else target_key
        self.condition_key = (
            getattr(unwrap(objective), "condition_key", "input") if condition_key is None else condition_key
        )
        self.mask_key, self.prepare = mask_key, prepare
        self.n_steps, self.solver, self.times, self.solver_kwargs = n_steps, solver, times, solver_kwargs
        self.normalizer, self.denormalize, self.target_normalized = normalizer, denormalize, target_normalized
        self.target_fields = checked_fields(target_fields)
        self.metrics = MetricList(listed(metrics or ["rel_l2"]))
        self.average, self.spacing, self.bands, self.keep_worst = average, spacing, bands, keep_worst
        self.seed, self.noise = seed, noise
        self.ensemble_size, self.ensemble_chunk_size = max(1, int(ensemble_size)), ensemble_chunk_size
        self.runtime = Runtime(tune, compile, precision, graphs, process_group, progress)
        self._noise = Noise()
        self._scorer()

    def __call__(self) -> dict[str, float]:
        self._report = None
        sampling = self._sampling()
        scorer = sampling.scorer

        def score(results: Results[Draws]) -> Share:
            accumulator = Accumulator(scorer, self.keep_worst)
            for draws, outputs in results:
                for members, truth in ensembles(draws, outputs["x"]):
                    accumulator.add(members, truth)
            return accumulator.close()

        shares = self.runtime.run(sampling, self._batches(sampling), self.seed, score)
        self._report = summarise(shares, scorer, self.ensemble_size, self.average, self.keep_worst)
        return dict(self._report.metrics)

    def predictions(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's `(E, B, C, *grid)` members and `(B, C, *grid)` target, in physical units.

        The model is as you left it between batches. Every process yields all of them.
        """
        sampling = self._sampling()

        def physical(results: Results[Draws]) -> Iterator[tuple[Tensor, Tensor]]:
            for draws, outputs in results:
                for members, truth in ensembles(draws, outputs["x"]):
                    yield sampling.scorer.physical(members, truth.target)

        return self.runtime.iterate(sampling, self._batches(sampling), self.seed, physical)

    def sweep(self, n_steps: Sequence[int] | int | None = None, solver: Sequence[str] | str | None = None) -> Sweep:
        """Score every combination of step count and fixed-step solver, on the same noise."""
        counts = np.atleast_1d(self.n_steps if n_steps is None else n_steps).tolist()
        solvers = np.atleast_1d(self.solver if solver is None else solver).tolist()
        if self.times is not None or not (counts and solvers) or not set(solvers) <= TABLES.keys():
            raise ValueError(f"a sweep needs step counts rather than times=, and solvers among {', '.join(TABLES)}.")
        rows, trial = Sweep(), copy.copy(self)
        for trial.solver, trial.n_steps in itertools.product(solvers, counts):
            calls = trial.n_steps * len(TABLES[trial.solver])
            rows.append({"solver": trial.solver, "n_steps": trial.n_steps, "model_calls": calls} | trial())
        rows.ideals = {name: measure.ideal for name, measure in trial.report().measures.items()}
        return rows

    def release(self) -> None:
        super().release()
        self._noise.release()

    def __repr__(self) -> str:
        return (
            f"FlowEvaluator(solver={self.solver}, n_steps={self.n_steps}, "
            f"ensemble_size={self.ensemble_size}, metrics={list(resolve(self.metrics))})"
        )

    def _scorer(self) -> Scorer:
        """Check the attributes, and read those that concern scoring."""
        for name in ("average", "noise"):
            if getattr(self, name) not in ("sample", "batch"):
                raise ValueError(f"{name} is {getattr(self, name)!r}; expected 'sample' or 'batch'.")
        for name, least in (("ensemble_size", 1), ("ensemble_chunk_size", 1), ("keep_worst", 0)):
            value = getattr(self, name)
            unset = value is None and name != "ensemble_size"
            if not (unset or (isinstance(value, Integral) and int(value) >= least)):
                raise ValueError(f"{name} is {value!r}; expected a whole number of at least {least}.")
        if self.n_steps is not None:
            check_steps(self.n_steps)
        units = self.normalizer, self.target_fields, self.denormalize, self.target_normalized
        scorer = Scorer(self.metrics, *units, self.spacing, self.bands)
        scorer.check_members(self.ensemble_size)
        return scorer

    def _sampling(self) -> Sampling:
        solve = self.n_steps, self.solver, self.times, self.solver_kwargs
        return Sampling(self.objective, self._scorer(), *solve, self.ensemble_chunk_size)

    def _batches(self, sampling: Sampling) -> Open[Draws]:
        """This rank's batches on the device, with noise for each member."""
        keys = self.condition_key, self.target_key, self.mask_key
        device = sampling.device
        draw = self._noise.drawer(unwrap(self.objective), self.seed, self.ensemble_size, device, sampling.state_dtype)

        def with_noise(batches: Batches) -> Iterator[Draws]:
            position = 0
            for number, data, indices, owned in batches:
                condition, target, mask = unpack(
                    data, number, *keys, self.prepare, optional_condition=not sampling.flat
                )
                if indices is None or len(indices) != len(target):
                    indices = range(position, position + len(target))
                position += len(target)
                if owned and len(target):
                    noise = draw(indices if self.noise == "sample" else [number], target.shape)
                    target = delivered(target, device)
                    mask = mask if mask is None else broadcast_mask(delivered(mask, device), target)
                    yield sampling.draws(noise, condition, Truth(number, indices, target, mask))

        return self.runtime.read(self.data_loader, self.seed, self.max_batches, with_noise)
