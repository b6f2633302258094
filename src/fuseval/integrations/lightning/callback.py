"""When to score, and where the results go."""

import copy
import os
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.model_helpers import is_overridden

from ...runtime.background.submission import SubmitOptions
from ...runtime.evaluator import Evaluator
from ...runtime.ranks import Ranks
from . import figures, stage
from .background import BackgroundRun, refuse_monitors
from .best import Best, Selection

EvaluatorOrMaker = Evaluator | Callable[[pl.LightningModule], Evaluator]


class ValidationCallback(pl.Callback):
    """Runs an evaluator during `fit`, `validate` and `test`, and logs its metrics and its figure.

    It scores the weights that a checkpoint would hold: under `WeightAveraging`, the average. By default training waits,
    the processes share the pass, and the metrics are in time for `ModelCheckpoint` and `EarlyStopping`.

    Args:
        evaluator: an evaluator, or a function that makes one from the module.
        every_n_epochs, every_n_steps: how often; give one of them. The default is every epoch.
        prefix: of the logged names.
        test_evaluator: the one for `trainer.test()`. By default `evaluator` scores the trainer's test loaders.
        test_prefix: of the names that it logs.
        figures: log `report.plot()` to TensorBoard and W&B loggers, if matplotlib is installed.
        background: validate with `submit()` while `fit` goes on. The remaining arguments need it.
        monitor: the metric that decides which weights are `best`; by default the first.
        mode: "min" or "max"; by default the value nearest to the metric's ideal is best.
        patience: stop the run after this many results in a row without a new best.
        dirpath: the folder for the best weights; by default that of the trainer's checkpoints, if it saves any.
        options: `device`, `cores`, `max_pending` and `when_full`, as for `submit()`.
    """

    def __init__(
        self,
        evaluator: EvaluatorOrMaker,
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
        prefix: str = "val/",
        *,
        test_evaluator: EvaluatorOrMaker | None = None,
        test_prefix: str = "test/",
        figures: bool = True,
        background: bool = False,
        monitor: str | None = None,
        mode: str | None = None,
        patience: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        given = [n for n in (every_n_epochs, every_n_steps) if n is not None]
        if len(given) > 1 or min(given, default=1) < 1:
            raise ValueError("give either every_n_epochs or every_n_steps, as a number of at least 1.")
        selection = Selection(monitor and monitor.removeprefix(prefix), mode, patience, dirpath)
        run = BackgroundRun(SubmitOptions(**options), selection, prefix)
        chosen = {"monitor": monitor, "mode": mode, "patience": patience, "dirpath": dirpath} | options
        if not background and (names := [name for name, value in chosen.items() if value is not None]):
            raise ValueError(
                f"{names[0]}= needs background=True. Without it, use Lightning's ModelCheckpoint and EarlyStopping."
            )
        self.evaluator = evaluator
        self.every_n_epochs = every_n_epochs if given else 1
        self.every_n_steps = every_n_steps
        self.prefix = prefix
        self.test_evaluator = test_evaluator
        self.test_prefix = test_prefix
        self.figures = figures
        self.background = background
        self._run = run
        self._scored: Any = None  # which weights were scored last
        self._logged_step = 0  # of the last training batch

    @property
    def best(self) -> Best | None:
        """With `background=True`, the best result so far and its weights. Only the first rank has it."""
        return self._run.selection.best

    @property
    def state_key(self) -> str:
        return self._generate_state_key(prefix=self.prefix, monitor=self._run.selection.monitor)

    def on_save_checkpoint(self, trainer: Any, pl_module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        # With a `state_dict` instead, Lightning would refuse two callbacks that share a prefix.
        if state := self._run.selection.state_dict():
            checkpoint["callbacks"][self.state_key] = state

    def on_load_checkpoint(self, trainer: Any, pl_module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.background and (state := checkpoint["callbacks"].get(self.state_key)):
            self._run.selection.load_state_dict(state)

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        self._scored = None
        _move_after_averagers(trainer, self)
        if self.background and stage == "fit" and self.prefix and not is_overridden("validation_step", pl_module):
            refuse_monitors(trainer, lambda name: name.startswith(self.prefix))

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self._logged_step = _logger_step(trainer)
        if self.every_n_steps and trainer.global_step and trainer.global_step % self.every_n_steps == 0:
            self._score(trainer, pl_module)
        elif self._run.pending and trainer.world_size == 1:  # several ranks decide together, when they next score
            self._run.collect(trainer)
            trainer.should_stop |= self._run.selection.is_out_of_patience

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Monitors may look as soon as Lightning's own validation ends.
        if not trainer.sanity_checking and (trainer.state.fn == "validate" or self._epoch_is_due(trainer)):
            self._score(trainer, pl_module)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._epoch_is_due(trainer):
            self._score(trainer, pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.background:
            return

        def last_metrics() -> dict[str, float]:
            self._run.collect(trainer, wait=True)
            self._stop_worker()
            return self._run.last

        metrics = _on_first_rank(trainer, last_metrics)
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if self.background:
            self._stop_worker()
            self._run.salvage(trainer)

    def on_test_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.test_evaluator is not None:
            self.test_evaluator = _made(self.test_evaluator, pl_module)
            self._call(trainer, self.test_evaluator, self.test_prefix)
            return
        self.evaluator = _made(self.evaluator, pl_module)
        loaders = trainer.test_loop._combined_loader.flattened  # type: ignore[union-attr]
        for number, loader in enumerate(loaders):
            suffix = f"/dataloader_idx_{number}" if len(loaders) > 1 else ""
            self._call(trainer, _with_loader(self.evaluator, loader), self.test_prefix, suffix, number)

    def _epoch_is_due(self, trainer: pl.Trainer) -> bool:
        return self.every_n_epochs is not None and (trainer.current_epoch + 1) % self.every_n_epochs == 0

    def _score(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        averages = [getattr(averager, "_average_model", None) for averager in stage.averagers(trainer)]
        weights = (trainer.global_step, [int(average.n_averaged) for average in averages if average is not None])
        if weights == self._scored:
            return
        self.evaluator = _made(self.evaluator, module)
        if self.background and trainer.state.fn == "fit":
            self._submit(trainer, self.evaluator)
        else:
            self._call(trainer, self.evaluator, self.prefix)
        self._scored = weights

    def _call(self, trainer: pl.Trainer, evaluator: Evaluator, prefix: str, suffix: str = "", loader: int = 0) -> None:
        module = trainer.lightning_module
        transfer = stage.transfer(trainer, module, loader)
        with stage.configured(evaluator, _world(trainer), transfer), stage.validating(trainer, module):
            metrics = evaluator()
        logged = {prefix + name + suffix: value for name, value in metrics.items()}
        module.log_dict(logged, batch_size=1, sync_dist=True, add_dataloader_idx=False)
        if self.figures and figures.can_show(trainer):
            step = self._logged_step if trainer.state.fn == "fit" else _logger_step(trainer)
            figures.log_image(trainer, f"{prefix}report{suffix}", figures.rendered(evaluator.report()), step)

    def _submit(self, trainer: pl.Trainer, evaluator: Evaluator) -> None:
        module = trainer.lightning_module

        def submit() -> bool:
            transfer = stage.portable_transfer(trainer, module)
            with stage.configured(evaluator, _world(trainer), transfer), stage.validating(trainer, module):
                self._run.submit(trainer, evaluator, self._logged_step, self.figures and figures.can_show(trainer))
            self._run.collect(trainer)
            return self._run.selection.is_out_of_patience

        trainer.should_stop |= _on_first_rank(trainer, submit)

    def _stop_worker(self) -> None:
        if isinstance(self.evaluator, Evaluator):
            self.evaluator.submitter().close(wait=False)


def _made(evaluator: EvaluatorOrMaker, module: pl.LightningModule) -> Evaluator:
    return evaluator if isinstance(evaluator, Evaluator) else evaluator(module)


def _with_loader(evaluator: Evaluator, loader: Any) -> Evaluator:
    names = evaluator.loader_names()
    if len(names) != 1 or not isinstance(getattr(evaluator, "groups", None), str | None):
        raise ValueError(
            f"this {type(evaluator).__name__} is tied to its own data, such as by a list of groups, so it can't score "
            "the trainer's test loader. Give ValidationCallback a test_evaluator=."
        )
    twin = copy.copy(evaluator)
    vars(twin)[names[0]] = loader
    return twin


def _move_after_averagers(trainer: Any, callback: pl.Callback) -> None:
    """They update or swap the weights."""
    others = [other for other in trainer.callbacks if other is not callback]
    after = (others.index(averager) + 1 for averager in stage.averagers(trainer))
    place = max([trainer.callbacks.index(callback), *after])
    trainer.callbacks = [*others[:place], callback, *others[place:]]


def _logger_step(trainer: pl.Trainer) -> int:
    """The step under which `self.log` writes. Unlike `global_step`, it does not count each optimizer."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _world(trainer: pl.Trainer) -> Any:
    return dist.group.WORLD if trainer.world_size > 1 else None


def _on_first_rank(trainer: pl.Trainer, work: Callable[[], Any]) -> Any:
    """Every rank gets its value, or its exception."""
    share = work if trainer.is_global_zero else lambda: None
    return Ranks(_world(trainer)).gather(share, trainer.strategy.root_device)[0]
