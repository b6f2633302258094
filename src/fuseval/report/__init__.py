"""Results, tables and plots."""

from .measure import Measure
from .results import Comparison, Report, Sweep

__all__ = ["Comparison", "Measure", "Report", "Sweep"]
