#include "cpu/machine.h"

namespace fuseval::cpu {

// out = x + Σ weights[j] slopes[j]. The increment is summed first: it is small beside x.
void rk_stage(Array out, Array x, const std::vector<Array>& slopes, const std::vector<double>& weights, Index size) {
  out.visit([&](auto* result) {
    using T = std::remove_pointer_t<decltype(result)>;
    using Real = Arithmetic<T>;
    const auto* start = static_cast<const T*>(x.data);
    const auto stage = [&](auto terms) {
      const T* slope[terms];
      Real weight[terms];
      for (int j = 0; j < terms; ++j) slope[j] = static_cast<const T*>(slopes[j].data), weight[j] = weights[j];
      parallel_blocks(size, 1 << 14, size, [&](Index begin, Index end) {
#pragma omp simd
        for (Index i = begin; i < end; ++i) {
          Real step = weight[0] * Real(slope[0][i]);
          for (int j = 1; j < terms; ++j) step += weight[j] * Real(slope[j][i]);
          result[i] = Real(start[i]) + step;
        }
      });
    };
    switch (slopes.size()) {
      case 1: return stage(std::integral_constant<int, 1>());
      case 2: return stage(std::integral_constant<int, 2>());
      case 3: return stage(std::integral_constant<int, 3>());
      case 4: return stage(std::integral_constant<int, 4>());
    }
  });
}

}  // namespace fuseval::cpu
