"""Fuses the work on a graph's edges, and that on its atoms, into a few row programs.

Most of a message-passing model treats each edge, or each atom, by itself: gather, multiply, a small
matrix product, scatter, and the same backwards. One op at a time this is bound by memory and by Python.
Nothing is compiled to machine code, so it takes a fraction of a second and fits into an evaluator's first call.
"""

from .builder import fuse_rows

__all__ = ["fuse_rows"]
