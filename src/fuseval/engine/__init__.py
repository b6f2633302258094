"""Runs a model over a loader, fast and without disturbing it. Knows no fields and no atoms."""
