// The matrix product under the layer kernels.
#pragma once

#include "cpu/machine.h"

namespace fuseval::cpu {

// A packed matrix is a run of strips, each `depth` rows of `strip` columns, the last padded with zeros.
constexpr Index strip = 16;

inline Index padded(Index columns) { return ceil_div(columns, strip) * strip; }

// Both run on the calling thread. One of the matrix's strides is 1.
template <class T>
void pack_matrix(T* out, const T* matrix, Index depth, Index columns, Index row_stride, Index column_stride);

// out = x · packed + bias. Rows of `x` and `out` lie `*_pitch` values apart.
template <class T>
void multiply(T* out, Index out_pitch, const T* x, Index x_pitch, const T* packed, const T* bias, Index rows,
              Index depth, Index columns);

}  // namespace fuseval::cpu
