"""Validation of a deterministic model: predict, denormalize, score."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from ..fields.draws import Draws
from ..fields.evaluator import SurrogateEvaluator
from ..fields.metrics import resolve
from ..fields.samples import Samples
from ..fields.scorer import Scorer
from .prediction import Prediction


class FieldEvaluator(SurrogateEvaluator):
    """Scores `model(condition)` against the target; a call returns `{metric: value}`.

    Args:
        call: `call(model, condition)`, in place of `model(condition)`. Either returns the target's shape.
        options: those of `SurrogateEvaluator`, on batches, units, metrics and the engine.
    """

    def __init__(
        self,
        model: Any,
        data_loader: Iterable[Any],
        *,
        call: Callable[[Any, Any], Tensor] | None = None,
        **options: Any,
    ) -> None:
        self.model = model
        self.call = call
        super().__init__(data_loader, **options)

    def __repr__(self) -> str:
        return f"FieldEvaluator(metrics={list(resolve(self.metrics))})"

    def _workload(self, scorer: Scorer) -> Prediction:
        return Prediction(self.model, self.call, scorer)

    def _batches(self, workload: Prediction, batches: Iterator[Samples]) -> Iterator[Draws]:
        for samples in batches:
            yield workload.draws(samples.condition, samples.expected(workload.device, workload.scorer.takes_condition))
