"""The Triton kernels, a module per op, each with a `launch` that takes the arguments of the torch version.

Inner loops run in float32. Sums leave a block as float64, and squares are taken after division by the
block's largest value, so they neither overflow nor lose digits on a long field. No kernel uses a
floating-point atomic.
"""
