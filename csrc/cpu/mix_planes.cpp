// A convolution with one tap on channels-first images: the matrix times each sample's (inputs, points).
#include "cpu/linear.h"

namespace fuseval::cpu {

void mix_planes(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> matrix, In<float> bias, Index samples,
                Index inputs, Index outputs, Index points) {
  constexpr Index block = 64;
  parallel_for(samples, samples * points * inputs * outputs / 32, [&](Index sample) {
    float *packed = scratch<float>(inputs * block), *y = out + sample * outputs * points;
    for (Index first = 0; first < points; first += block) {
      const Index n = std::min(block, points - first);
      pack_matrix(packed, x + sample * inputs * points + first, inputs, n, points, 1);
      multiply<float>(y + first, points, matrix, inputs, packed, nullptr, outputs, inputs, n);
    }
    for (Index plane = 0; bias && plane < outputs; ++plane)
      std::for_each_n(y + plane * points, points, [lift = bias[plane]](float& value) { value += lift; });
    finish(epilogue, out, points, sample * outputs, outputs);
  });
}

}  // namespace fuseval::cpu
