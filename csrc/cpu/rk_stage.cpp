#include "cpu/machine.h"

namespace fuseval::cpu {

// out = x + Σ weights[j] slopes[j]. The increment is summed first: it is small beside x.
void rk_stage(Array out, Array x, const std::vector<Array>& slopes, const std::vector<double>& weights, Index size) {
  constexpr Index block = 512;
  out.visit([&](auto* result) {
    using T = std::remove_pointer_t<decltype(result)>;
    using Real = Arithmetic<T>;
    const auto* start = static_cast<const T*>(x.data);
    parallel_blocks(size, block, size, [&](Index begin, Index end) {
      Real step[block] = {};
      for (std::size_t j = 0; j < slopes.size(); ++j) {
        const auto* slope = static_cast<const T*>(slopes[j].data) + begin;
        const Real weight = weights[j];
        for (Index i = 0; i < end - begin; ++i) step[i] += weight * Real(slope[i]);
      }
      for (Index i = begin; i < end; ++i) result[i] = Real(start[i]) + step[i - begin];
    });
  });
}

}  // namespace fuseval::cpu
