// The arithmetic of `atomization` for one structure, shared by the CPU and CUDA kernels.
#pragma once

#include <cmath>

#include "common/array.h"

namespace fuseval {

struct Atomization {
  Array prediction, label;      // (structures,)
  In<Index> numbers, owner;     // (atoms,): each atom's element and structure
  In<Index> counts, ends;       // (structures,): atoms in each, and their running total
  In<double> table;             // (elements,), or null
  Index structures, atoms, elements;
  bool per_atom;
  Out<double> out;              // (3, structures): prediction, label, an element with no E0 (or NaN)

  SHARED double e0(Index atom) const {
    const Index z = numbers[atom];
    return std::uint64_t(z) < std::uint64_t(elements) ? table[z] : double(NAN);
  }

  // Where the atoms of structure s lie if the batch is grouped by structure.
  SHARED bool span(Index s, Index& begin, Index& end) const {
    end = ends[s];
    begin = end - counts[s];
    return 0 <= begin && begin <= end && end <= atoms;
  }

  // Takes the E0 sum over the span. NaN stands for a missing E0 or for a span that holds other
  // structures' atoms; only then are the atoms searched one by one.
  SHARED void finish(Index s, double sum) const {
    double missing = NAN;
    if (sum != sum) {
      sum = 0;
      for (Index atom = 0, found = 0; atom < atoms && found < counts[s]; ++atom) {
        if (owner[atom] != s) continue;
        const double value = e0(atom);
        if (value != value) missing = missing > numbers[atom] ? missing : numbers[atom];
        else sum += value;
        ++found;
      }
    }
    const double divisor = per_atom ? counts[s] : 1;
    out[s] = (prediction[s] - sum) / divisor;
    out[structures + s] = (label[s] - sum) / divisor;
    out[2 * structures + s] = missing;
  }
};

}  // namespace fuseval
