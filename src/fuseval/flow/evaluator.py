"""Validation by sampling: integrate from fixed noise, denormalize, score."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.internals import unwrap
from ..fields.batches import Key
from ..fields.channels import TargetFields
from ..fields.evaluator import SurrogateEvaluator
from ..fields.metrics import resolve
from ..fields.samples import Samples
from ..fields.scorer import Scorer
from ..fields.workload import RowWorkload
from ..report import Sweep
from .noise import Noise
from .sampling import Sampling
from .solvers import TABLES, check_steps

_SHARED = inspect.signature(SurrogateEvaluator.__init__).parameters.keys()
_LEAD_STRIDE = 1_000_003  # between the positions that seed one batch's noise at consecutive leads


class FlowEvaluator(SurrogateEvaluator):
    """Samples a flow from fixed noise and scores the result; a call returns `{metric: value}`.

    The arguments up to `ensemble_size` are those of flowpde's `FlowEvaluator`.
    All are attributes, read anew on each call.

    Args:
        objective: a `VelocityField`, a flowpde objective, or anything with
            `sample(condition=, n_steps=, solver=, x_init=)`.
        noise: "batch" draws flowpde's noise; "sample" seeds by sample, so the batch size stops mattering.
        times: the solver's time grid, rising or falling, in place of `n_steps` steps from 0 to 1.
        noise_scale: the standard deviation of the initial noise, such as EDM's largest sigma.
        euler_last: make the last step an Euler step, for a velocity that is singular at the end.
        decode: a function from the flow's final state to the target's shape.
        latent_shape: of one sample's state, if that is not the target's.
        ensemble_chunk_size: a cap on the batches of members that are merged into one model call.
        options: those of `SurrogateEvaluator`, on batches, units, metrics and the engine. Any others go to `sample()`.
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
        noise: str = "batch",
        times: Sequence[float] | None = None,
        noise_scale: float = 1.0,
        euler_last: bool = False,
        decode: Callable[[Tensor], Tensor] | None = None,
        latent_shape: Sequence[int] | None = None,
        ensemble_chunk_size: int | None = None,
        **options: Any,
    ) -> None:
        self.objective = objective
        self.n_steps = n_steps
        self.solver = solver
        self.times = times
        self.euler_last = euler_last
        self.solver_kwargs = {name: value for name, value in options.items() if name not in _SHARED}
        self.noise = noise
        self.noise_scale = noise_scale
        self.decode = decode
        self.latent_shape = latent_shape
        self.ensemble_size = max(1, int(ensemble_size))
        self.ensemble_chunk_size = ensemble_chunk_size
        self._noise = Noise()
        own = unwrap(objective)
        super().__init__(
            data_loader,
            target_key=getattr(own, "target_key", None) if target_key is None else target_key,
            condition_key=getattr(own, "condition_key", None) if condition_key is None else condition_key,
            max_batches=max_batches,
            normalizer=normalizer,
            target_fields=target_fields,
            metrics=metrics,
            seed=seed,
            **{name: value for name, value in options.items() if name in _SHARED},
        )

    def sweep(self, n_steps: Sequence[int] | int | None = None, solver: Sequence[str] | str | None = None) -> Sweep:
        """Score every combination of step count and fixed-step solver, on the same noise."""
        counts = np.atleast_1d(self.n_steps if n_steps is None else n_steps).tolist()
        solvers = np.atleast_1d(self.solver if solver is None else solver).tolist()
        if self.times is not None or not (counts and solvers) or not set(solvers) <= TABLES.keys():
            raise ValueError(f"a sweep needs step counts rather than times=, and solvers among {', '.join(TABLES)}.")
        rows = Sweep()
        trial = copy.copy(self)
        for trial.solver, trial.n_steps in itertools.product(solvers, counts):
            stages = len(TABLES[trial.solver])
            calls = (trial.n_steps - 1) * stages + (1 if self.euler_last else stages)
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
        self._check_choice("noise")
        self._check_count("ensemble_size", 1)
        self._check_count("ensemble_chunk_size", 1, optional=True)
        if self.n_steps is not None:
            check_steps(self.n_steps)
        if not 0 <= self.noise_scale < math.inf:
            raise ValueError(f"noise_scale is {self.noise_scale!r}; expected a finite number of at least 0.")
        if self.latent_shape is not None and self.decode is None:
            raise ValueError("latent_shape= needs decode=, a function from such a state to the target's shape.")
        return super()._scorer()

    def _workload(self, scorer: Scorer) -> RowWorkload:
        solve = self.n_steps, self.solver, self.times, self.solver_kwargs
        return Sampling(self.objective, scorer, *solve, self.ensemble_chunk_size, self.euler_last, self.decode)

    def _drawer(self, sampling: Sampling) -> Callable[[Samples, Sequence[int], int], Tensor]:
        """For one pass, a function from a batch, the shape of its prediction and a lead to `(E, B, ...)` noise."""
        objective = unwrap(self.objective)
        draw = self._noise.drawer(objective, self.seed, self.ensemble_size, sampling.device, sampling.state_dtype)

        def noise(samples: Samples, shape: Sequence[int], lead: int) -> Tensor:
            if samples.target.is_complex() and self.decode is None:
                raise TypeError(
                    "the target is complex, and a flow's state is real. Pass latent_shape=, with a last axis of 2, and "
                    "decode=torch.view_as_complex."
                )
            place = samples.place
            positions = [
                at + lead * _LEAD_STRIDE for at in (place.indices if self.noise == "sample" else [place.number])
            ]
            row = shape[1:] if self.latent_shape is None else self.latent_shape
            if samples.sizes is None or self.noise == "batch":
                x = draw(positions, torch.Size([shape[0], *row]))
            else:
                meshes = zip(positions, samples.sizes, strict=True)
                x = torch.cat([draw([at], torch.Size([points, *row])) for at, points in meshes], 1)
            return x if self.noise_scale == 1 else x * float(self.noise_scale)

        return noise

    def _batches(self, sampling: Any, batches: Iterator[Samples]) -> Iterator[Any]:
        """The batches on the device, with noise for each member."""
        noise = self._drawer(sampling)
        for samples in batches:
            expected = samples.expected(sampling.device, sampling.scorer.takes_condition)
            yield sampling.draws(noise(samples, samples.output_shape, 0), samples.condition, expected)
