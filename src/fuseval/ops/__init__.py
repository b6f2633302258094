"""The fused operations. Each module holds an op's checks, its torch version and its launchers."""

from .atomization import atomization
from .denormalize import denormalize
from .dispatch import backend
from .ensemble_stats import ensemble_stats
from .error_stats import error_stats
from .field_stats import field_stats
from .rk_stage import rk_stage

__all__ = ["atomization", "backend", "denormalize", "ensemble_stats", "error_stats", "field_stats", "rk_stage"]
