// A matrix product for each sample. The right factor is packed as it is needed, a few columns at a time.
#include "cpu/nn/linear.h"

namespace fuseval::cpu {

void bmm(Array out, const Epilogue& epilogue, In<void> a, In<void> b, In<float> bias,
         std::array<std::array<Index, 3>, 2> strides, std::array<Index, 3> shape, Index columns) {
  const Index samples = shape[0], rows = shape[1], depth = shape[2], block = 64;
  visit_full(out, [&](auto* results) {
    using T = std::decay_t<decltype(*results)>;
    parallel_for(samples, samples * rows * depth * columns / 32, [&](Index sample) {
      const T* left = static_cast<const T*>(a.data) + sample * strides[0][0];
      const T* right = static_cast<const T*>(b.data) + sample * strides[1][0];
      T *packed = scratch<T>(depth * block), *y = results + sample * rows * columns;
      for (Index first = 0; first < columns; first += block) {
        const Index n = std::min(block, columns - first);
        pack_matrix(packed, right + first * strides[1][2], depth, n, strides[1][1], strides[1][2]);
        multiply<T>(y + first, columns, left, strides[0][1], packed, nullptr, rows, depth, n);
      }
      for (Index row = 0; bias && row < rows; ++row)
        std::for_each_n(y + row * columns, columns, [lift = bias[row]](T& value) { value += lift; });
      if constexpr (std::is_same_v<T, float>) finish(epilogue, results, columns, sample * rows, rows);
    });
  });
}

}  // namespace fuseval::cpu
