"""Validation in a process of its own, while training goes on."""
