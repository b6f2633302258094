"""Compiles a call of a model: trace, analyses, passes, program. It knows no loaders, evaluators or timings.

docs/architecture.md follows a small model through it.
"""

from .analyses.rows import Rows
from .call import Bound, CompiledCall
from .errors import GuardFailure, LazyInit, ModelError, Unsupported, describe
from .nodes import Role
from .passes import Optimizations
from .tracing.snapshot import Snapshot
from .variants import Input, Variant

__all__ = [
    "Bound",
    "CompiledCall",
    "GuardFailure",
    "Input",
    "LazyInit",
    "ModelError",
    "Optimizations",
    "Role",
    "Rows",
    "Snapshot",
    "Unsupported",
    "Variant",
    "describe",
]
