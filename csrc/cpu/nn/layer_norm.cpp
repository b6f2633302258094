#include "cpu/machine.h"

namespace fuseval::cpu {

void layer_norm(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> weight, In<float> bias, Index rows,
                Index channels, float epsilon) {
  constexpr Index block = 16;  // each stage takes all rows of a block, so that their latencies overlap
  parallel_blocks(rows, block, rows * channels, [=, &epilogue](Index begin, Index end) {
    const Index whole = channels / lanes<float> * lanes<float>, rest = channels - whole;
    const auto mean_of = [&](Index row, auto term) {
      const float* in = x + row * channels;
      Floats sum = {};
      if (rest) sum = lane_numbers<float>() < float(rest) ? term(load(in + whole, rest)) : Floats{};
      for (Index c = 0; c < whole; c += lanes<float>) sum += term(load(in + c));
      return total(sum) / channels;
    };
    float mean[block], inverse[block];
    for (Index r = begin; r < end; ++r) mean[r - begin] = mean_of(r, [](Floats v) { return v; });
    for (Index r = begin; r < end; ++r) {
      const float m = mean[r - begin], variance = mean_of(r, [m](Floats v) { return (v - m) * (v - m); });
      inverse[r - begin] = 1 / std::sqrt(variance + epsilon);
    }
    const auto write = [&](Index c, Index count) __attribute__((always_inline)) {
      const Floats gain = weight ? load(weight + c, count) : Floats{} + 1, lift = bias ? load(bias + c, count) : Floats{};
      const float* from = x + begin * channels + c;
      float* to = out + begin * channels + c;
      for (Index r = 0, pitch = channels; r < end - begin; ++r)
        store(to + r * pitch, (load(from + r * pitch, count) - mean[r]) * inverse[r] * gain + lift, count);
    };
    for (Index c = 0; c < whole; c += lanes<float>) write(c, lanes<float>);
    if (rest) write(whole, rest);
    finish(epilogue, out, channels, begin, end - begin);
  });
}

}  // namespace fuseval::cpu
