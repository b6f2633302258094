"""What Lightning's own validation sets up around a model: the stage, the averaged weights and the transfer hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from ...runtime.evaluator import Evaluator

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_TRAINER_FACTS = (
    *("current_epoch", "global_step", "max_epochs", "max_steps", "global_rank", "world_size", "is_global_zero"),
    *("training", "validating", "evaluating", "testing", "predicting", "sanity_checking", "state"),
)


def averagers(trainer: Any) -> list[pl.Callback]:
    kind = getattr(pl.callbacks, "WeightAveraging", ())  # new in Lightning 2.6
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


@contextlib.contextmanager
def validating(trainer: pl.Trainer, module: pl.LightningModule) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if not trainer.evaluating:
            undo.callback(setattr, trainer.state, "stage", trainer.state.stage)
            trainer.state.stage = RunningStage.VALIDATING
            for averager in averagers(trainer):
                averager.on_validation_epoch_start(trainer, module)
                undo.callback(averager.on_validation_epoch_end, trainer, module)
        yield


@contextlib.contextmanager
def configured(evaluator: Evaluator, group: Any, transfer: Callable[[Any], Any] | None) -> Iterator[None]:
    """Give the evaluator these hooks for a while, and this process group unless it has its own."""
    runtime = evaluator.runtime
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, runtime, "process_group", runtime.process_group)
        undo.callback(setattr, runtime.reader, "transfer", runtime.reader.transfer)
        runtime.process_group = runtime.process_group or group
        runtime.reader.transfer = transfer
        yield


def _has_hooks(trainer: Any, module: pl.LightningModule) -> bool:
    owners = [owner for owner in (trainer.datamodule, module) if owner is not None]
    return any(is_overridden(hook, owner) for hook in _TRANSFER_HOOKS for owner in owners)


def transfer(trainer: Any, module: pl.LightningModule, loader: int) -> Callable[[Any], Any] | None:
    """The batch-transfer hooks, if there are any. Otherwise the evaluator moves batches, without waiting."""
    if not _has_hooks(trainer, module):
        return None
    return lambda batch: trainer.strategy.batch_to_device(module._on_before_batch_transfer(batch, loader), None, loader)


def portable_transfer(trainer: Any, module: pl.LightningModule) -> Callable[[Any], Any] | None:
    """As `transfer`, for a process that has no trainer."""
    if not _has_hooks(trainer, module):
        return None
    data = trainer.datamodule
    owners = [data if data is not None and is_overridden(hook, data) else module for hook in _TRANSFER_HOOKS]
    return functools.partial(_transferred, module, *map(getattr, owners, _TRANSFER_HOOKS))


def _transferred(module: pl.LightningModule, before: Any, move: Any, after: Any, batch: Any) -> Any:
    return after(move(before(batch, 0), module.device, 0), 0)


def trainer_facts(trainer: pl.Trainer) -> SimpleNamespace:
    """What a model or a hook finds as `self.trainer` in the worker."""
    return SimpleNamespace(**{name: getattr(trainer, name) for name in _TRAINER_FACTS})
