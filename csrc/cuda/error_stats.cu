#include "common/error_sums.h"
#include "cuda/warps.cuh"

namespace fuseval::cuda {

using Sums = ErrorSums<double>;

static __global__ void error_stats_kernel(double* out, Array prediction, Array label, const bool* keep,
                                          const Index* order, const Index* bounds, Index rows, Index width,
                                          Index groups, Index splits, bool vectors) {
  const Index task = task_index(), g = task / splits;
  if (g >= groups) return;
  const Index begin = bounds ? bounds[g] : 0, end = bounds ? bounds[g + 1] : rows;
  Sums sums;
  for (Index at = begin + task % splits * warp + lane_index(); at < end; at += splits * warp) {
    const Index row = order ? order[at] : at;
    if (keep && !keep[row]) continue;
    for (Index i = row * width; i < (row + 1) * width; ++i) sums.add(prediction[i], label[i]);
    if (vectors) sums.add_vector(prediction, label, row * width, width);
  }
  for (int distance = warp / 2; distance; distance /= 2)
    for (int c = 0; c < Sums::columns; ++c) sums.merge(c, from_lane_above(sums.column[c], distance));
  if (lane_index() != 0) return;
  sums.show_nan();
  reinterpret_cast<Sums*>(out)[task] = sums;
}

void error_stats(Out<double> out, Array prediction, Array label, In<bool> keep, In<Index> order, In<Index> bounds,
                 Index rows, Index width, Index groups, Index splits, bool vectors, std::uintptr_t stream) {
  launch(error_stats_kernel, groups * splits, stream, out.data, prediction, label, keep.data, order.data,
         bounds.data, rows, width, groups, splits, vectors);
}

}  // namespace fuseval::cuda
