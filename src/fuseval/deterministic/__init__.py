"""Validation of deterministic surrogates."""
