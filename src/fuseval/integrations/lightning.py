"""Validation as a Lightning callback."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..runtime.evaluator import Evaluator

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class ValidationCallback(pl.Callback):
    """Calls an evaluator during `fit`, and logs its metrics in time for `ModelCheckpoint` and `EarlyStopping`.

    It scores the weights that a checkpoint would hold: under `WeightAveraging`, the average. With
    several processes it shares the pass among them.

    Args:
        evaluator: a `FlowEvaluator` or an `AtomisticEvaluator`, or a function that makes one from the module.
        every_n_epochs, every_n_steps: how often; give one of them. The default is every epoch.
        prefix: of the logged names.
    """

    def __init__(
        self,
        evaluator: Evaluator | Callable[[pl.LightningModule], Evaluator],
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
        prefix: str = "val/",
    ) -> None:
        given = [n for n in (every_n_epochs, every_n_steps) if n is not None]
        if len(given) > 1 or min(given, default=1) < 1:
            raise ValueError("give either every_n_epochs or every_n_steps, as a number of at least 1.")
        self.evaluator, self.prefix = evaluator, prefix
        self.every_n_epochs, self.every_n_steps = every_n_epochs if given else 1, every_n_steps
        self._scored: Any = None  # which weights were scored last

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        # Come after the callbacks that update or swap the weights.
        self._scored, others = None, [callback for callback in trainer.callbacks if callback is not self]
        place = max([trainer.callbacks.index(self), *(others.index(averager) + 1 for averager in _averagers(trainer))])
        trainer.callbacks = [*others[:place], self, *others[place:]]

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        if self.every_n_steps and trainer.global_step and trainer.global_step % self.every_n_steps == 0:
            self._score(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Monitors may look as soon as Lightning's own validation ends.
        if not trainer.sanity_checking and (trainer.state.fn == "validate" or self._epoch_is_due(trainer)):
            self._score(trainer, pl_module)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._epoch_is_due(trainer):
            self._score(trainer, pl_module)

    def _epoch_is_due(self, trainer: pl.Trainer) -> bool:
        return self.every_n_epochs is not None and (trainer.current_epoch + 1) % self.every_n_epochs == 0

    def _score(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        averages = [getattr(averager, "_average_model", None) for averager in _averagers(trainer)]
        weights = (trainer.global_step, [int(average.n_averaged) for average in averages if average is not None])
        if weights == self._scored:
            return
        if not isinstance(self.evaluator, Evaluator):
            self.evaluator = self.evaluator(module)
        runtime = self.evaluator.runtime
        own = runtime.process_group, runtime.reader.transfer
        try:
            if trainer.world_size > 1 and runtime.process_group is None:
                runtime.process_group = dist.group.WORLD
            runtime.reader.transfer = _transfer(trainer, module)
            with _validating(trainer, module):
                metrics = self.evaluator()
        finally:
            runtime.process_group, runtime.reader.transfer = own
        self._scored = weights
        module.log_dict({self.prefix + name: value for name, value in metrics.items()}, batch_size=1, sync_dist=True)


def _averagers(trainer: Any) -> list[pl.Callback]:
    kind = getattr(pl.callbacks, "WeightAveraging", ())  # new in Lightning 2.6
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


@contextlib.contextmanager
def _validating(trainer: pl.Trainer, module: pl.LightningModule) -> Iterator[None]:
    """What Lightning's own validation sets up: the stage that hooks look at, and the averaged weights."""
    with contextlib.ExitStack() as undo:
        if not trainer.validating:
            undo.callback(setattr, trainer.state, "stage", trainer.state.stage)
            trainer.state.stage = RunningStage.VALIDATING
            for averager in _averagers(trainer):
                averager.on_validation_epoch_start(trainer, module)
                undo.callback(averager.on_validation_epoch_end, trainer, module)
        yield


def _transfer(trainer: Any, module: pl.LightningModule) -> Callable[[Any], Any] | None:
    """The batch-transfer hooks, if there are any. Otherwise the evaluator moves batches, without waiting."""
    owners = [owner for owner in (trainer.datamodule, module) if owner is not None]
    if not any(is_overridden(hook, owner) for hook in _TRANSFER_HOOKS for owner in owners):
        return None
    return lambda batch: trainer.strategy.batch_to_device(module._on_before_batch_transfer(batch), dataloader_idx=0)
