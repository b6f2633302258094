// softmax(scale q kᵀ) v for each sample and head, a block of queries at a time.
#include "cpu/nn/exponential.h"
#include "cpu/nn/linear.h"

namespace fuseval::cpu {
namespace {

// Turns a row of scores into weights, and returns their sum. The row has room for whole vectors.
float exponentiate(float* row, Index keys, float scale) {
  std::fill(row + keys, row + padded(keys), -HUGE_VALF);
  Floats top = load(row), sum = {};
  for (Index j = lanes<float>; j < keys; j += lanes<float>) top = larger(top, load(row + j));
  const float most = highest(top);
  for (Index j = 0; j < keys; j += lanes<float>) {
    const Floats weight = exponential((load(row + j) - most) * scale);
    store(row + j, weight), sum += weight;
  }
  return total(sum);
}

}  // namespace

void attention(Out<float> out, const Epilogue& epilogue, std::array<In<float>, 3> inputs,
               std::array<std::array<Index, 4>, 3> strides, std::array<Index, 4> shape, Index keys, float scale) {
  const Index samples = shape[0], heads = shape[1], queries = shape[2], width = shape[3], block = 48;
  parallel_for(samples * heads, samples * heads * queries * keys * width / 16, [&](Index task) {
    const Index sample = task / heads, head = task % heads, pitch = padded(keys) + strip;
    const auto part = [&](int i) { return inputs[i] + sample * strides[i][0] + head * strides[i][1]; };
    float* k = scratch<float>(2 * padded(keys) * padded(width) + block * pitch);
    float *v = k + padded(keys) * padded(width), *scores = v + padded(keys) * padded(width);
    pack_matrix(k, part(1), width, keys, 1, strides[1][2]);
    pack_matrix(v, part(2), keys, width, strides[2][2], 1);
    for (Index first = 0; first < queries; first += block) {
      const Index n = std::min(block, queries - first), row = (sample * queries + first) * heads + head;
      float inverse[block];
      const float* q = part(0) + first * strides[0][2];
      multiply<float>(scores, pitch, q, strides[0][2], k, nullptr, n, width, padded(keys));
      for (Index i = 0; i < n; ++i) inverse[i] = 1 / exponentiate(scores + i * pitch, keys, scale);
      multiply<float>(out + row * width, heads * width, scores, pitch, v, nullptr, n, keys, width);
      for (Index i = 0; i < n; ++i) {
        float* y = out + (row + i * heads) * width;
        for (Index c = 0; c < width; c += lanes<float>) store(y + c, load(y + c, width - c) * inverse[i], width - c);
      }
      finish(epilogue, out, width, row, n, heads);
    }
  });
}

}  // namespace fuseval::cpu
