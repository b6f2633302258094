// eˣ and log(1 + x) on SIMD vectors, to an ulp or two.
#pragma once

#include "cpu/machine.h"

namespace fuseval::cpu {

// 2ⁿ eʳ with |r| ≤ ln 2 / 2, and eʳ from its Taylor series. Results below 1e-37 are zero.
inline Floats exponential(Floats x) {
  const Floats zero = {}, shifter = zero + 0x1.8p23f;
  const Floats clamped = x > 89 ? zero + 89 : x;
  const Floats rounded = clamped * 1.44269504f + shifter, n = rounded - shifter;
  const Floats r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;
  Floats series = r * (2.f / 5040) + 2.f / 720;  // doubled, so that 2ⁿ⁻¹ below can't overflow early
#pragma GCC unroll 8
  for (float term : {2.f / 120, 2.f / 24, 2.f / 6, 1.f, 2.f, 2.f}) series = series * r + term;
  const Floats power = bit_cast<Floats>((bit_cast<Bits>(rounded) + 126) << 23);
  return x < -86 ? zero : series * power;
}

inline Floats silu(Floats x) { return x / (1 + exponential(-x)); }

// n ln 2 + log m with 1 + x = 2ⁿ m, m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
inline Floats log_one_plus(Floats x) {
  const Floats zero = {}, u = 1 + x;
  const Integers n = bit_cast<Integers>(bit_cast<Bits>(u) - 0x3f3504f3) >> 23;
  const Floats m = bit_cast<Floats>(bit_cast<Bits>(u) - (bit_cast<Bits>(n) << 23));
  const Floats f = n == 0 ? x : m - 1, s = f / (2 + f), z = s * s;
  const Floats series = (((z * (2.f / 9) + 2.f / 7) * z + 2.f / 5) * z + 2.f / 3) * z;
  const Floats result = __builtin_convertvector(n, Floats) * 0.693147181f + (f - s * (f - series));
  return (u > 0) & (u < HUGE_VALF) ? result : u == 0 ? zero - HUGE_VALF : u > 0 ? u : zero + NAN;
}

}  // namespace fuseval::cpu
