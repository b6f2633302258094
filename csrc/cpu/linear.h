// The matrix product under `linear` and `convolution`.
#pragma once

#include "cpu/machine.h"

namespace fuseval::cpu {

// A packed matrix is a run of strips, each `depth` rows of `strip` columns, the last padded with zeros.
constexpr Index strip = 16;

inline Index padded(Index columns) { return ceil_div(columns, strip) * strip; }

// out = x · packed + bias on the calling thread. Rows of `x` and `out` lie `*_pitch` floats apart.
void multiply(float* out, Index out_pitch, const float* x, Index x_pitch, const float* packed, const float* bias,
              Index rows, Index depth, Index columns);

}  // namespace fuseval::cpu
