"""Sampling as the runtime sees it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import Bound, Input, Role, Rows
from ..compiler.internals import unwrap
from ..compiler.program import Sizes
from ..compiler.tracing.tracer import Function
from ..fields.draws import Draws, Expected, drawn
from ..fields.functions import mapped
from ..fields.scorer import Scorer
from ..fields.stock import stock_network
from ..fields.workload import RowWorkload
from ..runtime.evaluator import placement
from ..runtime.isolation import isolated_eval
from ..runtime.workload import Outputs, Watch
from .solvers import TABLES, integrate, schedule
from .velocity import VelocityField, checked


def sampler_of(objective: Any) -> Any:
    """Its `sample` method, or None."""
    return getattr(objective, "sample", None) or getattr(getattr(objective, "flow", None), "sample", None)


def _declared_device(objective: Any) -> Any:
    with contextlib.suppress(StopIteration):  # flowpde's answer for a model without parameters
        return getattr(objective, "model_device", None)


class Sampling(RowWorkload):
    """Our own solver loop where it may replace the objective's `sample()`, and that method elsewhere."""

    samples = True

    def __init__(
        self,
        objective: Any,
        scorer: Scorer,
        n_steps: int,
        solver: str,
        times: Any,
        options: Mapping[str, Any],
        most_batches: int | None,
        euler_last: bool,
        decode: Callable[[Tensor], Tensor] | None,
    ) -> None:
        objective = unwrap(objective)
        sampler = sampler_of(objective)
        if sampler is None:
            raise AttributeError(
                f"{type(objective).__name__} exposes no sample(), so it can't be validated by sampling. "
                "Wrap a velocity model in fuseval.VelocityField; for a deterministic model, use FieldEvaluator."
            )
        self.model = objective
        self.scorer = scorer
        self.most_batches = most_batches
        self.flat = not isinstance(objective, VelocityField)  # flowpde's models take (B, D) and a (B, 1) time
        self.optional_condition = not self.flat
        self.decode = decode
        self.winograd = decode is None  # judging it would take further calls of the decoder
        ours = getattr(sampler, "__func__", None) is VelocityField.sample
        network = objective if ours else stock_network(objective)
        self.own_loop = network is not None and solver in TABLES and not options and not (n_steps is times is None)
        self.obstacle = None if self.own_loop else "the objective's own sample() runs"
        self.network = network if self.own_loop else objective
        # A VelocityField is often made anew for each evaluator.
        self.owner = unwrap(objective.model) if ours else self.network
        self.key: Any = self.flat, id(getattr(getattr(objective, "call", None), "__code__", None))
        device, self.dtype = placement(objective)
        self.device = torch.device(_declared_device(objective) or device or "cpu")
        self.schedule = schedule(solver, n_steps, times, self.state_dtype, euler_last) if self.own_loop else ()
        self.times = [stage.time for stage in self.schedule]
        self.step_sizes = [stage.weights[0] for stage in self.schedule]
        self.calls_per_batch = len(self.times)
        options = {"n_steps": n_steps, "solver": solver, **options} | ({} if times is None else {"times": times})
        self.sample = functools.partial(sampler, **options, **{"euler_last": True} if euler_last else {})

    def draws(self, noise: Tensor, condition: Any, expected: Expected, shared: bool = True) -> Draws:
        """`noise` is `(E, B, ...)`."""
        shape = noise.shape[2:]
        if self.own_loop and self.flat:
            if shared and isinstance(condition, Tensor) and len(condition) not in (1, noise.shape[1]):
                raise ValueError(f"the condition has {len(condition)} samples and the target {noise.shape[1]}.")
            condition = mapped(lambda leaf: leaf.to(self.dtype).reshape(len(leaf), -1), condition)

        def decode(results: Tensor) -> Tensor:
            states = results.reshape(*results.shape[:2], *shape)
            return states if self.decode is None else self._decoded(states, self.decode)

        x = noise.reshape(*noise.shape[:2], -1) if self.flat else noise
        return drawn(x, condition, expected._replace(decode=decode), None if self.flat else self.dtype, shared)

    def _decoded(self, latents: Tensor, decode: Callable[[Tensor], Tensor]) -> Tensor:
        """A decoder that is a module, or a method of one, runs in eval mode and in its own precision."""
        owner = getattr(decode, "__self__", decode)
        device, dtype = placement(owner)
        same_stream: Any = contextlib.nullcontext
        with isolated_eval(owner, self.device, same_stream, grad=False):
            fields = [decode(member.to(device, dtype if device else member.dtype, copy=True)) for member in latents]
        return torch.stack(fields).to(self.device)

    def _velocity(self, x: Tensor, condition: Any, t: Tensor) -> Tensor:
        """A model in half precision gets its inputs in that; the state stays in float32."""
        if self.dtype == self.state_dtype:
            return checked(self.network(x, condition, t), x)
        return checked(self.network(x.to(self.dtype), condition, t.to(self.dtype)), x)

    def _time(self, x: Tensor, step: int) -> Tensor:
        return x.new_full((len(x), 1) if self.flat else (len(x),), self.times[step])

    def roots(self, like: Draws) -> Sequence[Any]:
        return [self.network]

    def plain(self, draws: Draws, watch: Watch | None = None) -> Outputs:
        condition = draws.condition

        def velocity(x: Tensor, step: int) -> Tensor:
            slope = self._velocity(x, condition, self._time(x, step))
            if watch and not step:
                watch([x, self._time(x, step), *draws.tensors()[1:]], [slope])
            return slope

        if self.own_loop:
            return {"x": integrate(velocity, draws.x, self.schedule)}
        result = self.sample(condition=condition, x_init=draws.x)
        if not isinstance(result, Tensor) or result.numel() != draws.x.numel():
            got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise ValueError(f"sample() returned {got} for noise of shape {tuple(draws.x.shape)}.")
        return {"x": result.reshape(draws.x.shape).clone()}

    def function(self, like: Draws) -> tuple[Function, Sequence[Input]]:
        def velocity(x: Tensor, t: Tensor, *context: Tensor) -> tuple[list[Tensor], None]:
            # The model gets a copy of `t`, because it may write to it.
            return [self._velocity(x, like.with_tensors([x, *context]).condition, t.clone())], None

        rows = Rows("samples")
        context = [Input(Role.CONTEXT, rows)] * (len(like.tensors()) - 1)
        return velocity, [Input(Role.STATE, rows), Input(Role.TIME, Rows("samples", uniform=True)), *context]

    def arguments(self, draws: Draws, like: Draws, turn: int = 0) -> Sequence[Tensor]:
        x, *context = draws.tensors()
        # Models often vanish at both ends of the time axis, so the turns start in the middle.
        return [x, self._time(x, (len(self.times) // 2 + turn) % len(self.times)), *context]

    def compiled(
        self, bound: Bound, draws: Draws, like: Draws, halt: threading.Event | None
    ) -> tuple[Outputs, Sequence[Sizes]]:
        arguments = self.arguments(draws, like)
        sizes = bound.variant.sizes_of([value.shape for value in arguments]) or []
        velocity = bound.program.solver(arguments[2:], self.times, sizes, self.step_sizes)
        seen: dict[Any, Sizes] = {}

        def noting_sizes(x: Tensor, step: int, advance: bool = False) -> Tensor:
            slope = velocity(x, step, advance)
            seen[tuple(sizes)] = sizes.copy()
            return slope

        advances = bool(bound.program.graph.takes_steps)
        x = integrate(noting_sizes if bound.variant.dynamic else velocity, draws.x, self.schedule, halt, advances)
        return {"x": x}, list(seen.values())

    def deviating_norm(self, draws: Draws, x: Tensor) -> Tensor:
        # The deviation is one of the velocity, which has carried the state from the noise to the sample.
        return (x - draws.x).norm() + x.norm()
