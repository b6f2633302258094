// A matrix product for each sample. The right factor is packed as it is needed, a few columns at a time.
#include "cpu/nn/linear.h"

namespace fuseval::cpu {

void bmm(Array out, const Epilogue& epilogue, In<void> a, In<void> b, In<float> bias, std::array<Axes, 2> strides,
         Axes shape, Index columns) {
  constexpr Index block = 64, most_rows = 240, few_rows = 24;
  const Index samples = shape[0] * shape[1], rows = shape[2], depth = shape[3], bands = ceil_div(rows, most_rows);
  const bool as_it_is = rows <= few_rows && strides[1][3] == 1 && columns % strip == 0;  // packing would not pay
  visit_full(out, [&](auto* results) {
    using T = std::decay_t<decltype(*results)>;
    parallel_for(samples * bands, samples * rows * depth * columns / 32, [&](Index task) {
      const Index sample = task / bands, top = task % bands * rows / bands;
      const Index height = (task % bands + 1) * rows / bands - top;
      const auto part = [&](In<void> factor, const Axes& own, Index row, Index column) {
        const Index at = sample / shape[1] * own[0] + sample % shape[1] * own[1] + row * own[2] + column * own[3];
        return Matrix<T>{static_cast<const T*>(factor.data) + at, own[2], own[3]};
      };
      T *packed = scratch<T>(depth * block), *y = results + (sample * rows + top) * columns;
      for (Index first = 0; first < columns; first += block) {
        const Index n = std::min(block, columns - first);
        const Matrix<T> right = part(b, strides[1], 0, first);
        if (!as_it_is) pack_matrix(packed, right, depth, n);
        const auto weights = as_it_is ? Strips<T>::row_major(right.data, right.pitch) : Strips<T>::packed(packed, depth);
        multiply<T>(y + first, columns, part(a, strides[0], top, 0), weights, nullptr, height, depth, n);
      }
      for (Index row = 0; bias && row < height; ++row)
        std::for_each_n(y + row * columns, columns, [lift = bias[top + row]](T& value) { value += lift; });
      if constexpr (std::is_same_v<T, float>) finish(epilogue, results, columns, sample * rows + top, height);
    });
  });
}

}  // namespace fuseval::cpu
