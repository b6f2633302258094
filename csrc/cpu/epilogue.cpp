// The elementwise work that follows a layer, done while the layer's rows are still in the cache.
#include "cpu/exponential.h"
#include "cpu/machine.h"

namespace fuseval::cpu {
namespace {

// `Action` in ops/layers.py.
enum Action { add, mul, relu, leaky_relu, silu, gelu, gelu_tanh, tanh, sigmoid };

ALWAYS_INLINE Floats over_logistic(Floats x, Floats z) { return x / (1 + exponential(-z)); }

// x Φ(x), with the normal distribution's tail from Abramowitz and Stegun 26.2.17, to 8e-8.
ALWAYS_INLINE Floats gaussian_unit(Floats x) {
  constexpr float density = 0.3989422804;
  constexpr std::array<float, 5> b = {0.319381530 * density, -0.356563782 * density, 1.781477937 * density,
                                      -1.821255978 * density, 1.330274429 * density};
  const Floats t = 1 / (1 + 0.2316419f * magnitude(x)), tail = polynomial(t, b) * t * exponential(-0.5f * x * x);
  return x * (x > 0 ? 1 - tail : tail);
}

// The Taylor series takes over where the exponential's form would cancel.
ALWAYS_INLINE Floats hyperbolic_tangent(Floats x) {
  constexpr std::array<float, 6> taylor = {1, -1. / 3, 2. / 15, -17. / 315, 62. / 2835, -1382. / 155925};
  const Floats far = 1 - 2 / (1 + exponential(2 * magnitude(x)));
  return magnitude(x) < 0.4f ? x * polynomial(x * x, taylor) : x < 0 ? -far : far;
}

struct Rows {
  float* out;
  Index channels, first, count, step;

  template <class Function>
  void map(Function function) const {
    const Index runs = step == 1 ? 1 : count, length = count / runs * channels;
    for (Index run = 0; run < runs; ++run) {
      float* y = out + (first + run * step) * channels;
      for (Index c = 0; c < length; c += lanes<float>) store(y + c, function(load(y + c, length - c)), length - c);
    }
  }

  // Row r meets row r / repeat % period of the operand.
  template <class Function>
  void combine(const float* operand, Index repeat, Index period, Function function) const {
    Index phase = first % repeat, other = first / repeat % period;
    for (Index i = 0, width = channels; i < count; ++i, phase += step) {
      for (; phase >= repeat; phase -= repeat) other = other + 1 < period ? other + 1 : 0;
      float* y = out + (first + i * step) * width;
      const float* v = operand + other * width;
      for (Index c = 0; c < width; c += lanes<float>)
        store(y + c, function(load(y + c, width - c), load(v + c, width - c)), width - c);
    }
  }
};

}  // namespace

void finish(const Epilogue& epilogue, float* out, Index channels, Index first, Index count, Index step) {
  const Rows rows{out, channels, first, count, step};
  const In<float>* operand = epilogue.second.data();
  for (std::size_t i = 0; count > 0 && i < epilogue.first.size(); i += 3) {
    const Index* code = &epilogue.first[i];
    const auto combine = [&](auto function) { rows.combine(*operand++, code[1], code[2], function); };
    switch (code[0]) {
      case add: combine([](Floats x, Floats v) { return x + v; }); break;
      case mul: combine([](Floats x, Floats v) { return x * v; }); break;
      case leaky_relu: combine([](Floats x, Floats slope) { return x < 0 ? x * slope : x; }); break;
      case relu: rows.map([](Floats x) { return x < 0 ? Floats{} : x; }); break;
      case silu: rows.map([](Floats x) { return over_logistic(x, x); }); break;
      case sigmoid: rows.map([](Floats x) { return over_logistic(Floats{} + 1, x); }); break;
      case gelu: rows.map([](Floats x) { return gaussian_unit(x); }); break;
      case tanh: rows.map([](Floats x) { return hyperbolic_tangent(x); }); break;
      case gelu_tanh:  // (1 + tanh u) / 2 is the logistic function of 2u = √(8/π) (x + 0.044715 x³)
        rows.map([](Floats x) { return over_logistic(x, x * (1.5957691216f + 0.0713548163f * x * x)); });
    }
  }
}

}  // namespace fuseval::cpu
