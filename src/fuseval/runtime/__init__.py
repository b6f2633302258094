"""Runs a pass: loading, chunks, workers, ranks, isolation from training, the choice of plan, and explain."""
