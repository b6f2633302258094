"""Makes any module an objective."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..fields.functions import by_default
from .solvers import TABLES, integrate, schedule

ADAPTIVE = ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")


class VelocityField(nn.Module):
    """A model and the way to call it: `call(model, x, condition, t)`, by default `model(x, condition, t)`.

    `x` has the target's shape, `t` is `(B,)`, and `condition` is a tensor, a nest of them or None. The
    result has the shape of `x`.
    """

    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor, Any, Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, x: Tensor, condition: Any, t: Tensor) -> Tensor:
        if self.call is None:
            return by_default(self.model, x=x, condition=condition, t=t)
        return self.call(self.model, x, condition, t)

    def sample(
        self,
        condition: Any,
        x_init: Tensor,
        n_steps: int = 50,
        solver: str = "euler",
        times: Sequence[float] | None = None,
        euler_last: bool = False,
        **options: Any,
    ) -> Tensor:
        """Integrate from `x_init`, without gradients. `options`, such as `rtol`, go to an adaptive solver."""

        def velocity(x: Tensor, time: Any) -> Tensor:
            return checked(self(x, condition, x.new_full(x.shape[:1], float(time))), x)

        if solver not in (*TABLES, *ADAPTIVE):
            raise ValueError(f"unknown solver {solver!r}; choose from {', '.join((*TABLES, *ADAPTIVE))}.")
        with torch.no_grad():
            if solver in TABLES:
                if options:
                    raise TypeError(f"solver {solver!r} takes no options; got {', '.join(options)}. Is it misspelt?")
                stages = schedule(solver, n_steps, times, x_init.dtype, euler_last)
                return integrate(lambda x, number: velocity(x, stages[number].time), x_init, stages)
            if euler_last:
                raise ValueError(f"euler_last needs a solver among {', '.join(TABLES)}; got {solver!r}.")
            try:
                from torchdiffeq import odeint
            except ImportError as error:
                raise ImportError(f"solver {solver!r} needs torchdiffeq: pip install torchdiffeq") from error
            ends = x_init.new_tensor((0.0, 1.0) if times is None else (times[0], times[-1]))
            options = {"rtol": 1e-5, "atol": 1e-7} | options
            return odeint(lambda time, x: velocity(x, time), x_init, ends, method=solver, **options)[-1]


def checked(velocity: Any, x: Tensor) -> Tensor:
    """The model's output in the precision of the state. It is never broadcast."""
    if not isinstance(velocity, Tensor):
        raise TypeError(
            f"the model returned a {type(velocity).__name__}; expected a tensor. See VelocityField's call=."
        )
    if velocity.shape != x.shape:
        raise ValueError(f"the model returned shape {tuple(velocity.shape)} for a state of shape {tuple(x.shape)}.")
    return velocity if velocity.dtype is x.dtype and velocity.is_cpu and x.is_cpu else velocity.to(x)
