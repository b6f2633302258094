#include "cpu/machine.h"

namespace fuseval::cpu {

void layer_norm(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> weight, In<float> bias, Index rows,
                Index channels, float epsilon) {
  constexpr Index block = 16;  // each stage takes all rows of a block, so that their latencies overlap
  parallel_blocks(rows, block, rows * channels, [=, &epilogue](Index begin, Index end) {
    const auto mean_of = [&](Index row, auto term) {
      Floats sum = {};
      for (Index c = 0; c < channels; c += lanes<float>) {
        const Floats v = term(load(x + row * channels + c, channels - c));
        sum += c + lanes<float> <= channels ? v : lane_numbers<float>() < float(channels - c) ? v : Floats{};
      }
      return total(sum) / channels;
    };
    float mean[block], inverse[block];
    for (Index r = begin; r < end; ++r) mean[r - begin] = mean_of(r, [](Floats v) { return v; });
    for (Index r = begin; r < end; ++r) {
      const float m = mean[r - begin], variance = mean_of(r, [m](Floats v) { return (v - m) * (v - m); });
      inverse[r - begin] = 1 / std::sqrt(variance + epsilon);
    }
    for (Index c = 0; c < channels; c += lanes<float>) {
      const Index left = channels - c;
      const Floats gain = weight ? load(weight + c, left) : Floats{} + 1, lift = bias ? load(bias + c, left) : Floats{};
      for (Index r = begin, at = r * channels + c; r < end; ++r, at += channels)
        store(out + at, (load(x + at, left) - mean[r - begin]) * inverse[r - begin] * gain + lift, left);
    }
    finish(epilogue, out, channels, begin, end - begin);
  });
}

}  // namespace fuseval::cpu
