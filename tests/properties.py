"""Hypothesis, for modules that also hold GPU tests: without it their property tests are skipped, and the rest run."""

from unittest.mock import MagicMock

import pytest

__all__ = ["given", "st"]

try:
    from hypothesis import HealthCheck, given, settings
    from hypothesis import strategies as st
except ImportError:
    st = MagicMock()

    def given(*strategies):
        return pytest.mark.skip(reason="needs hypothesis")

else:
    settings.register_profile(
        "quick",
        max_examples=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")
