#include "cpu/linear.h"

#include "cpu/exponential.h"

namespace fuseval::cpu {
namespace {

// A tile of 6 rows by `widest` vectors fills the register file.
constexpr int widest = vector_bytes == 64 ? 4 : 2;

struct Product {
  float* out;
  Index out_pitch;
  const float* x;
  Index x_pitch;
  const float *packed, *bias;
  Index rows, depth, columns;

  template <int Rows, int Vectors>
  void tile(Index row, Index column) const {
    Floats sum[Rows][Vectors];
    const float* weights[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Index c = column + v * float_lanes;
      weights[v] = packed + c / strip * strip * depth + c % strip;
      const Floats start = bias ? load<Floats>(bias + c, columns - c) : Floats{};
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sum[r][v] = start;
    }
    const float* in = x + row * x_pitch;
    for (Index k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) sum[r][v] += in[r * x_pitch + k] * load<Floats>(weights[v] + k * strip);
      }
    }
    float* to = out + row * out_pitch + column;
    const Index pitch = out_pitch, left = columns - column - (Vectors - 1) * float_lanes;
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v)
        store(to + r * pitch + v * float_lanes, sum[r][v], v + 1 < Vectors ? float_lanes : left);
    }
  }

  template <int Vectors = widest>
  void panel(Index column) const {
    if constexpr (Vectors > 1)
      if (columns - column <= (Vectors - 1) * float_lanes) return panel<Vectors - 1>(column);
    Index row = 0;
    for (; row + 6 <= rows; row += 6) tile<6, Vectors>(row, column);
    if (row + 4 <= rows) tile<4, Vectors>(row, column), row += 4;
    if (row + 2 <= rows) tile<2, Vectors>(row, column), row += 2;
    if (row < rows) tile<1, Vectors>(row, column);
  }
};

}  // namespace

void multiply(float* out, Index out_pitch, const float* x, Index x_pitch, const float* packed, const float* bias,
              Index rows, Index depth, Index columns) {
  const Product product{out, out_pitch, x, x_pitch, packed, bias, rows, depth, columns};
  for (Index column = 0; column < columns; column += widest * float_lanes) product.panel(column);
}

void pack(Out<float> out, In<float> matrix, Index depth, Index columns, Index row_stride, Index column_stride) {
  parallel_blocks(columns, strip, depth * columns, [&](Index begin, Index end) {
    float* to = out + begin * depth;
    for (Index k = 0; k < depth; ++k)
      for (Index c = begin; c < begin + strip; ++c) *to++ = c < end ? matrix[k * row_stride + c * column_stride] : 0;
  });
}

void linear(Out<float> out, In<float> x, In<float> packed, In<float> bias, In<float> residual, Index rows, Index depth,
            Index columns, int activation) {
  const Index block = 6 * ceil_div(rows, 6 * ceil_div(rows, 120));
  parallel_blocks(rows, block, rows * depth * columns / 32, [&](Index begin, Index end) {
    multiply(out + begin * columns, columns, x + begin * depth, depth, packed, bias, end - begin, depth, columns);
    for (Index at = begin * columns; (activation || residual) && at < end * columns; at += float_lanes) {
      const Index left = end * columns - at;
      Floats y = load<Floats>(out + at, left);
      y = activation == 1 ? (y < 0 ? Floats{} : y) : activation == 2 ? silu(y) : y;
      store(out + at, residual ? y + load<Floats>(residual + at, left) : y, left);
    }
  });
}

}  // namespace fuseval::cpu
