#include "cpu/nn/linear.h"

namespace fuseval::cpu {
namespace {

// A tile of 6 rows by `widest` vectors fills the register file.
constexpr int widest = vector_bytes == 64 ? 4 : 2;

// Only the instructions below need the processor's bfloat16 support, so they are spelled out instead of built apart.
#ifdef __AVX512F__
ALWAYS_INLINE void add_paired_products(Floats& sum, Floats a, Floats b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

ALWAYS_INLINE Floats paired(Floats first, Floats second) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return first;
}
#else
void add_paired_products(Floats&, Floats, Floats) { std::abort(); }
Floats paired(Floats, Floats) { std::abort(); }
#endif

// With `Pairs`, each float of the factors holds two bfloat16 values that follow each other along the depth.
// `Usual` factors are dense rows and a packed matrix. With constant steps, a narrow tile is a tenth faster.
template <class T, bool Usual, bool Pairs = false>
struct Product {
  T* out;
  Index out_pitch;
  Matrix<T> x;
  Strips<T> right;
  const T* bias;
  Index rows, depth, columns;

  template <int Rows, int Vectors>
  void tile(Index row, Index column) const {
    Vector<T> sum[Rows][Vectors];
    const T* weights[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Index c = column + v * lanes<T>;
      weights[v] = right.data + c / strip * right.gap + c % strip;
      const Vector<T> start = bias ? load(bias + c, columns - c) : Vector<T>{};
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sum[r][v] = start;
    }
    const T* in = x.data + row * x.pitch;
    for (Index k = 0, at = 0; k < depth; ++k, in += Usual ? 1 : x.step, at += Usual ? strip : right.pitch) {
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) {
          if constexpr (Pairs) add_paired_products(sum[r][v], in[r * x.pitch] - Floats{}, load(weights[v] + at));
          else sum[r][v] += in[r * x.pitch] * load(weights[v] + at);
        }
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
    for (; row + 6 <= rows && row + 8 != rows; row += 6) tile<6, Vectors>(row, column);  // 4 + 4 beat 6 + 2
    for (; row + 4 <= rows; row += 4) tile<4, Vectors>(row, column);
    if (row + 2 <= rows) tile<2, Vectors>(row, column), row += 2;
    if (row < rows) tile<1, Vectors>(row, column);
  }

  void run() const {
    for (Index column = 0; column < columns; column += widest * lanes<T>) panel(column);
  }
};

// As `multiply`, for contiguous rows that are rounded to bfloat16 and weights that were packed in pairs.
void multiply_pairs(float* out, const float* x, const float* packed, const float* bias, Index rows, Index depth,
                    Index columns) {
  constexpr Index width = lanes<float>;
  const Index pairs = ceil_div(depth, 2), pitch = padded(pairs);
  float* rounded = scratch<float>(rows * pitch);
  for (Index row = 0; row < rows; ++row, x += depth) {
    for (Index k = 0; k < depth; k += 2 * width) {
      const Floats second = k + width < depth ? load(x + k + width, depth - k - width) : Floats{};
      store(rounded + row * pitch + k / 2, paired(load(x + k, depth - k), second));
    }
  }
  const auto weights = Strips<float>::packed(packed, pairs);
  Product<float, true, true>{out, columns, {rounded, pitch}, weights, bias, rows, pairs, columns}.run();
}

}  // namespace

bool multiplies_bfloat16() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

template <class T>
void pack_matrix(T* out, Matrix<T> source, Index depth, Index columns) {
  const auto [matrix, row_stride, column_stride] = source;
  const auto place = [&](Index k, Index c) { return out + c / strip * strip * depth + k * strip + c % strip; };
  for (Index k = 0; column_stride == 1 && k < depth; ++k) {
    for (Index c = 0; c < padded(columns); c += lanes<T>)
      store(place(k, c), c < columns ? load(matrix + k * row_stride + c, columns - c) : Vector<T>{});
  }
  for (Index c = 0; column_stride != 1 && c < padded(columns); c += lanes<T>) {
    T* to = place(0, c);
    for (Index k = 0; k < depth; k += lanes<T>) {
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
void multiply(T* out, Index pitch, Matrix<T> x, Strips<T> weights, const T* bias, Index rows, Index depth,
              Index columns) {
  if (x.step == 1 && weights.pitch == strip) Product<T, true>{out, pitch, x, weights, bias, rows, depth, columns}.run();
  else Product<T, false>{out, pitch, x, weights, bias, rows, depth, columns}.run();
}

template void pack_matrix(float*, Matrix<float>, Index, Index);
template void multiply(float*, Index, Matrix<float>, Strips<float>, const float*, Index, Index, Index);
template void pack_matrix(double*, Matrix<double>, Index, Index);
template void multiply(double*, Index, Matrix<double>, Strips<double>, const double*, Index, Index, Index);

void pack(Array out, In<void> matrix, Index depth, Index columns, Index row_stride, Index column_stride) {
  visit_full(out, [&](auto* to) {
    using T = std::decay_t<decltype(*to)>;
    pack_matrix<T>(to, {static_cast<const T*>(matrix.data), row_stride, column_stride}, depth, columns);
  });
}

void linear(Array out, const Epilogue& epilogue, In<void> x, In<void> packed, In<void> bias, Index rows, Index depth,
            Index columns, bool bfloat16) {
  if (rows == 0) return;
  const Index block = 6 * ceil_div(rows, 6 * ceil_div(rows, 120));
  visit_full(out, [&](auto* y) {
    using T = std::decay_t<decltype(*y)>;
    const auto typed = [](In<void> input) { return static_cast<const T*>(input.data); };
    parallel_blocks(rows, block, rows * depth * columns / 32, [&](Index begin, Index end) {
      constexpr bool single = std::is_same_v<T, float>;
      const T* in = typed(x) + begin * depth;
      T* to = y + begin * columns;
      const auto weights = Strips<T>::packed(typed(packed), depth);
      if (!bfloat16) multiply(to, columns, {in, depth}, weights, typed(bias), end - begin, depth, columns);
      else if constexpr (single) multiply_pairs(to, in, typed(packed), typed(bias), end - begin, depth, columns);
      if constexpr (single) finish(epilogue, y, columns, begin, end - begin);
    });
  });
}

}  // namespace fuseval::cpu
