"""The fused operations. Each module holds an op's checks, its torch version and its launchers."""

from .dispatch import backend
from .scoring.atomization import atomization
from .scoring.denormalize import denormalize
from .scoring.ensemble_stats import ensemble_stats
from .scoring.error_stats import error_stats
from .scoring.field_stats import field_stats
from .scoring.rk_stage import rk_stage

__all__ = ["atomization", "backend", "denormalize", "ensemble_stats", "error_stats", "field_stats", "rk_stage"]
