#include "cpu/machine.h"

namespace fuseval::cpu {
namespace {

constexpr Index block = 256, pitch = block + 8, level_bins = 102;

// Adds Σ|dᵢ - dⱼ| and Σ(dᵢ - dⱼ)² to entry (i, j < i) of two matrices, and Σ|dᵢ| and Σdᵢ² to their diagonals.
// Row `ensemble` of `d` is zero: the target.
void add_gaps(double* gaps, const double* d, Index ensemble, Index n) {
  for (Index i = 0; i < ensemble; ++i) {
    for (Index j = 0; j <= i; ++j) {
      const double *a = d + i * pitch, *b = d + (j == i ? ensemble : j) * pitch;
      Doubles absolute = {}, squared = {};
      for (Index p = 0; p < n; p += lanes<double>) {
        const Doubles gap = load(a + p) - load(b + p);
        absolute += magnitude(gap), squared += gap * gap;
      }
      gaps[i * ensemble + j] += total(absolute);
      gaps[(ensemble + i) * ensemble + j] += total(squared);
    }
  }
}

// Counts each point's rank, and the narrowest central interval (in percent) that covers its target.
// The members next to the target place it among the quantiles, so nothing is sorted.
// A target that ties with members has several ranks, and each of them gets `shares[ties]`.
void add_counts(Index* counts, const double* d, const bool* mask, Index ensemble, Index n, const Index* shares) {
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
      ++levels[inside ? Index(std::ceil(level[lane])) : level_bins - 1];
      const Index rank = below[lane];
      if (ties[lane] > 0) {
        const Index tied = ties[lane];
        steps[rank] += shares[tied];
        steps[rank + tied + 1] -= shares[tied];
      } else {
        ++counts[rank];
      }
    }
  }
}

}  // namespace

void ensemble_stats(Out<double> gaps, Out<Index> counts, Array members, Array target, In<bool> mask,
                    In<double> scale, Index ensemble, Index samples, Index channels, Index points, Index splits,
                    Index unit) {
  const Index size = channels * points, span = ceil_div(size, splits);
  const Index bins = (ensemble + 1) + level_bins + (ensemble + 2);
  std::vector<Index> shares(ensemble + 1);
  for (Index tied = 0; tied <= ensemble; ++tied) shares[tied] = unit / (tied + 1);
  parallel_for(samples * splits, samples * size * ensemble * ensemble, [&](Index task) {
    double* d = scratch<double>((ensemble + 1) * pitch);  // member minus target, in physical units
    double y[block], factor[block];
    std::fill_n(d + ensemble * pitch, pitch, 0.0);
    const Index begin = task % splits * span, end = std::min(size, begin + span);
    for (Index at = begin; at < end; at += block) {
      const Index n = std::min(block, end - at), first = task / splits * size + at;
      const bool* scored = mask ? mask + first : nullptr;
      widen(y, target, first, n);
      for (Index i = 0, channel = at / points; i < n; ++channel)
        for (const Index stop = std::min(n, (channel + 1) * points - at); i < stop; ++i)
          factor[i] = scale ? scale[channel] : 1;
      for (Index m = 0; m < ensemble; ++m) {
        double* row = d + m * pitch;
        widen(row, members, m * samples * size + first, n);
        for (Index i = 0; i < n; ++i) row[i] = scored && !scored[i] ? 0 : (row[i] - y[i]) * factor[i];
        std::fill_n(row + n, lanes<double>, 0.0);
      }
      add_gaps(gaps + task * 2 * ensemble * ensemble, d, ensemble, n);
      add_counts(counts + task * bins, d, scored, ensemble, n, shares.data());
    }
  });
}

}  // namespace fuseval::cpu
