// Channels-last group normalisation, and its statistics by themselves.
#include "cpu/machine.h"

namespace fuseval::cpu {
namespace {

constexpr Index run = 64;  // points that are summed in float32

// Adds each channel's Σ d and Σ d² over `n` points, where d is a value minus the channel's `pivot`.
void add_moments(double* sums, double* squares, const float* in, const float* pivot, Index n, Index channels) {
  for (Index c = 0; c < channels; c += lanes<float>) {
    const Index left = channels - c;
    const Floats centre = load(pivot + c, left);
    Floats sum[4] = {}, square[4] = {};  // independent chains of additions
    const auto add = [&](int chain, Index point) {
      const Floats d = load(in + point * channels + c, left) - centre;
      sum[chain] += d, square[chain] += d * d;
    };
    Index p = 0;
    for (; p + 4 <= n; p += 4) add(0, p), add(1, p + 1), add(2, p + 2), add(3, p + 3);
    for (; p < n; ++p) add(0, p);
    float totals[2][lanes<float>];
    store(totals[0], (sum[0] + sum[1]) + (sum[2] + sum[3]));
    store(totals[1], (square[0] + square[1]) + (square[2] + square[3]));
    for (Index i = 0; i < lanes<float>; i += lanes<double>) {
      store(sums + c + i, load(sums + c + i) + widened(totals[0] + i));
      store(squares + c + i, load(squares + c + i) + widened(totals[1] + i));
    }
  }
}

// The mean and the variance plus `epsilon` of each group of `members` channels, once for each of its channels.
void group_moments(float* mean, float* variance, const float* in, Index points, Index channels, Index members,
                   double epsilon) {
  const Index pitch = ceil_div(channels, lanes<float>) * lanes<float>;
  const double share = 1.0 / (points * members);
  double *sums = scratch<double>(2 * pitch), *squares = sums + pitch;
  std::fill_n(mean, channels, 0.f);
  // The moments are taken about zero. Where they cancel, they are taken again about the mean that they gave.
  for (bool again = true, first_try = true; again; first_try = false) {
    std::fill_n(sums, 2 * pitch, 0.0), again = false;
    for (Index p = 0; p < points; p += run)
      add_moments(sums, squares, in + p * channels, mean, std::min(run, points - p), channels);
    for (Index first = 0; first < channels; first += members) {
      double drift = 0, square = 0;
      for (Index c = first; c < first + members; ++c) drift += sums[c] * share, square += squares[c] * share;
      const double spread = larger(0.0, square - drift * drift) + epsilon;
      again |= first_try && std::isfinite(drift) && !(drift * drift < 4 * spread);
      for (Index c = first; c < first + members; ++c) mean[c] += drift, variance[c] = spread;
    }
  }
}

}  // namespace

void moments(Out<float> mean, Out<float> variance, In<float> x, Index samples, Index points, Index channels,
             Index members) {
  parallel_for(samples, samples * points * channels, [&](Index sample) {
    const Index first = sample * channels;
    group_moments(mean + first, variance + first, x + first * points, points, channels, members, 0);
  });
}

void group_norm(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> weight, In<float> bias, Index samples,
                Index points, Index channels, Index groups, double epsilon) {
  const Index pitch = ceil_div(channels, lanes<float>) * lanes<float>;
  parallel_for(samples, samples * points * channels, [&](Index sample) {
    const float* in = x + sample * points * channels;
    float *centre = scratch<float>(3 * pitch), *gain = centre + pitch, *lift = gain + pitch;
    std::fill_n(centre, 3 * pitch, 0.f);
    group_moments(centre, gain, in, points, channels, channels / groups, epsilon);
    for (Index c = 0; c < channels; ++c) gain[c] = 1 / std::sqrt(gain[c]);
    for (Index c = 0; c < channels; ++c) gain[c] *= weight ? weight[c] : 1, lift[c] = bias ? bias[c] : 0;

    float* to = out + sample * points * channels;
    for (Index first = 0, block = ceil_div(2048, channels); first < points; first += block) {
      const Index n = std::min(block, points - first), width = channels;
      for (Index c = 0; c < width; c += lanes<float>) {
        const Floats a = load(centre + c), b = load(gain + c), d = load(lift + c);
        for (Index at = first * width + c; at < (first + n) * width; at += width)
          store(to + at, (load(in + at, width - c) - a) * b + d, width - c);
      }
      finish(epilogue, out, channels, sample * points + first, n);
    }
  });
}

}  // namespace fuseval::cpu
