#include "cpu/machine.h"

namespace fuseval::cpu {

// out = x scale[channel] + shift[channel], in float64 for float64 and in float32 otherwise.
void denormalize(Array out, Array x, In<double> scale, In<double> shift, Index planes, Index channels, Index points) {
  x.visit([&](auto* values) {
    auto* result = static_cast<Arithmetic<std::remove_pointer_t<decltype(values)>>*>(out.data);
    parallel_blocks(planes * points, 1 << 14, planes * points, [&](Index i, Index end) {
      for (Index plane = i / points, channel = plane % channels; i < end; ++plane) {
        const double a = scale[channel], b = shift[channel];
        for (const Index stop = std::min(end, (plane + 1) * points); i < stop; ++i) result[i] = values[i] * a + b;
        if (++channel == channels) channel = 0;
      }
    });
  });
}

}  // namespace fuseval::cpu
