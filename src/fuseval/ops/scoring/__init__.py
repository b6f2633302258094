"""The ops around the model: solver steps, denormalization, statistics and reference energies."""
