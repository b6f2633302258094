// The CUDA kernels. Each is launched on `stream`, which belongs to the current device.
#pragma once

#include "common/array.h"

namespace fuseval::cuda {

void atomization(Out<double> out, Array prediction, Array label, In<Index> numbers, In<Index> owner,
                 In<Index> counts, In<Index> ends, In<double> table, Index structures, Index atoms,
                 Index elements, bool per_atom, std::uintptr_t stream);

// Group g holds the rows order[bounds[g] .. bounds[g + 1]); with both null, one group holds them all.
// `out` is (groups, splits, columns).
void error_stats(Out<double> out, Array prediction, Array label, In<bool> keep, In<Index> order, In<Index> bounds,
                 Index rows, Index width, Index groups, Index splits, bool vectors, std::uintptr_t stream);

}  // namespace fuseval::cuda
