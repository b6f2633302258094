"""The best result of a run so far, with its weights."""

import itertools
import math
import os
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ...report import Report


@dataclass
class Best:
    """
    Attributes:
        score: the value of the monitored metric.
        epoch, step: the trainer's `current_epoch` and `global_step` when the weights were copied.
        path: their file, if one was written.
        weights, report: the module's state dict and its report. None if the run was resumed since.
    """

    score: float
    epoch: int
    step: int
    path: str | None = None
    weights: dict[str, Any] | None = None
    report: Report | None = None


class Selection:
    """Keeps the best weights, and counts the results since. The arguments are those of `ValidationCallback`."""

    def __init__(self, monitor: str | None, mode: str | None, patience: int | None, dirpath: Any) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode is {mode!r}; expected 'min', 'max' or None.")
        if patience is not None and not (isinstance(patience, int) and patience >= 1):
            raise ValueError(f"patience is {patience!r}; expected a whole number of at least 1.")
        self.monitor = monitor
        self.mode = mode
        self.patience = patience
        self.dirpath = dirpath
        self.best: Best | None = None
        self.since_best = 0

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.since_best >= self.patience

    def consider(self, trainer: pl.Trainer, report: Report, weights: dict[str, Any], epoch: int, step: int) -> None:
        name = self.monitor or next(iter(report.metrics))
        if name not in report.metrics:
            raise ValueError(f"monitor is {name!r}; the evaluator reports {', '.join(report.metrics)}.")
        score = report.metrics[name]
        to_beat = math.inf if self.best is None else self._loss(self.best.score, report, name)
        if not (math.isfinite(score) and self._loss(score, report, name) < to_beat):
            self.since_best += 1
            return
        former = self.best
        self.best = Best(score, epoch, step, None, weights, report)
        self.since_best = 0
        self._save(trainer, self.best, former)

    def _loss(self, score: float, report: Report, name: str) -> float:
        if self.mode is not None:
            return score if self.mode == "min" else -score
        # A group's metric, or a `mean_` alias, ends with the name of its measure.
        measures = [own for own in report.measures if name == own or name.endswith((f"/{own}", f"mean_{own}"))]
        return abs(score - (report.measures[max(measures, key=len)].ideal if measures else 0))

    def _save(self, trainer: pl.Trainer, best: Best, former: Best | None) -> None:
        """Write what `load_from_checkpoint` needs, and then remove the file that this replaces."""
        folder = self.dirpath or getattr(trainer.checkpoint_callback, "dirpath", None)
        if folder is None:
            return
        module = trainer.lightning_module
        checkpoint = {
            "state_dict": best.weights,
            "epoch": best.epoch,
            "global_step": best.step,
            "pytorch-lightning_version": pl.__version__,
            module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
            module.CHECKPOINT_HYPER_PARAMS_NAME: getattr(module, "_hparams_name", None),
        }
        best.path = _unused_path(os.path.join(folder, f"best-epoch={best.epoch}-step={best.step}"))
        files = TorchCheckpointIO()
        files.save_checkpoint(checkpoint, best.path)
        if former and former.path and os.path.dirname(former.path) == os.path.dirname(best.path):
            files.remove_checkpoint(former.path)

    def state_dict(self) -> dict[str, Any]:
        if self.best is None:
            return {}
        best = {name: getattr(self.best, name) for name in ("score", "epoch", "step", "path")}
        return {"best": best, "since_best": self.since_best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.best is None:
            self.best = Best(**state["best"])
            self.since_best = state["since_best"]


def _unused_path(stem: str) -> str:
    """Another run's file is never overwritten."""
    paths = (f"{stem}{f'-v{number}' if number else ''}.ckpt" for number in itertools.count())
    return next(path for path in paths if not get_filesystem(path).exists(path))
