// Channels-last group normalisation, with the addition before it and the SiLU after it.
#include "cpu/exponential.h"

namespace fuseval::cpu {

void group_norm(Out<float> out, In<float> x, In<float> offset, In<float> weight, In<float> bias, Index samples,
                Index points, Index channels, Index groups, double epsilon, bool activate) {
  const Index size = points * channels, members = channels / groups, run = 64;
  parallel_for(samples, samples * size, [&](Index sample) {
    const float* in = x + sample * size;
    // Each channel's mean and scatter: runs summed in float32 about their first point, merged in float64.
    double *mean = scratch<double>(2 * channels), *scatter = mean + channels;
    std::fill_n(mean, 2 * channels, 0.0);
    for (Index first = 0; first < points; first += run) {
      const Index n = std::min(run, points - first);
      const double share = double(n) / (first + n), per_point = 1.0 / n;
      for (Index c = 0; c < channels; c += float_lanes) {
        const float* column = in + first * channels + c;
        const Index lanes = std::min(float_lanes, channels - c);
        const Floats pivot = load<Floats>(column, lanes);
        Floats sum = {}, squares = {};
        for (Index p = 1; p < n; ++p) {
          const Floats d = load<Floats>(column + p * channels, size - (first + p) * channels - c) - pivot;
          sum += d, squares += d * d;
        }
        float sums[2][float_lanes];
        store(sums[0], sum), store(sums[1], squares);
        for (Index i = 0; i < lanes; ++i) {
          const double drift = sums[0][i] * per_point, gap = column[i] + drift - mean[c + i];
          scatter[c + i] += sums[1][i] - drift * sums[0][i] + gap * gap * first * share;
          mean[c + i] += gap * share;
        }
      }
    }
    // y = (x - centre) gain + lift
    const Index pitch = ceil_div(channels, float_lanes) * float_lanes;
    float *centre = scratch<float>(3 * pitch), *gain = centre + pitch, *lift = gain + pitch;
    const auto added = [&](Index c) { return offset ? offset[sample * channels + c] : 0.f; };
    for (Index first = 0; first < channels; first += members) {
      double middle = 0, variance = 0;
      for (Index c = first; c < first + members; ++c) middle += mean[c] += added(c);
      middle *= 1.0 / members;
      for (Index c = first; c < first + members; ++c) variance += scatter[c] + points * (mean[c] - middle) * (mean[c] - middle);
      const float inverse = 1 / std::sqrt(float(variance * (1.0 / (points * members)) + epsilon));
      for (Index c = first; c < first + members; ++c)
        centre[c] = middle - added(c), gain[c] = weight ? weight[c] * inverse : inverse, lift[c] = bias ? bias[c] : 0;
    }
    float* to = out + sample * size;
    for (Index at = 0; at < size; at += channels) {
      for (Index c = 0; c < channels; c += float_lanes) {
        // A vector may run over into the next point, which is written after this one.
        const Index left = size - at - c;
        const Floats y = (load<Floats>(in + at + c, left) - load<Floats>(centre + c)) * load<Floats>(gain + c) +
                         load<Floats>(lift + c);
        store(to + at + c, activate ? silu(y) : y, left);
      }
    }
  });
}

}  // namespace fuseval::cpu
