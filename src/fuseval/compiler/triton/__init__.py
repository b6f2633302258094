"""Lowers the IR to Triton: regions.py finds what fuses, source.py writes a kernel for it, kernel.py launches that."""

from .products import AROUND_PRODUCTS
from .rewriting import fuse_for_triton
from .stepping import SIZE, START, append_step

__all__ = ["AROUND_PRODUCTS", "SIZE", "START", "append_step", "fuse_for_triton"]
