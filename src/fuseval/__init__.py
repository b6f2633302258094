"""Fast, exact validation of flow-matching PDE surrogates and interatomic potentials."""

from .atomistic.collect import collect_predictions
from .atomistic.conventions import Convention, register_target
from .atomistic.e0 import build_e0_lookup, fit_atomic_energies
from .atomistic.evaluator import AtomisticEvaluator
from .atomistic.metrics import available_metrics, get_metric, register_metric, score
from .atomistic.pairs import prediction_pairs
from .deterministic.evaluator import FieldEvaluator
from .fields.scores import score_ensemble, score_fields
from .flow.evaluator import FlowEvaluator
from .flow.velocity import VelocityField
from .ops import backend
from .report import Report
from .rollout.evaluator import RolloutEvaluator
from .runtime.modules import accelerated

__version__ = "0.2.0"
__all__ = [
    "AtomisticEvaluator",
    "Convention",
    "FieldEvaluator",
    "FlowEvaluator",
    "Report",
    "RolloutEvaluator",
    "VelocityField",
    "accelerated",
    "available_metrics",
    "backend",
    "build_e0_lookup",
    "collect_predictions",
    "fit_atomic_energies",
    "get_metric",
    "prediction_pairs",
    "register_metric",
    "register_target",
    "score",
    "score_ensemble",
    "score_fields",
]
