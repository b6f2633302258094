"""A report's figure, for the loggers that can show one."""

import importlib.util
import warnings

import lightning.pytorch as pl
import numpy as np
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from ...report import Report


def can_show(trainer: pl.Trainer) -> bool:
    wanted = any(isinstance(logger, TensorBoardLogger | WandbLogger) for logger in trainer.loggers)
    return wanted and trainer.is_global_zero and importlib.util.find_spec("matplotlib") is not None


def rendered(report: Report) -> np.ndarray | None:
    """The `(H, W, 3)` pixels of `report.plot()`; None if there is nothing to draw."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    try:
        canvas = FigureCanvasAgg(report.plot())
        canvas.draw()
    except Exception as error:  # no picture is worth a training run
        warnings.warn(f"the report's figure is not logged: {error} Pass figures=False to stop trying.", stacklevel=1)
        return None
    return np.array(canvas.buffer_rgba())[..., :3]


def log_image(trainer: pl.Trainer, name: str, image: np.ndarray | None, step: int) -> None:
    if image is None:
        return
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(name, image, step, dataformats="HWC")
        elif isinstance(logger, WandbLogger):
            logger.log_image(name, [image], step)
