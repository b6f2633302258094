// eˣ and log x on SIMD vectors, to an ulp or two.
#pragma once

#include <array>
#include <limits>

#include "cpu/vectors.h"

namespace fuseval::cpu {

// Σ c[i] xⁱ
template <class V, std::size_t N>
ALWAYS_INLINE V polynomial(V x, const std::array<Lane<V>, N>& c) {
  V sum = x * c[N - 1] + c[N - 2];
#pragma GCC unroll 16
  for (int i = N - 3; i >= 0; --i) sum = sum * x + c[i];
  return sum;
}

template <class T>
struct Format {
  static constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
  static constexpr int bias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr T ln2 = 0.693147180559945309417;
  using Bits = Vector<std::make_unsigned_t<Lane<Integers<Vector<T>>>>>;

  // The first coefficients of a series: as many as float32 or float64 needs.
  template <int Single, int Double, class Term>
  static constexpr auto series(Term term) {
    std::array<T, sizeof(T) == 4 ? Single : Double> c = {};
    for (std::size_t i = 0; i < c.size(); ++i) c[i] = term(i);
    return c;
  }
};

constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// 2ⁿ eʳ with |r| ≤ ln 2 / 2, and eʳ from its Taylor series. Results near the smallest normal number are zero.
template <class V>
ALWAYS_INLINE V exponential(V x) {
  using T = Lane<V>;
  using F = Format<T>;
  // Doubled, so that 2ⁿ⁻¹ below can't overflow early.
  constexpr auto taylor = F::template series<8, 14>([](int i) { return 2 / factorial(i); });
  constexpr T most = (F::bias + 1.25) * F::ln2, least = (3 - F::bias) * F::ln2;
  constexpr T shifter = (3ll << (F::fraction_bits - 1)) + F::bias - 1;
  const V zero = {}, clamped = most < x ? zero + most : x;
  const V rounded = clamped * T(1.442695040888963407360) + shifter, n = rounded - shifter;
  const V r = (clamped - n * T(0.693359375)) + n * T(2.121944400546905827679e-4);
  const V power = bit_cast<V>(bit_cast<typename F::Bits>(rounded) << F::fraction_bits);
  return x < least ? zero : polynomial(r, taylor) * power;
}

// 2 to the power of `factor` times x, in half the time. It is 0 for an exponent of -127 and ∞ for one of 128, and the
// exponent must not pass these. The polynomial is the minimax one, to 9e-8.
ALWAYS_INLINE Floats power_of_two(Floats x, float factor) {
  using F = Format<float>;
  constexpr std::array<float, 6> minimax = {1, 0.693146978, 0.24022242, 0.0555073376, 0.009671518, 0.00132647425};
  constexpr float shifter = (3 << (F::fraction_bits - 1)) + F::bias;
  const Floats rounded = x * factor + shifter;
  const Floats power = bit_cast<Floats>(bit_cast<F::Bits>(rounded) << F::fraction_bits);
  return polynomial(x * factor - (rounded - shifter), minimax) * power;
}

// The same for any x ≤ 0 and a positive factor.
ALWAYS_INLINE Floats decay(Floats x, float factor = 1) {
  return power_of_two(at_least(x, -Format<float>::bias / factor), factor);
}

// log u = n ln 2 + log m with u = 2ⁿ m, m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
// `x` is u - 1, which the caller may know more exactly than u.
template <class V>
ALWAYS_INLINE V logarithm(V u, V x) {
  using T = Lane<V>;
  using F = Format<T>;
  using Bits = typename F::Bits;
  constexpr auto atanh = F::template series<4, 10>([](int i) { return 2.0 / (2 * i + 3); });
  const V zero = {}, infinity = zero + T(HUGE_VAL);
  const auto n = bit_cast<Integers<V>>(bit_cast<Bits>(u) - bit_cast<Bits>(zero + T(M_SQRT1_2))) >> F::fraction_bits;
  const V m = bit_cast<V>(bit_cast<Bits>(u) - (bit_cast<Bits>(n) << F::fraction_bits));
  const V f = n == 0 ? x : m - 1, s = f / (2 + f), z = s * s;
  const V result = __builtin_convertvector(n, V) * F::ln2 + (f - s * (f - polynomial(z, atanh) * z));
  return (u > 0) & (u < infinity) ? result : u == 0 ? -infinity : u > 0 ? u : zero + T(NAN);
}

}  // namespace fuseval::cpu
