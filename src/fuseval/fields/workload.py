"""What the runtime needs of any model whose rows are samples."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import Bound, Input
from ..compiler.program import Sizes
from ..compiler.tracing.tracer import Function
from ..runtime.workload import Outputs, Watch
from .draws import Draws
from .scorer import Scorer
from .sensitivity import is_sensitive

_TRIAL_VALUES = 1 << 15  # of the state, in the rows that are timed


class RowWorkload:
    """A `Workload` over `Draws`. A subclass says how the model is called."""

    unit = "rows"
    grad = False
    copies_batch = False
    row_fusion = False
    winograd = True
    recurring = True
    samples = False  # whether it draws members
    optional_condition = False
    obstacle: str | None = None
    calls_per_batch = 1
    schedule: Any = ()
    most_batches: int | None = None

    model: Any
    network: Any
    owner: Any
    key: Any
    device: torch.device
    dtype: torch.dtype
    scorer: Scorer

    @property
    def state_dtype(self) -> torch.dtype:
        """A model in half precision gets its inputs in that; states and results stay in float32."""
        return torch.promote_types(self.dtype, torch.float32)

    def roots(self, like: Draws) -> Sequence[Any]:
        raise NotImplementedError

    def plain(self, draws: Draws, watch: Watch | None = None) -> Outputs:
        raise NotImplementedError

    def function(self, like: Draws) -> tuple[Function, Sequence[Input]]:
        raise NotImplementedError

    def arguments(self, draws: Draws, like: Draws, turn: int = 0) -> Sequence[Tensor]:
        raise NotImplementedError

    def compiled(
        self, bound: Bound, draws: Draws, like: Draws, halt: threading.Event | None
    ) -> tuple[Outputs, Sequence[Sizes]]:
        raise NotImplementedError

    def deviating_norm(self, draws: Draws, x: Tensor) -> Tensor:
        """The norm of what a relative deviation of the model's output applies to."""
        return x.norm()

    def is_sealed(self, draws: Draws) -> bool:
        return False

    def pieces(self, draws: Draws, level: int, turn: int) -> Sequence[Draws] | None:
        # With a single row, torch and models take paths of their own.
        picks = (torch.arange(3, device=draws.x.device) + 2 * turn) % len(draws.x)
        three = draws.with_tensors([value[picks] for value in draws.tensors()])
        return None if level else [three.take(0, 2), three]

    def shrunk(self, draws: Draws) -> None:
        return None

    def trial(self, draws: Draws) -> Draws:
        values = next(filter(None, (value[0].numel() for value in draws.tensors())), 1)
        return draws.take(0, max(2, _TRIAL_VALUES // values))

    def bucketed(self, bound: Bound, draws: Draws) -> tuple[Draws, Callable[[Outputs], Outputs]]:
        return draws, dict

    def error_scale(self) -> None:
        return None

    def tolerates(self, draws: Draws, outputs: Outputs, deviation: float) -> bool:
        judged = [(expected, rows) for expected, rows in draws.split(outputs) if expected.telling]
        if not judged:
            return True
        (x,) = outputs.values()
        error = deviation * float(self.deviating_norm(draws, x)) / x.numel() ** 0.5
        return not any(is_sensitive(self.scorer, expected, rows, error) for expected, rows in judged)
