"""Fixed-step Runge-Kutta methods: a table of coefficients over one loop."""

import functools
import threading
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.scoring.rk_stage import stepper

MOST_STEPS = 1_000_000

# Butcher tables. Row i weighs the slopes so far into the state of stage i + 1, whose time is the row's
# sum; the last row gives the step. "heun" is the trapezoidal predictor-corrector, not torchdiffeq's
# adaptive_heun. "rk4" is the 3/8 rule, as in torchdiffeq, not the classical method.
TABLES = {
    "euler": ((1,),),
    "heun": ((1,), (1 / 2, 1 / 2)),
    "midpoint": ((1 / 2,), (0, 1)),
    "rk4": ((1 / 3,), (-1 / 3, 1), (1, -1, 1), (1 / 8, 3 / 8, 3 / 8, 1 / 8)),
}


class Stage(NamedTuple):
    time: float  # at which the velocity is evaluated
    weights: tuple[float, ...]  # of the step's slopes so far, times the step size
    last: bool


Schedule = tuple[Stage, ...]


def check_steps(n_steps: object) -> None:
    if not isinstance(n_steps, Integral) or not 1 <= int(n_steps) <= MOST_STEPS:
        raise ValueError(f"n_steps is {n_steps!r}; expected a whole number from 1 to {MOST_STEPS:,}.")


def schedule(
    solver: str, n_steps: int, times: Sequence[float] | None, dtype: torch.dtype, euler_last: bool = False
) -> Schedule:
    """The model calls of a solve over `times`, or else over `n_steps` equal steps from 0 to 1.

    With `euler_last` the last step is an Euler step, so that the velocity is never evaluated at the end.
    """
    if times is None:
        check_steps(n_steps)
    grid = None if times is None else tuple(map(float, times))
    return _schedule(solver, n_steps, grid, np.float64 if dtype == torch.float64 else np.float32, euler_last)


@functools.lru_cache(8)
def _schedule(solver: str, n_steps: int, times: tuple[float, ...] | None, real: type, euler_last: bool) -> Schedule:
    # In the state's precision, which gives the times that flowpde's models see.
    grid: np.ndarray = (
        np.array(times, real) if times is not None else np.arange(n_steps + 1, dtype=real) * (real(1) / real(n_steps))
    )
    if times is None:
        grid[-1] = 1
    sizes = np.diff(grid)
    if not (len(sizes) and np.isfinite(grid).all() and ((sizes > 0).all() or (sizes < 0).all())):
        raise ValueError(f"times is {times}; expected two or more values that rise or fall throughout.")
    tables = [TABLES[solver]] * (len(sizes) - 1) + [TABLES["euler" if euler_last else solver]]
    return tuple(
        Stage(
            float(end if node == 1 else start + size * real(node)),
            tuple(float(size) * a for a in row),
            row is table[-1],
        )
        for start, end, size, table in zip(grid, grid[1:], sizes, tables, strict=False)
        for node, row in zip((0, *map(sum, table[:-1])), table, strict=True)
    )


def integrate(
    velocity: Callable[..., Tensor],
    x: Tensor,
    stages: Schedule,
    halt: threading.Event | None = None,
    advances: bool = False,
) -> Tensor:
    """Solve `x' = velocity(x, t)`. Only the current step is held, so memory is flat in the steps.

    `velocity` takes the state and the number of its stage, and returns a tensor of the shape, dtype and device of `x`.
    If it `advances`, it takes an Euler step by itself when it is given `advance=True`.
    """
    state = x
    rk_stage = stepper(x)
    slopes: list[Tensor] = []
    for number, (_, weights, last) in enumerate(stages):
        if halt is not None and halt.is_set():
            raise InterruptedError("the pass was stopped")
        if advances and last and not slopes:
            x = state = velocity(x, number, advance=True)
            continue
        slope = velocity(state, number)
        slopes.append(slope if last else slope.clone())  # the model may return the same buffer next time
        state = rk_stage(x, slopes, weights)
        if last:
            x = state
            slopes = []
    return x
