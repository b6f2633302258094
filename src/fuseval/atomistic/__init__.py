"""Validation of interatomic potentials: energies, forces, stress and reference energies."""
