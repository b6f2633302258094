// The geometry of a convolution. `convolution_geometry` in ops/nn/layers.py writes it.
#pragma once

#include "cpu/machine.h"

namespace fuseval::cpu {

struct Axis {
  Index size, results, taps, stride, dilation;
  const Index* sources;  // for each position on the padded axis, one in the input; -1 for a zero

  Index length() const { return (results - 1) * stride + (taps - 1) * dilation + 1; }

  // The i-th position that a result reads.
  Index source(Index result, Index i) const {
    const Index at = result * stride + i * dilation;
    return at < length() ? sources[at] : -1;
  }

  // The first result of each tile. A tile's results lie `dilation` apart.
  std::vector<Index> corners(Index outputs) const {
    std::vector<Index> all;
    for (Index first = 0; first < results; first += outputs * dilation)
      for (Index at = first; at < std::min(results, first + dilation); ++at) all.push_back(at);
    return all;
  }
};

inline std::array<Axis, 3> axes_of(const Index* geometry) {
  std::array<Axis, 3> axes;
  for (Axis& axis : axes) {
    axis = {geometry[0], geometry[1], geometry[2], geometry[3], geometry[4], geometry + 5};
    geometry = axis.sources + axis.length();
  }
  return axes;
}

}  // namespace fuseval::cpu
