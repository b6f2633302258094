"""xnn's `Trainer`, validating on our engine."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from xnn.common.train import Trainer as OwnTrainer

from ..atomistic.traversal import own_batches
from ..runtime.runtime import Runtime

_TARGETS = "energy", "forces", "stress", "dipole", "polarizability", "charges", "les_dipole", "les_charges"


class _Step(NamedTuple):
    """What xnn's validation step returned for a batch."""

    logs: dict[str, float]
    counts: dict[str, Any]


class _Validated:
    """Stands for the validation loader, and yields finished steps."""

    def __init__(self, trainer: "Trainer", loader: Any) -> None:
        self.trainer = trainer
        self.loader = loader

    def __iter__(self) -> Iterator[_Step]:
        return iter(self.trainer._validate(self.loader))


class Trainer(OwnTrainer):
    """Takes the arguments of `xnn.common.train.Trainer`. Its own code turns predictions into losses and logs."""

    val_loader: Any
    _outputs: dict[str, Tensor] | None = None

    def fit(self) -> Any:
        loader = self.val_loader
        self._runtime = Runtime(progress=False)
        self.val_loader = None if loader is None else _Validated(self, loader)
        try:
            return super().fit()
        finally:
            self.val_loader = loader

    @property
    def eval_module(self) -> Any:
        outputs = self._outputs
        return super().eval_module if outputs is None else lambda batch: outputs

    def _step(self, data: Any, train: bool) -> Any:
        return data if isinstance(data, _Step) else super()._step(data, train)

    def _validate(self, loader: Any) -> list[_Step]:
        steps = []

        def step(batch: Any, outputs: dict[str, Tensor]) -> None:
            self._outputs = outputs
            try:
                steps.append(_Step(*self._step(batch, False)))
            finally:
                self._outputs = None

        own_batches(self._runtime, self.eval_module, loader, self.device, _TARGETS, "xnn", step)
        return steps
