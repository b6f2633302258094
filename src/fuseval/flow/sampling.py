"""Sampling as the runtime sees it."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import Bound, Input, Role, Rows
from ..compiler.internals import tree_flatten, unwrap
from ..compiler.program import Sizes
from ..compiler.tracing.tracer import Function
from ..fields.accumulator import Truth
from ..fields.scorer import Scorer
from ..fields.sensitivity import is_sensitive
from ..fields.stock import stock_network
from ..runtime.evaluator import placement
from ..runtime.loading import delivered
from ..runtime.workload import Outputs
from .draws import Draws
from .solvers import TABLES, integrate, schedule
from .velocity import VelocityField, checked

_TRIAL_VALUES = 1 << 15  # of the state, in the rows that are timed


def _declared_device(objective: Any) -> Any:
    with contextlib.suppress(StopIteration):  # flowpde's answer for a model without parameters
        return getattr(objective, "model_device", None)


class Sampling:
    """Our own solver loop where it may replace the objective's `sample()`, and that method elsewhere."""

    unit = "rows"
    grad = False
    row_fusion = False
    winograd = True
    recurring = True

    def __init__(
        self,
        objective: Any,
        scorer: Scorer,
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
        self.model = objective
        self.scorer = scorer
        self.most_batches = most_batches
        self.flat = not isinstance(objective, VelocityField)  # flowpde's models take (B, D) and a (B, 1) time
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
        self.state_dtype = torch.promote_types(self.dtype, torch.float32)
        self.schedule: Any = schedule(solver, n_steps, times, self.state_dtype) if self.own_loop else ()
        self.times = [stage.time for stage in self.schedule]
        self.calls_per_batch = len(self.times)
        options = {"n_steps": n_steps, "solver": solver, **options} | ({} if times is None else {"times": times})
        self.sample = functools.partial(sampler, **options)

    def draws(self, noise: Tensor, condition: Any, truth: Truth) -> Draws:
        """`noise` is `(E, B, ...)`."""

        def prepared(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if self.own_loop and self.flat:
                return delivered(leaf, self.device, self.dtype).reshape(len(leaf), -1)
            return delivered(leaf, self.device, self.dtype if leaf.is_floating_point() and not self.flat else None)

        leaves, nest = ([condition], None) if isinstance(condition, Tensor) else tree_flatten(condition)
        if isinstance(condition, Tensor) and self.own_loop and self.flat and len(condition) not in (1, noise.shape[1]):
            raise ValueError(f"the condition has {len(condition)} samples and the target {noise.shape[1]}.")
        x = noise.flatten(0, 1)
        return Draws(x.reshape(len(x), -1) if self.flat else x, list(map(prepared, leaves)), nest, len(noise), [truth])

    def _velocity(self, x: Tensor, condition: Any, t: Tensor) -> Tensor:
        """A model in half precision gets its inputs in that; the state stays in float32."""
        if self.dtype == self.state_dtype:
            return checked(self.network(x, condition, t), x)
        return checked(self.network(x.to(self.dtype), condition, t.to(self.dtype)), x)

    def _time(self, x: Tensor, step: int) -> Tensor:
        return x.new_full((len(x), 1) if self.flat else (len(x),), self.times[step])

    def roots(self, like: Draws) -> Sequence[Any]:
        return [self.network]

    def plain(self, draws: Draws) -> Outputs:
        condition = draws.condition
        if self.own_loop:
            return {
                "x": integrate(
                    lambda x, step: self._velocity(x, condition, self._time(x, step)), draws.x, self.schedule
                )
            }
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

    def pieces(self, draws: Draws, level: int, turn: int) -> Sequence[Draws] | None:
        # With a single row, torch and models take paths of their own.
        picks = (torch.arange(3, device=draws.x.device) + 2 * turn) % len(draws.x)
        three = draws.with_tensors([value[picks] for value in draws.tensors()])
        return None if level else [three.take(0, 2), three]

    def shrunk(self, draws: Draws) -> None:
        return None

    def trial(self, draws: Draws) -> Draws:
        return draws.take(0, max(2, _TRIAL_VALUES // max(1, draws.x[0].numel())))

    def compiled(
        self, bound: Bound, draws: Draws, like: Draws, halt: threading.Event | None
    ) -> tuple[Outputs, Sequence[Sizes]]:
        arguments = self.arguments(draws, like)
        sizes = bound.variant.sizes_of([value.shape for value in arguments]) or []
        velocity = bound.program.solver(arguments[2:], self.times, sizes)
        seen: dict[Any, Sizes] = {}

        def noting_sizes(x: Tensor, step: int) -> Tensor:
            slope = velocity(x, step)
            seen[tuple(sizes)] = sizes.copy()
            return slope

        x = integrate(noting_sizes if bound.variant.dynamic else velocity, draws.x, self.schedule, halt)
        return {"x": x}, list(seen.values())

    def error_scale(self) -> None:
        return None

    def tolerates(self, draws: Draws, outputs: Outputs, deviation: float) -> bool:
        # The deviation is one of the velocity, which has carried the state from the noise to the sample.
        x = outputs["x"]
        error = deviation * float((x - draws.x).norm() + x.norm()) / x.numel() ** 0.5
        return not any(is_sensitive(self.scorer, members, truth, error) for members, truth in ensembles(draws, x))


def ensembles(draws: Draws, rows: Tensor) -> Iterator[tuple[Tensor, Truth]]:
    """Cut `rows`, which has a row for each of the draws', into each batch's `(E, B, C, *grid)` members."""
    members = len(rows) // sum(len(truth.target) for truth in draws.truths)
    parts = rows.split([members * len(truth.target) for truth in draws.truths])
    for part, truth in zip(parts, draws.truths, strict=True):
        yield part.view(members, *truth.target.shape), truth
