"""Validation by rolling out: feed each prediction back, and score it lead by lead."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.internals import unwrap
from ..deterministic.prediction import Prediction
from ..fields import well
from ..fields.batches import Key, Reader
from ..fields.draws import Draws, Expected
from ..fields.functions import declared
from ..fields.metrics import resolve
from ..fields.samples import Samples
from ..fields.scorer import Scorer
from ..fields.truth import Pair
from ..fields.workload import RowWorkload
from ..flow.evaluator import FlowEvaluator
from ..flow.sampling import Sampling, sampler_of
from ..runtime.loading import delivered
from ..runtime.passes import Pass
from ..runtime.plan import READ_AHEAD_BYTES
from .shapes import fitted
from .trajectories import Stepping, Trajectories

# The arguments that only a sampled model has a use for, with their defaults.
_OF_SAMPLING = {
    name: inspect.signature(FlowEvaluator).parameters[name].default
    for name in ("n_steps", "solver", "times", "euler_last", "ensemble_size", "noise_scale", "decode", "latent_shape")
}


class Rollout(NamedTuple):
    """A batch's trajectories, and the way to the model's input for their next lead."""

    trajectories: Trajectories
    draws: Callable[[Trajectories], Draws]

    @property
    def nbytes(self) -> int:
        return _bytes(self.trajectories.samples) * self.trajectories.stepping.members


class RolloutEvaluator(FlowEvaluator):
    """Feeds a model its own predictions, and scores each lead; a call returns `{metric: value}` over all leads.

    The condition is the history, `(B, T_in, C, *grid)`, and the target `(B, T_out, C, *grid)`. A deterministic model is
    called with the history, the constants and the forcing as the channels of one `(B, channels, *grid)` tensor. A flow,
    or anything else with `sample()`, gets that tensor as its condition.

    Args:
        call: `call(model, history)`, in the loader's layout, for a deterministic model. It also gets those of
            `constants`, `forcing` and `graph` that it declares.
        n_leads: how many leads to predict; by default all of the target's.
        increments: the model predicts the change from the state before.
        leads_per_call: how many states the model returns at once, as `(B, leads * C, *grid)`.
        constant_key: where a batch holds `(B, K, *grid)` fields or `(B, K)` numbers that do not change.
        forcing_key: where it holds `(B, T_out, F, *grid)` fields or `(B, T_out, F)` numbers: an input for each lead.
        threshold: of the first metric, or a dict by metric. Adds `valid_leads`: how many leads stay within it.
        options: those of `FlowEvaluator`.
    """

    def __init__(
        self,
        model: Any,
        data_loader: Iterable[Any],
        *,
        call: Callable[..., Tensor] | None = None,
        n_leads: int | None = None,
        increments: bool = False,
        leads_per_call: int = 1,
        constant_key: Key | None = None,
        forcing_key: Key | None = None,
        threshold: float | Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        self.call = call
        self.n_leads = n_leads
        self.increments = increments
        self.leads_per_call = leads_per_call
        self.constant_key = constant_key
        self.forcing_key = forcing_key
        self.threshold = threshold
        super().__init__(model, data_loader, **options)

    @property
    def model(self) -> Any:
        return self.objective

    @model.setter
    def model(self, model: Any) -> None:
        self.objective = model

    def __repr__(self) -> str:
        return f"RolloutEvaluator(n_leads={self.n_leads}, metrics={list(resolve(self.metrics))})"

    def _is_sampled(self) -> bool:
        return self.call is None and sampler_of(unwrap(self.model)) is not None

    def _scorer(self) -> Scorer:
        self._check_count("n_leads", 1, optional=True)
        self._check_count("leads_per_call", 1)
        if not isinstance(self.increments, bool):
            raise TypeError(
                f"increments is {self.increments!r}; expected True or False. Scale the model's result in call=."
            )
        if not self._is_sampled():
            self._refuse_sampling()
        scorer = super()._scorer()
        scorer.ensembles_by_field = True
        scorer.needs.add("layout")
        if self.threshold is not None:
            first = next(iter(scorer.metrics))
            scorer.threshold = dict(self.threshold) if isinstance(self.threshold, Mapping) else {first: self.threshold}
            for name, limit in scorer.threshold.items():
                if not isinstance(limit, Real) or not {name, name.partition("/")[0]} & scorer.metrics.keys():
                    raise ValueError(
                        f"threshold is {self.threshold!r}; expected a number, or a dict of numbers for some of the "
                        f"metrics {', '.join(scorer.metrics)}."
                    )
        return scorer

    def _refuse_sampling(self) -> None:
        if self.solver_kwargs:
            raise TypeError(f"RolloutEvaluator got an unexpected keyword argument {min(self.solver_kwargs)!r}.")
        for name, default in _OF_SAMPLING.items():
            value = getattr(self, name)
            if value is not None and (default is None or value != default):
                raise ValueError(
                    f"{name}= needs a model that is sampled; got a deterministic one. Pass a VelocityField or an "
                    "object with sample(), without call=. The length of the rollout is n_leads=."
                )

    def _workload(self, scorer: Scorer) -> RowWorkload:
        if self._is_sampled():
            return super()._workload(scorer)
        return Prediction(self.model, self.call, scorer, keywords=True)

    def _reader(self, workload: RowWorkload) -> Reader:
        keys: dict[str, Any] = {"constant_key": self.constant_key, "forcing_key": self.forcing_key}
        return replace(super()._reader(workload), rollout=True, optional_condition=False, **keys)

    def _increment_map(self, workload: RowWorkload) -> tuple[Tensor, Tensor] | None:
        """The Well normalizes increments by statistics of their own."""
        normalizer = self._normalizer()
        if not (self.increments and well.is_well_normalization(normalizer)):
            return None
        mean, scale = well.affine_map(normalizer, increments=True)
        unit = well.affine_map(normalizer)[1]
        both = delivered(torch.stack([mean / unit, scale / unit]), workload.device, workload.state_dtype)
        return both[0], both[1]

    def _batches(self, workload: Any, batches: Iterator[Samples]) -> Iterator[Rollout]:
        stepping = Stepping(
            workload.device,
            workload.state_dtype,
            self.ensemble_size,
            self.leads_per_call,
            self.increments,
            self._increment_map(workload),
            as_given=self.call is not None,
            with_condition=workload.scorer.takes_condition,
        )
        draws = self._sampled(workload) if workload.samples else self._predicted(workload)
        for samples in batches:
            samples = fitted(samples, self.n_leads)
            # The loader may be asked for more while this one is in use.
            if _bytes(samples) < READ_AHEAD_BYTES or workload.device.type != "cpu":
                samples = samples.owned()
            yield Rollout(Trajectories(samples, stepping), draws)

    def _predicted(self, prediction: Prediction) -> Callable[[Trajectories], Draws]:
        names = declared(self.call)

        def draws(trajectories: Trajectories) -> Draws:
            condition = trajectories.stacked() if self.call is None else trajectories.given(names)
            return prediction.draws(condition, _expected(trajectories))

        return draws

    def _sampled(self, sampling: Sampling) -> Callable[[Trajectories], Draws]:
        noise = self._drawer(sampling)

        def draws(trajectories: Trajectories) -> Draws:
            rows, channels, *grid = trajectories.shape
            x = noise(trajectories.samples, (rows, self.leads_per_call * channels, *grid), trajectories.lead)
            condition = trajectories.stacked()
            graph = trajectories.graph
            return sampling.draws(
                x, condition if graph is None else (condition, graph), _expected(trajectories), shared=False
            )

        return draws

    def _pairs(self, one: Pass[Draws], batches: Iterator[Rollout]) -> Iterator[Pair]:
        """Several small batches advance together where a program serves them, so that their rows can be merged."""
        batches = iter(functools.partial(one.load, batches), None)
        rollouts = _topped_up([], one, batches)
        if rollouts:
            one.count *= rollouts[0].trajectories.samples.place.leads
        while rollouts:
            waiting = iter(rollouts)
            inputs = [rollout.draws(rollout.trajectories) for rollout in rollouts]
            for draws, outputs in one.map(iter(inputs), loaded=True):
                for expected, rows in draws.split(outputs):
                    yield from next(waiting).trajectories.advance(expected.decoded(rows))
            rollouts = _topped_up([rollout for rollout in rollouts if not rollout.trajectories.done], one, batches)


def _expected(trajectories: Trajectories) -> Expected:
    # The first lead has the smallest error, so rounding shows there first. Later ones amplify both alike.
    return Expected(trajectories.shape[0], trajectories.preview, telling=trajectories.lead == 0)


def _bytes(samples: Samples) -> int:
    """What a batch holds while it is rolled out."""
    return sum(values.nbytes for values in (samples.condition, samples.target, samples.forcing) if values is not None)


def _topped_up(rollouts: list[Rollout], one: Pass[Draws], batches: Iterator[Rollout]) -> list[Rollout]:
    """With the next batch if there is none; and, where a program serves them, with more until the budget is spent."""
    ahead = one.is_compiled() and not one.pauses
    held = sum(rollout.nbytes for rollout in rollouts)
    while (not rollouts or (ahead and held < one.read_ahead())) and (rollout := next(batches, None)):
        rollouts.append(rollout)
        held += rollout.nbytes
    return rollouts
