// A matrix without its zeros. The Clebsch-Gordan tensors of equivariant models are mostly zeros.
#pragma once

#include "cpu/machine.h"

namespace fuseval::cpu {

constexpr Index column_unit = 8;  // a matrix is padded to a multiple of so many columns

// The columns come in blocks, and each block keeps only the rows in which it is not all zeros. A block is as wide as
// the registers allow, unless single columns take less than half the products.
template <class T>
struct Compressed {
  static constexpr int wide = vector_bytes == 64 ? 8 : 4;

  Index columns;               // of a block
  const std::int32_t* starts;  // of each block's rows, and the end of the last
  const std::int32_t* rows;
  const T* values;  // `columns` for each of `rows`

  // `index` holds the columns of a block, the number of blocks, `starts` and `rows`.
  Compressed(const std::int32_t* index, const T* values)
      : columns(index[0]), starts(index + 2), rows(starts + index[1] + 1), values(values) {}
};

}  // namespace fuseval::cpu
