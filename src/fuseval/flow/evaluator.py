"""Validation by sampling: integrate from fixed noise, denormalize, score."""

import contextlib
import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.engine import Engine
from ..engine.evaluator import Evaluator
from ..engine.guard import Guard
from ..engine.internals import unwrap
from ..engine.job import Outputs
from ..engine.ranks import Ranks
from ..engine.source import Batch, delivered
from ..fields.batches import Key, unpack
from ..fields.channels import TargetFields, checked_fields
from ..fields.masks import broadcast_mask
from ..fields.metrics import resolve
from ..fields.scorer import Scorer
from ..fields.tally import Share, Tally, Truth, summarise
from ..report import Sweep
from ..report.naming import listed
from .job import Draws, Sampling
from .noise import Noise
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
        tune, compile, precision, graphs, process_group, progress: see `Engine`.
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
        self.engine = Engine(tune, compile, precision, graphs, process_group, progress)
        self._noise = Noise()
        self._scorer()

    def __call__(self) -> dict[str, float]:
        self._report = None
        scorer, job, ranks = self._scorer(), self._job(), Ranks(self.engine.process_group)

        def share() -> Share:
            tally = Tally(scorer, self.keep_worst)
            with Guard(self.objective, job.device, self.seed, grad=False)():
                batches, count = self.engine.source.open(self.data_loader, self.seed, self.max_batches, ranks)
                with contextlib.closing(batches):
                    self._sample(self.engine, job, self._read(job, batches), count, tally.add)
                return tally.close()

        self._report = summarise(
            ranks.gather(share, job.device), scorer, self.ensemble_size, self.average, self.keep_worst
        )
        return dict(self._report.metrics)

    def predictions(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's `(E, B, C, *grid)` members and `(B, C, *grid)` target, in physical units.

        The model is as you left it between batches. Every process yields all of them.
        """
        scorer, job, engine = self._scorer(), self._job(), dataclasses.replace(self.engine, progress=False)
        guard, ready = Guard(self.objective, job.device, self.seed, grad=False), []
        with guard(resumable=True):
            batches = self.engine.source.open(self.data_loader, self.seed, self.max_batches, Ranks())[0]
        with contextlib.closing(batches):
            stream = self._read(job, batches)
            while True:
                with guard(resumable=True):
                    self._sample(
                        engine,
                        job,
                        itertools.islice(stream, 1),
                        1,
                        lambda m, t: ready.append(scorer.physical(m, t.target)),
                    )
                if not ready:
                    return
                yield ready.pop()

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

    def _job(self) -> Sampling:
        return Sampling(
            self.objective, self.n_steps, self.solver, self.times, self.solver_kwargs, self.ensemble_chunk_size
        )

    def _read(self, job: Sampling, batches: Iterator[Batch]) -> Iterator[tuple[list[Draws], Truth]]:
        """Move this rank's batches to the device, and give each member its noise."""
        position, keys = 0, (self.condition_key, self.target_key, self.mask_key)
        draw = self._noise.drawer(unwrap(self.objective), self.seed, self.ensemble_size, job.device, job.state_dtype)
        for number, data, indices, owned in batches:
            condition, target, mask = unpack(data, number, *keys, self.prepare, optional_condition=not job.flat)
            if indices is None or len(indices) != len(target):
                indices = range(position, position + len(target))
            position += len(target)
            if owned and len(target):
                noise = draw(indices if self.noise == "sample" else [number], target.shape)
                target = delivered(target, job.device)
                mask = mask if mask is None else broadcast_mask(delivered(mask, job.device), target)
                yield job.draws(noise, condition), Truth(number, indices, target, mask)

    def _sample(
        self, engine: Engine, job: Sampling, stream: Iterator[tuple[list[Draws], Truth]], count: int | None,
        score: Callable[[Tensor, Truth], None],
    ) -> None:  # fmt: skip
        """The engine returns rows in order, but in pieces of its own; hand them to `score` batch by batch."""
        truths: deque[Truth] = deque()
        done: list[Tensor] = []

        def members() -> Iterator[Draws]:
            for draws, truth in stream:
                truths.append(truth)
                yield from draws

        def consume(_: Draws, outputs: Outputs) -> None:
            rows = outputs["x"]
            while len(rows):
                missing = self.ensemble_size * len(truths[0].target) - sum(map(len, done))
                done.append(rows[:missing])
                if len(rows) >= missing:
                    truth = truths.popleft()
                    score((torch.cat(done) if len(done) > 1 else done[0]).view(-1, *truth.target.shape), truth)
                    done.clear()
                rows = rows[missing:]

        engine.run(job, members(), count and count * self.ensemble_size, consume)
