"""The results of a run that are still on their way."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning.pytorch as pl
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from ...runtime.background.submission import Submission, SubmitOptions
from ...runtime.evaluator import Evaluator
from . import figures, stage
from .best import Selection


class Pending(NamedTuple):
    future: Submission
    epoch: int
    step: int  # the trainer's `global_step`
    logged_step: int  # the same moment on the loggers' axis


class BackgroundRun:
    """Submits, and hands the results to the loggers and the selection in their order. Only the first rank has work."""

    def __init__(self, options: SubmitOptions, selection: Selection, prefix: str) -> None:
        self.options = options
        self.selection = selection
        self.prefix = prefix
        self.pending: deque[Pending] = deque()
        self.last: dict[str, float] = {}  # the metrics of the newest result, as they were logged

    def submit(self, trainer: pl.Trainer, evaluator: Evaluator, logged_step: int, with_figure: bool) -> None:
        stand_ins = {id(trainer): stage.trainer_facts(trainer)}
        attach = figures.rendered if with_figure else None
        future = evaluator.submitter().submit(evaluator, self.options, trainer.lightning_module, stand_ins, attach)
        self.pending.append(Pending(future, trainer.current_epoch, trainer.global_step, logged_step))

    def collect(self, trainer: pl.Trainer, wait: bool = False) -> None:
        """Take the results that are ready, or wait for all. Raises the exception of one that failed."""
        while self.pending and (wait or self.pending[0].future.done()):
            pending = self.pending.popleft()
            if not pending.future.cancelled():
                self._take(trainer, pending)

    def salvage(self, trainer: pl.Trainer) -> None:
        """Take the results that were ready when the run failed, without hiding its exception behind another."""
        with contextlib.suppress(Exception):
            self.collect(trainer)
        self.pending.clear()

    def _take(self, trainer: pl.Trainer, pending: Pending) -> None:
        report = pending.future.result()
        self.last = {self.prefix + name: value for name, value in report.metrics.items()}
        refuse_monitors(trainer, self.last.__contains__)
        for logger in trainer.loggers:
            logger.log_metrics(self.last | {"epoch": pending.epoch}, pending.logged_step)
            logger.save()
        figures.log_image(trainer, f"{self.prefix}report", pending.future.attachment, pending.logged_step)
        self.selection.consider(trainer, report, pending.future.weights, pending.epoch, pending.step)


def refuse_monitors(trainer: Any, is_ours: Callable[[str], bool]) -> None:
    """Lightning's monitors would pair a late result with the weights of the moment."""
    for callback in trainer.callbacks:
        if isinstance(callback, ModelCheckpoint | EarlyStopping) and callback.monitor and is_ours(callback.monitor):
            raise ValueError(
                f"{type(callback).__name__} monitors {callback.monitor!r}, which with background=True arrives after "
                "the weights have moved on. Give ValidationCallback monitor= and patience= instead: it keeps the "
                "weights that were scored."
            )
