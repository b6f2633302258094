// The pointwise primitives of the compiler's IR on SIMD vectors. Epilogues and row programs both run these.
#pragma once

#include "cpu/nn/exponential.h"

namespace fuseval::cpu {

// `Primitive` in ops/nn/primitives.py.
enum class Primitive {
  copy, add, sub, mul, div, fma, greater, at_least, equal, choose, maximum, minimum,
  sqrt, exp, log, log1p, pow, sin, cos, acos, tanh, sigmoid, silu, normal_cdf, gelu, count
};

// The C library's function, for the rare arguments and types that have no vector form here.
template <class Function, class V, class... Others>
[[gnu::noinline]] V each_lane(Function function, V x, Others... others) {
  for (Index lane = 0; lane < lanes<Lane<V>>; ++lane) x[lane] = function(x[lane], others[lane]...);
  return x;
}

template <class Mask>
ALWAYS_INLINE bool all_lanes(Mask mask) { return fold(mask, [](auto a, auto b) { return a & b; }); }

// sin(x + Quarter π/2) = ±sin r, with r = x - (n - Quarter/2) π within ±π/2. π is split so that n times a part is exact.
template <int Quarter, class V>
ALWAYS_INLINE V sine(V x) {
  using T = Lane<V>;
  using F = Format<T>;
  constexpr T farthest = 1024;
  if (!all_lanes(magnitude(x) < farthest)) return each_lane([](T v) { return Quarter ? std::cos(v) : std::sin(v); }, x);
  constexpr auto taylor = F::template series<6, 11>([](int i) { return (i % 2 ? 1 : -1) / factorial(2 * i + 3); });
  constexpr T shifter = 3ll << (F::fraction_bits - 1);
  const V rounded = (x * T(M_1_PI) + T(0.5) * Quarter) + shifter;
  const V n = (rounded - shifter) - T(0.5) * Quarter;
  const V r = (((x - n * T(3.140625)) - n * T(9.67502593994140625e-4)) - n * T(1.5099067240953445e-07)) -
              n * T(5.126688303189038e-12);
  const V y = r + r * r * r * polynomial(r * r, taylor);
  const V bounded = y > 1 ? V{} + 1 : y < -1 ? V{} - 1 : y;
  return bit_cast<V>(bit_cast<typename F::Bits>(bounded) ^ bit_cast<typename F::Bits>(rounded) << (8 * sizeof(T) - 1));
}

template <class V>
ALWAYS_INLINE V power(V x, V y) {
  using T = Lane<V>;
  const auto ordinary = (x >= std::numeric_limits<T>::min()) & (x < T(HUGE_VAL)) & (magnitude(y) < T(HUGE_VAL));
  if (!all_lanes(ordinary)) return each_lane([](T a, T b) { return std::pow(a, b); }, x, y);
  return exponential(y * logarithm(x, x - 1));
}

// x / (1 + e⁻ᶻ)
template <class V>
ALWAYS_INLINE V over_logistic(V x, V z) { return x / (1 + exponential(-z)); }

#ifdef __FMA__  // without it, rounding z log₂ e would cost up to nine ulps
ALWAYS_INLINE Floats over_logistic(Floats x, Floats z) {
  constexpr float overflows = -128 * M_LN2, vanishes = 64;
  return x / (1 + power_of_two(at_most(at_least(z, overflows), vanishes), -M_LOG2E));
}
#endif

// log₂ of the tail is a polynomial, fitted for the least error in x Φ(x), 2e-8. It keeps falling beyond the fit.
ALWAYS_INLINE Floats normal_cdf(Floats x) {
  constexpr std::array<float, 9> minimax = {-1, -1.15110604, -0.459198281, -0.0525336139, 0.0071268662,
                                            -1.91704335e-4, -1.61293516e-4, 3.37377512e-5, -2.33494377e-6};
  const Floats tail = decay(polynomial(magnitude(x), minimax));
  return x > 0 ? 1 - tail : tail;
}

inline Doubles normal_cdf(Doubles x) { return each_lane([](double v) { return std::erfc(-v * M_SQRT1_2) / 2; }, x); }

// The Taylor series takes over where the exponential's form would cancel.
ALWAYS_INLINE Floats hyperbolic_tangent(Floats x) {
  constexpr std::array<float, 6> taylor = {1, -1. / 3, 2. / 15, -17. / 315, 62. / 2835, -1382. / 155925};
  const Floats y = decay(-magnitude(x), 2 * M_LOG2E), far = (1 - y) / (1 + y);
  return magnitude(x) < 0.4f ? x * polynomial(x * x, taylor) : x < 0 ? -far : far;
}

inline Doubles hyperbolic_tangent(Doubles x) { return each_lane([](double v) { return std::tanh(v); }, x); }

// Calls `loop(function, operands)`: the primitive on vectors V, and an index sequence as long as its arguments.
template <class V, class Loop>
ALWAYS_INLINE void with_primitive(Primitive primitive, Loop loop) {
  using P = Primitive;
  constexpr auto one = std::make_index_sequence<1>();
  constexpr auto two = std::make_index_sequence<2>();
  constexpr auto three = std::make_index_sequence<3>();
  switch (primitive) {
    case P::copy: return loop([](V a) { return a; }, one);
    case P::add: return loop([](V a, V b) { return a + b; }, two);
    case P::sub: return loop([](V a, V b) { return a - b; }, two);
    case P::mul: return loop([](V a, V b) { return a * b; }, two);
    case P::div: return loop([](V a, V b) { return a / b; }, two);
    case P::fma: return loop([](V a, V b, V c) { return a * b + c; }, three);
    case P::greater: return loop([](V a, V b) { return a > b ? V{} + 1 : V{}; }, two);
    case P::at_least: return loop([](V a, V b) { return a >= b ? V{} + 1 : V{}; }, two);
    case P::equal: return loop([](V a, V b) { return a == b ? V{} + 1 : V{}; }, two);
    case P::choose: return loop([](V c, V a, V b) { return c != 0 ? a : b; }, three);
    case P::maximum: return loop([](V a, V b) { return (a < b) | (b != b) ? b : a; }, two);
    case P::minimum: return loop([](V a, V b) { return (a > b) | (b != b) ? b : a; }, two);
    case P::sqrt: return loop([](V a) { return square_root(a); }, one);
    case P::exp: return loop([](V a) { return exponential(a); }, one);
    case P::log:
      return loop([](V a) {
        const auto tiny = (a > 0) & (a < std::numeric_limits<Lane<V>>::min());
        return all_lanes(~tiny) ? logarithm(a, a - 1) : each_lane([](auto v) { return std::log(v); }, a);
      }, one);
    case P::log1p: return loop([](V a) { return logarithm(1 + a, a); }, one);
    case P::pow: return loop([](V a, V b) { return power(a, b); }, two);
    case P::sin: return loop([](V a) { return sine<0>(a); }, one);
    case P::cos: return loop([](V a) { return sine<1>(a); }, one);
    case P::acos: return loop([](V a) { return each_lane([](auto v) { return std::acos(v); }, a); }, one);
    case P::tanh: return loop([](V a) { return hyperbolic_tangent(a); }, one);
    case P::sigmoid: return loop([](V a) { return over_logistic(V{} + 1, a); }, one);
    case P::silu: return loop([](V a) { return over_logistic(a, a); }, one);
    case P::normal_cdf: return loop([](V a) { return normal_cdf(a); }, one);
    case P::gelu: return loop([](V a) { return a * normal_cdf(a); }, one);
    case P::count: return;
  }
}

}  // namespace fuseval::cpu
