#include "common/atomization.h"
#include "cuda/warps.cuh"

namespace fuseval::cuda {

static __global__ void atomization_kernel(Atomization job) {
  const Index s = task_index();
  if (s >= job.structures) return;
  double sum = 0;
  if (job.table) {
    Index begin, end;
    if (!job.span(s, begin, end)) sum = NAN, end = begin;
    for (Index atom = begin + lane_index(); atom < end; atom += warp)
      sum += job.owner[atom] == s ? job.e0(atom) : double(NAN);
    for (int distance = warp / 2; distance; distance /= 2) sum += from_lane_above(sum, distance);
  }
  if (lane_index() == 0) job.finish(s, sum);
}

void atomization(Out<double> out, Array prediction, Array label, In<Index> numbers, In<Index> owner,
                 In<Index> counts, In<Index> ends, In<double> table, Index structures, Index atoms,
                 Index elements, bool per_atom, std::uintptr_t stream) {
  launch(atomization_kernel, structures, stream,
         Atomization{prediction, label, numbers, owner, counts, ends, table, structures, atoms, elements, per_atom,
                     out});
}

}  // namespace fuseval::cuda
