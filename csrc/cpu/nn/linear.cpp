#include "cpu/nn/linear.h"

namespace fuseval::cpu {
namespace {

// A tile of 6 rows by `widest` vectors fills the register file.
constexpr int widest = vector_bytes == 64 ? 4 : 2;

template <class T>
struct Product {
  T* out;
  Index out_pitch;
  const T* x;
  Index x_pitch;
  const T *packed, *bias;
  Index rows, depth, columns;

  template <int Rows, int Vectors>
  void tile(Index row, Index column) const {
    Vector<T> sum[Rows][Vectors];
    const T* weights[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Index c = column + v * lanes<T>;
      weights[v] = packed + c / strip * strip * depth + c % strip;
      const Vector<T> start = bias ? load(bias + c, columns - c) : Vector<T>{};
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sum[r][v] = start;
    }
    const T* in = x + row * x_pitch;
    for (Index k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) sum[r][v] += in[r * x_pitch + k] * load(weights[v] + k * strip);
      }
    }
    T* to = out + row * out_pitch + column;
    const Index pitch = out_pitch, left = columns - column - (Vectors - 1) * lanes<T>;
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v)
        store(to + r * pitch + v * lanes<T>, sum[r][v], v + 1 < Vectors ? lanes<T> : left);
    }
  }

  template <int Vectors = widest>
  void panel(Index column) const {
    if constexpr (Vectors > 1)
      if (columns - column <= (Vectors - 1) * lanes<T>) return panel<Vectors - 1>(column);
    Index row = 0;
    for (; row + 6 <= rows; row += 6) tile<6, Vectors>(row, column);
    if (row + 4 <= rows) tile<4, Vectors>(row, column), row += 4;
    if (row + 2 <= rows) tile<2, Vectors>(row, column), row += 2;
    if (row < rows) tile<1, Vectors>(row, column);
  }
};

}  // namespace

template <class T>
void pack_matrix(T* out, const T* matrix, Index depth, Index columns, Index row_stride, Index column_stride) {
  for (Index c = 0; c < padded(columns); c += lanes<T>) {
    T* to = out + c / strip * strip * depth + c % strip;
    for (Index k = 0; column_stride == 1 && k < depth; ++k)
      store(to + k * strip, c < columns ? load(matrix + k * row_stride + c, columns - c) : Vector<T>{});
    for (Index k = 0; column_stride != 1 && k < depth; k += lanes<T>) {
      Vector<T> v[lanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < lanes<T>; ++i)
        v[i] = c + i < columns ? load(matrix + (c + i) * column_stride + k, depth - k) : Vector<T>{};
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < lanes<T>; ++i)
        if (k + i < depth) store(to + (k + i) * strip, v[i]);
    }
  }
}

template <class T>
void multiply(T* out, Index out_pitch, const T* x, Index x_pitch, const T* packed, const T* bias, Index rows,
              Index depth, Index columns) {
  const Product<T> product{out, out_pitch, x, x_pitch, packed, bias, rows, depth, columns};
  for (Index column = 0; column < columns; column += widest * lanes<T>) product.panel(column);
}

template void pack_matrix(float*, const float*, Index, Index, Index, Index);
template void multiply(float*, Index, const float*, Index, const float*, const float*, Index, Index, Index);
template void pack_matrix(double*, const double*, Index, Index, Index, Index);
template void multiply(double*, Index, const double*, Index, const double*, const double*, Index, Index, Index);

void pack(Array out, In<void> matrix, Index depth, Index columns, Index row_stride, Index column_stride) {
  visit_full(out, [&](auto* to) {
    using T = std::decay_t<decltype(*to)>;
    pack_matrix(to, static_cast<const T*>(matrix.data), depth, columns, row_stride, column_stride);
  });
}

void linear(Array out, const Epilogue& epilogue, In<void> x, In<void> packed, In<void> bias, Index rows, Index depth,
            Index columns) {
  if (rows == 0) return;
  const Index block = 6 * ceil_div(rows, 6 * ceil_div(rows, 120));
  visit_full(out, [&](auto* y) {
    using T = std::decay_t<decltype(*y)>;
    const auto typed = [](In<void> input) { return static_cast<const T*>(input.data); };
    parallel_blocks(rows, block, rows * depth * columns / 32, [&](Index begin, Index end) {
      multiply(y + begin * columns, columns, typed(x) + begin * depth, depth, typed(packed), typed(bias), end - begin,
               depth, columns);
      if constexpr (std::is_same_v<T, float>) finish(epilogue, y, columns, begin, end - begin);
    });
  });
}

}  // namespace fuseval::cpu
