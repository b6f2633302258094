"""Validation of flow-matching models: integrate, denormalize, score."""
