// Winograd's minimal filtering along one axis: `outputs` results of a filter of `Taps` from
// `points` multiplications, y = Aᵀ[(G g) ⊙ (Bᵀ d)]. The matrices follow from the interpolation
// nodes 0, ±1, ±2, ±1/2 and ∞ by the Cook-Toom construction.
#pragma once

#include "cpu/machine.h"

namespace fuseval::cpu {

template <int Taps>
struct Winograd {
  static constexpr int taps = Taps, outputs = Taps == 1 ? 1 : Taps == 7 ? 2 : 4;
  static constexpr int points = outputs + Taps - 1;

  struct Matrices {
    double filter[points][Taps] = {};
    float input[points][points] = {}, output[outputs][points] = {};
  };

  static constexpr Matrices matrices = [] {
    constexpr double nodes[] = {0, 1, -1, 2, -2, 0.5, -0.5};
    Matrices m;
    for (int p = 0; p < points; ++p) {
      const bool infinite = p == points - 1;
      // The polynomial that vanishes at every other finite node, and its value at this one.
      double polynomial[points + 1] = {1}, value = 1, power = 1;
      for (int q = 0; q < points - 1; ++q) {
        if (q == p) continue;
        for (int i = points; i >= 0; --i) polynomial[i] = (i ? polynomial[i - 1] : 0) - nodes[q] * polynomial[i];
        if (!infinite) value *= nodes[p] - nodes[q];
      }
      for (int i = 0; i < points; ++i) {
        m.input[p][i] = polynomial[i];
        if (i < Taps) m.filter[p][i] = infinite ? i == Taps - 1 : power / value;
        if (i < outputs) m.output[i][p] = infinite ? i == outputs - 1 : power;
        if (!infinite) power *= nodes[p];
      }
    }
    return m;
  }();

  // Σ row[i] v[i] over i = first, first + step, ...; unrolling drops the zero coefficients.
  static ALWAYS_INLINE Floats dot(const float* row, const Floats* v, int first, int step) {
    Floats sum = -Floats{};  // adding to -0 is exact, so the compiler may omit it
#pragma GCC unroll 8
    for (int i = first; i < points; i += step)
      if (row[i] != 0) sum += row[i] * v[i];
    return sum;
  }

  // Bᵀ d. The rows of the nodes ±p share their even and their odd terms.
  static ALWAYS_INLINE void spread(Floats* v, const Floats* d) {
    v[0] = dot(matrices.input[0], d, 0, 1);
    v[points - 1] = dot(matrices.input[points - 1], d, 0, 1);
#pragma GCC unroll 8
    for (int p = 1; p + 1 < points; p += 2) {
      const Floats even = dot(matrices.input[p], d, 0, 2), odd = dot(matrices.input[p], d, 1, 2);
      v[p] = even + odd, v[p + 1] = even - odd;
    }
  }

  // Aᵀ m. Even outputs take the sum at the nodes ±p, odd ones the difference.
  static ALWAYS_INLINE void gather(Floats* y, const Floats* m) {
#pragma GCC unroll 8
    for (int i = 0; i < outputs; ++i) {
      y[i] = i == 0 ? m[0] : i == outputs - 1 ? m[points - 1] : -Floats{};
#pragma GCC unroll 8
      for (int p = 1; p + 1 < points; p += 2)
        y[i] += matrices.output[i][p] * (i % 2 ? m[p] - m[p + 1] : m[p] + m[p + 1]);
    }
  }
};

}  // namespace fuseval::cpu
