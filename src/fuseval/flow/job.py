"""Sampling as the engine sees it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..engine.evaluator import placement
from ..engine.internals import tree_flatten, tree_unflatten, unwrap
from ..engine.job import Blocked, Job, Outputs, Runner, Unfit
from ..engine.source import delivered
from ..fields.stock import stock_network
from .solvers import TABLES, integrate, schedule
from .velocity import VelocityField, checked

if TYPE_CHECKING:
    from ..engine.program import Tracer


@dataclass(frozen=True)
class Draws:
    """Noise and condition for some samples, each of which becomes one member of an ensemble."""

    x: Tensor
    leaves: list[Any]  # of the condition
    nest: Any

    @property
    def condition(self) -> Any:
        return self.leaves[0] if self.nest is None else tree_unflatten(self.leaves, self.nest)

    @property
    def costs(self) -> np.ndarray:
        return np.ones(len(self.x), np.int64)

    @functools.cached_property
    def layout(self) -> Hashable | None:
        kinds: list[Any] = [self.x.shape[1:], str(self.nest)]
        for leaf in self.leaves:
            if isinstance(leaf, Tensor) and leaf.shape[:1] == self.x.shape[:1]:
                kinds.append((leaf.shape[1:], leaf.dtype))
            elif leaf is None:
                kinds.append(None)
            else:
                return None
        return tuple(kinds)

    @property
    def why_whole(self) -> str | None:
        return None if self.layout else "the condition holds more than tensors with a row per sample"

    def tensors(self) -> list[Tensor]:
        return [self.x, *(leaf for leaf in self.leaves if isinstance(leaf, Tensor))]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Draws":
        rest = iter(tensors[1:])
        return Draws(tensors[0], [next(rest) if isinstance(v, Tensor) else v for v in self.leaves], self.nest)

    for_replay = with_tensors

    def owned(self) -> "Draws":
        return self

    def take(self, start: int, stop: int) -> "Draws":
        return self.with_tensors([value[start:stop] for value in self.tensors()])

    def merge(self, others: Sequence["Draws"]) -> "Draws":
        return self.with_tensors([torch.cat(p) for p in zip(*(d.tensors() for d in (self, *others)), strict=True)])

    def poisoned(self, factor: float) -> "Draws":
        return self.with_tensors([value * factor if value.is_floating_point() else value for value in self.tensors()])


def _declared_device(objective: Any) -> Any:
    with contextlib.suppress(StopIteration):  # flowpde's answer for a model without parameters
        return getattr(objective, "model_device", None)


class Sampling(Job[Draws]):
    """Our own solver loop where it may replace the objective's `sample()`, and that method elsewhere."""

    unit, least_cost, grad, poisons = "rows", 1, False, (1e6, -1e6)
    regroups_branching, fuses, recurring = False, False, True

    def __init__(
        self,
        objective: Any,
        n_steps: int,
        solver: str,
        times: Any,
        options: Mapping[str, Any],
        most_batches: int | None,
    ) -> None:
        objective = unwrap(objective)
        sampler = getattr(objective, "sample", None) or getattr(getattr(objective, "flow", None), "sample", None)
        if sampler is None:
            raise AttributeError(
                f"{type(objective).__name__} exposes no sample(), so it can't be validated by sampling. "
                "Wrap a velocity model in fuseval.VelocityField."
            )
        self.flat = not isinstance(objective, VelocityField)  # flowpde's models take (B, D) and a (B, 1) time
        ours = getattr(sampler, "__func__", None) is VelocityField.sample
        network = objective if ours else stock_network(objective)
        self.own_loop = network is not None and solver in TABLES and not options and not (n_steps is times is None)
        self.obstacle = None if self.own_loop else "the objective's own sample() runs"
        self.model = network if self.own_loop else objective
        device, self.dtype = placement(objective)
        self.device = torch.device(_declared_device(objective) or device or "cpu")
        self.state_dtype = torch.promote_types(self.dtype, torch.float32)
        self.key, self.most_batches, self.halt = id(self.model), most_batches, threading.Event()
        self.stages = schedule(solver, n_steps, times, self.state_dtype) if self.own_loop else ()
        # Models often vanish at both ends of the time axis, so the checks' second call stops short of the end.
        self.late = self.stages[-min(2, len(TABLES[solver]))].time if self.stages else 0.0
        self.variant, self.repeats = self.stages, len(self.stages) / 2
        options = {"n_steps": n_steps, "solver": solver, **options} | ({} if times is None else {"times": times})
        self.sample = functools.partial(sampler, **options)

    def draws(self, noise: Tensor, condition: Any) -> list[Draws]:
        """A `Draws` for each member's noise, `(E, B, ...)`."""

        def prepared(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if self.own_loop and self.flat:
                return delivered(leaf, self.device, self.dtype).reshape(len(leaf), -1)
            return delivered(leaf, self.device, self.dtype if leaf.is_floating_point() and not self.flat else None)

        leaves, nest = ([condition], None) if isinstance(condition, Tensor) else tree_flatten(condition)
        if isinstance(condition, Tensor) and self.own_loop and self.flat and len(condition) not in (1, noise.shape[1]):
            raise ValueError(f"the condition has {len(condition)} samples and the target {noise.shape[1]}.")
        leaves = [prepared(leaf) for leaf in leaves]
        return [Draws(x.reshape(len(x), -1) if self.flat else x, leaves, nest) for x in noise]

    def _callable(self, model: Any) -> Any:
        """A model in half precision gets its inputs in that; the state stays in float32."""
        dtype = self.dtype
        return (
            model if dtype == self.state_dtype else lambda x, condition, t: model(x.to(dtype), condition, t.to(dtype))
        )

    def _solve(self, velocity: Callable[[Tensor, float], Tensor], x: Tensor, brief: bool) -> Outputs:
        if brief:
            return {"first": velocity(x, self.stages[0].time).clone(), "last": velocity(x, self.late)}
        return {"x": integrate(velocity, x, self.stages, self.halt)}

    def _time_shape(self, rows: int) -> tuple[int, ...]:
        return (rows, 1) if self.flat else (rows,)

    def runner(self, model: Any) -> Runner[Draws]:
        call = self._callable(model)

        def solve(draws: Draws, brief: bool) -> Outputs:
            condition, shape, full = draws.condition, self._time_shape(len(draws.x)), draws.x.new_full
            return self._solve(lambda x, time: checked(call(x, condition, full(shape, time)), x), draws.x, brief)

        def sample(draws: Draws, brief: bool) -> Outputs:
            result = self.sample(condition=draws.condition, x_init=draws.x)
            if not isinstance(result, Tensor) or result.numel() != draws.x.numel():
                got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
                raise ValueError(f"sample() returned {got} for noise of shape {tuple(draws.x.shape)}.")
            return {"x": result.reshape(draws.x.shape).clone()}

        return solve if self.own_loop else sample

    def traced(self, tracer: "Tracer", chunks: Sequence[Draws], pad: bool) -> Runner[Draws]:
        if chunks[0].why_whole:
            raise Blocked(chunks[0].why_whole)
        example, times = chunks[0], [stage.time for stage in self.stages]
        times.insert(0, times[len(times) // 2])  # the time that is recorded, and so checked too
        (x, *context), size, layout = example.tensors(), len(example.x), example.layout
        t = x.new_full(self._time_shape(size), times[0])
        # The model gets a copy of `t`, because it may write to it.
        call = self._callable(self.model)
        program = tracer(lambda: {"v": checked(call(x, example.condition, t.clone()), x)}, [x], context, t, times)

        def run(draws: Draws, brief: bool) -> Outputs:
            count, tensors = len(draws.x), draws.tensors()
            if draws.layout != layout or count > size or (count < size and not pad):
                raise Unfit("the batches vary in shape")
            if count < size:
                tensors = [torch.cat([v, v[-1:].expand(size - count, *v.shape[1:])]) for v in tensors]
            replay = program.given(tensors[1:])
            outputs = self._solve(lambda x, time: replay([x], time)["v"], tensors[0], brief)
            return {name: value[:count] for name, value in outputs.items()}

        return run
