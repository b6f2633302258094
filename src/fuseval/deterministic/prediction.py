"""One call of a deterministic model, as the runtime sees it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import Bound, Input, Role, Rows
from ..compiler.internals import unwrap
from ..compiler.program import Sizes
from ..compiler.tracing.tracer import Function
from ..fields.draws import COMPLEX, Draws, Expected, drawn
from ..fields.functions import by_default
from ..fields.scorer import Scorer
from ..fields.workload import RowWorkload
from ..runtime.evaluator import placement
from ..runtime.workload import Outputs, Watch


class Prediction(RowWorkload):
    """`model(condition)` or `call(model, condition)`. With `keywords`, the condition is a pair: that, and a dict."""

    def __init__(self, model: Any, call: Callable[..., Tensor] | None, scorer: Scorer, keywords: bool = False) -> None:
        self.model = self.owner = unwrap(model)
        self.network = self.model if call is None else None
        self.call = call
        self.keywords = keywords
        self.scorer = scorer
        self.key = "prediction", id(getattr(call, "__code__", None))
        device, self.dtype = placement(self.model)
        self.device = device or torch.device("cpu")

    def draws(self, condition: Any, expected: Expected) -> Draws:
        no_noise = torch.empty(1, expected.rows, 0, device=self.device)
        return drawn(no_noise, condition, expected, self.dtype)

    def _predict(self, condition: Any) -> Outputs:
        if self.call is None:
            result = by_default(self.model, condition=condition)
        elif self.keywords:
            result = self.call(self.model, condition[0], **condition[1])
        else:
            result = self.call(self.model, condition)
        if not isinstance(result, Tensor):
            raise TypeError(f"the model returned a {type(result).__name__}; expected a tensor. Pick it out with call=.")
        return (
            {COMPLEX: torch.view_as_real(result.resolve_conj())}
            if result.is_complex()
            else {"x": result.to(self.state_dtype)}
        )

    def roots(self, like: Draws) -> Sequence[Any]:
        return [self.model] if self.call is None else [self.model, self.call]

    def plain(self, draws: Draws, watch: Watch | None = None) -> Outputs:
        # The model may return the same buffer next time.
        return {name: value.detach().clone() for name, value in self._predict(draws.condition).items()}

    def function(self, like: Draws) -> tuple[Function, Sequence[Input]]:
        def predict(*tensors: Tensor) -> tuple[list[Tensor], tuple[str, ...]]:
            outputs = self._predict(like.with_tensors([like.x, *tensors]).condition)
            return list(outputs.values()), tuple(outputs)

        return predict, [Input(Role.STATE, Rows("samples"))] * (len(like.tensors()) - 1)

    def arguments(self, draws: Draws, like: Draws, turn: int = 0) -> Sequence[Tensor]:
        return draws.tensors()[1:]

    def compiled(
        self, bound: Bound, draws: Draws, like: Draws, halt: threading.Event | None
    ) -> tuple[Outputs, Sequence[Sizes]]:
        arguments = self.arguments(draws, like)
        sizes = bound.variant.sizes_of([value.shape for value in arguments]) or []
        return dict(zip(bound.recording.structure, bound.program(arguments, sizes), strict=True)), [sizes]
