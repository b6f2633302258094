"""Validation over many time steps."""
