"""The primitives of the compiler's IR. csrc/cpu/nn/primitives.h has each on SIMD vectors, in this order."""

import enum

# Comparisons give 0 or 1, `choose` is `where`, and `fma` is `a * b + c`. `maximum` and `minimum` keep a NaN.
# fmt: off
Primitive = enum.IntEnum("Primitive", [
    "copy", "add", "sub", "mul", "div", "fma", "greater", "at_least", "equal", "choose", "maximum", "minimum",
    "sqrt", "exp", "log", "log1p", "pow", "sin", "cos", "acos", "tanh", "sigmoid", "silu", "normal_cdf", "gelu",
], start=0)
# fmt: on

Reduction = enum.IntEnum("Reduction", ["sum", "max"], start=len(Primitive))
