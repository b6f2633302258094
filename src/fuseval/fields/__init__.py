"""What the evaluators of fields share: batches, units, metrics and their statistics."""
