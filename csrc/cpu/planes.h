// Fields as the scoring kernels read them, with their channels first or last in memory.
#pragma once

#include "cpu/machine.h"

namespace fuseval::cpu {

// A plane is one channel of one sample. Its points are `step` apart: 1, or the number of channels if these come last.
struct Planes {
  Array values;
  Index points, step;

  Index offset(Index plane, Index position) const {
    return step == 1 ? plane * points + position : (plane / step * points + position) * step + plane % step;
  }

  // Converts `count` points of a plane, from `position` on.
  template <class T>
  void read(T* to, Index plane, Index position, Index count) const {
    if (count <= 0) return;
    values.visit([&](auto* all) {
      const auto* from = all + offset(plane, position);
      const auto copy = [&](auto stride) {
        for (Index i = 0; i < count; ++i) to[i] = from[i * stride];
      };
      // With a stride that it knows, the compiler shuffles whole vectors.
      if (step == 1) return copy(std::integral_constant<Index, 1>{});
      if constexpr (std::is_same_v<decltype(all), float*>) {
        if (step == 2) return copy(std::integral_constant<Index, 2>{});
        if (step == 3) return copy(std::integral_constant<Index, 3>{});
        if (step == 4) return copy(std::integral_constant<Index, 4>{});
        if (step == 8) return copy(std::integral_constant<Index, 8>{});
      }
      copy(step);
    });
  }
};

// The weights of a sample's points; null if there are none. There is a row for each sample, or one for all.
inline const double* weights_of(const double* weights, Index rows, Index sample, Index points) {
  return weights ? weights + sample % rows * points : nullptr;
}

}  // namespace fuseval::cpu
