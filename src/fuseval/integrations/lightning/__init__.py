"""Validation as a Lightning callback."""

from .callback import ValidationCallback

__all__ = ["ValidationCallback"]
