// The matrix product under the layer kernels.
#pragma once

#include "cpu/machine.h"

namespace fuseval::cpu {

// A packed matrix is a run of strips, each `depth` rows of `strip` columns, the last padded with zeros.
constexpr Index strip = 16;

inline Index padded(Index columns) { return ceil_div(columns, strip) * strip; }

// A left factor. Its values lie `pitch` apart from row to row, and `step` apart from column to column.
template <class T>
struct Matrix {
  const T* data;
  Index pitch, step = 1;
};

// A right factor, in whole strips that start `gap` values apart. Its rows lie `pitch` apart.
template <class T>
struct Strips {
  const T* data;
  Index pitch, gap;

  static Strips packed(const T* data, Index depth) { return {data, strip, strip * depth}; }
  static Strips row_major(const T* data, Index pitch) { return {data, pitch, strip}; }
};

// Both run on the calling thread. Either the matrix's pitch or its step is 1.
template <class T>
void pack_matrix(T* out, Matrix<T> matrix, Index depth, Index columns);

// out = x · weights + bias. The rows of `out` lie `pitch` apart.
template <class T>
void multiply(T* out, Index pitch, Matrix<T> x, Strips<T> weights, const T* bias, Index rows, Index depth,
              Index columns);

}  // namespace fuseval::cpu
