#include "common/atomization.h"

#include "cpu/machine.h"

namespace fuseval::cpu {

void atomization(Out<double> out, Array prediction, Array label, In<Index> numbers, In<Index> owner,
                 In<Index> counts, In<Index> ends, In<double> table, Index structures, Index atoms,
                 Index elements, bool per_atom) {
  const Atomization job{prediction, label, numbers, owner,    counts,   ends,
                        table,      structures, atoms, elements, per_atom, out};
  const auto span_sum = [&](Index s) -> double {
    Index atom, end;
    if (!job.span(s, atom, end)) return NAN;
    Index strays = 0;
    for (Index i = atom; i < end; ++i) strays |= owner[i] ^ s;
    double sum[4] = {};  // independent chains of additions
    for (; atom + 4 <= end; atom += 4)
      for (int i = 0; i < 4; ++i) sum[i] += job.e0(atom + i);
    for (; atom < end; ++atom) sum[0] += job.e0(atom);
    return strays ? NAN : (sum[0] + sum[1]) + (sum[2] + sum[3]);
  };
  parallel_for(structures, table ? atoms : structures, [&](Index s) { job.finish(s, table ? span_sum(s) : 0); });
}

}  // namespace fuseval::cpu
