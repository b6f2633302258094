// The arithmetic of `error_stats`, shared by the CPU and CUDA kernels.
#pragma once

#include <cmath>

#include "common/array.h"

namespace fuseval {

// The columns of `ErrorStats` in ops/error_stats.py. V is double, or a SIMD vector of them.
template <class V>
struct ErrorSums {
  enum { count, error, absolute, squared, maximum, label, label_squared, vectors, norm, cosine, columns };
  V column[columns] = {};

  // One component. A NaN label is not scored.
  SHARED void add(V predicted, V expected) {
    const V zero = {};
    const auto scored = expected == expected;
    const V e = scored ? predicted - expected : zero, y = scored ? expected : zero;
    column[count] += scored ? zero + 1 : zero;
    column[error] += e;
    column[absolute] += magnitude(e);
    column[squared] += e * e;
    column[maximum] = larger(column[maximum], magnitude(e));
    column[label] += y;
    column[label_squared] += y * y;
  }

  // One row as a vector: |p - y| and 1 - cos(p, y), where a zero vector is at right angles to
  // every vector but zero.
  template <class Values>
  SHARED void add_vector(const Values& predicted, const Values& expected, Index first, Index width) {
    double ee = 0, pp = 0, yy = 0, py = 0;
    for (Index i = first; i < first + width; ++i) {
      const double p = predicted[i], y = expected[i];
      ee += (p - y) * (p - y), pp += p * p, yy += y * y, py += p * y;
    }
    if (yy != yy) return;
    column[vectors] += 1;
    column[norm] += sqrt(ee);
    column[cosine] += pp * yy == 0 ? double(ee != 0) : 1 - py / sqrt(pp * yy);
  }

  SHARED void merge(int c, V other) {
    column[c] = c == maximum ? larger(column[c], other) : column[c] + other;
  }

  // Comparisons skip NaN, sums don't.
  SHARED void show_nan() {
    if (column[absolute] != column[absolute]) column[maximum] = NAN;
  }
};

}  // namespace fuseval
