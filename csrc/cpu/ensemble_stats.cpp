#include "cpu/planes.h"

namespace fuseval::cpu {
namespace {

constexpr Index block = 256, pitch = block + 8, level_bins = 102;

// Adds Σ|dᵢ - dⱼ| and Σ(dᵢ - dⱼ)² to entry (i, j < i) of two matrices, and Σ|dᵢ| and Σdᵢ² to their diagonals.
// Row `ensemble` of `d` is zero: the target.
template <bool Weighted>
void add_gaps(double* gaps, const double* d, const double* weight, Index ensemble, Index n) {
  for (Index i = 0; i < ensemble; ++i) {
    for (Index j = 0; j <= i; ++j) {
      const double *a = d + i * pitch, *b = d + (j == i ? ensemble : j) * pitch;
      Doubles absolute = {}, squared = {};
      for (Index p = 0; p < n; p += lanes<double>) {
        const Doubles gap = load(a + p) - load(b + p);
        const Doubles weighted = Weighted ? gap * load(weight + p) : gap;
        absolute += magnitude(weighted), squared += weighted * gap;
      }
      gaps[i * ensemble + j] += total(absolute);
      gaps[(ensemble + i) * ensemble + j] += total(squared);
    }
  }
}

// Counts each point's rank, and the narrowest central interval (in percent) that covers its target.
// The members next to the target place it among the quantiles, so nothing is sorted.
// A point counts for its weight times `unit`. A target that ties with members has several ranks, which share that.
void add_counts(Index* counts, const double* d, const bool* mask, const double* weight, Index ensemble, Index n,
                Index unit) {
  Index* const levels = counts + ensemble + 1;
  Index* const steps = levels + level_bins;
  const Doubles zero = {}, one = zero + 1;
  const double last = ensemble - 1;
  for (Index p = 0; p < n; p += lanes<double>) {
    Doubles below = zero, ties = zero, under = zero - HUGE_VAL, over = zero + HUGE_VAL;
    for (Index m = 0; m < ensemble; ++m) {
      const Doubles v = load(d + m * pitch + p);
      below += v < 0 ? one : zero, ties += v == 0 ? one : zero;
      under = (v < 0) & (v > under) ? v : under, over = (v > 0) & (v < over) ? v : over;
    }
    const Doubles between = below - 1 + under / (under - over);
    const Doubles low = ties > 0 ? below : between, high = ties > 0 ? below + ties - 1 : between;
    const Doubles level = larger(larger(2 * low - last, last - 2 * high), zero) * (100 / last) - 1e-9;
    for (Index lane = 0; lane < std::min(lanes<double>, n - p); ++lane) {
      if (mask && !mask[p + lane]) continue;
      const bool inside = ties[lane] > 0 || (below[lane] > 0 && below[lane] < ensemble && level[lane] <= 100);
      const Index vote = weight ? Index(weight[p + lane] * unit) : unit;
      levels[inside ? Index(std::ceil(level[lane])) : level_bins - 1] += vote;
      const Index rank = below[lane];
      if (ties[lane] > 0) {
        const Index tied = ties[lane], share = vote / (tied + 1);
        steps[rank] += share;
        steps[rank + tied + 1] -= share;
      } else {
        counts[rank] += vote;
      }
    }
  }
}

}  // namespace

void ensemble_stats(Out<double> gaps, Out<Index> counts, Array members, Array target, In<bool> mask,
                    In<double> weights, In<double> scale, Index ensemble, Index samples, Index channels, Index points,
                    Index weight_rows, std::array<Index, 2> steps, Index splits, Index unit) {
  const Planes member_planes{members, points, steps[0]}, target_planes{target, points, steps[1]};
  const Index size = channels * points, span = ceil_div(size, splits);
  const Index bins = (ensemble + 1) + level_bins + (ensemble + 2);
  parallel_for(samples * splits, samples * size * ensemble * ensemble, [&](Index task) {
    double* d = scratch<double>((ensemble + 1) * pitch);  // member minus target, in physical units
    double y[block], factor[block], weight[pitch] = {};
    std::fill_n(d + ensemble * pitch, pitch, 0.0);
    const Index sample = task / splits, begin = task % splits * span, end = std::min(size, begin + span);
    const double* const own = weights_of(weights, weight_rows, sample, points);
    for (Index at = begin; at < end; at += block) {
      const Index n = std::min(block, end - at);
      const bool* scored = mask ? mask + sample * size + at : nullptr;
      // A block may run over several channels.
      for (Index i = 0, channel = at / points, position = at % points; i < n; ++channel, position = 0) {
        const Index count = std::min(n - i, points - position), plane = sample * channels + channel;
        target_planes.read(y + i, plane, position, count);
        for (Index m = 0; m < ensemble; ++m)
          member_planes.read(d + m * pitch + i, m * samples * channels + plane, position, count);
        std::fill_n(factor + i, count, scale ? scale[channel] : 1);
        if (own) std::copy_n(own + position, count, weight + i);
        i += count;
      }
      for (Index m = 0; m < ensemble; ++m) {
        double* row = d + m * pitch;
        for (Index i = 0; i < n; ++i) row[i] = scored && !scored[i] ? 0 : (row[i] - y[i]) * factor[i];
        std::fill_n(row + n, lanes<double>, 0.0);
      }
      (own ? add_gaps<true> : add_gaps<false>)(gaps + task * 2 * ensemble * ensemble, d, weight, ensemble, n);
      add_counts(counts + task * bins, d, scored, own ? weight : nullptr, ensemble, n, unit);
    }
  });
}

}  // namespace fuseval::cpu
