"""Lowers the IR to Triton: regions.py finds what fuses, source.py writes a kernel for it, kernel.py launches that."""

from .products import AROUND_PRODUCTS
from .rewriting import fuse_for_triton

__all__ = ["AROUND_PRODUCTS", "fuse_for_triton"]
