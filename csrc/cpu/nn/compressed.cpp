#include "cpu/nn/compressed.h"

#include "cpu/kernels.h"

namespace fuseval::cpu {
namespace {

template <class T>
bool has_values(const T* row, Index columns) {
  return std::any_of(row, row + columns, [](T value) { return value != 0; });
}

template <class T>
Index block_columns(const T* matrices, Index size) {
  constexpr Index wide = Compressed<T>::wide;
  Index in_blocks = 0;
  for (Index at = 0; at < size; at += wide) in_blocks += wide * has_values(matrices + at, wide);
  const Index alone = std::count_if(matrices, matrices + size, [](T value) { return value != 0; });
  return 2 * alone < in_blocks ? 1 : wide;
}

template <class T>
void compress_typed(std::int32_t* index, T* values, const T* matrices, Index count, Index depth, Index width) {
  const Index columns = block_columns(matrices, count * depth * width);
  index[0] = columns;
  index[1] = count * width / columns;
  std::int32_t* starts = index + 2;
  std::int32_t* rows = starts + index[1] + 1;
  std::int32_t kept = 0;
  for (const T* matrix = matrices; matrix < matrices + count * depth * width; matrix += depth * width) {
    for (Index first = 0; first < width; first += columns) {
      *starts++ = kept;
      for (Index k = 0; k < depth; ++k) {
        const T* row = matrix + k * width + first;
        if (!has_values(row, columns)) continue;
        values = std::copy_n(row, columns, values);
        rows[kept++] = k;
      }
    }
  }
  *starts = kept;
}

}  // namespace

void compress(Out<std::int32_t> index, Array values, In<void> matrices, Index count, Index depth, Index width) {
  visit_full(values, [&](auto* typed) {
    using T = std::decay_t<decltype(*typed)>;
    compress_typed(index.data, typed, static_cast<const T*>(matrices.data), count, depth, width);
  });
}

}  // namespace fuseval::cpu
