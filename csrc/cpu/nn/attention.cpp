// softmax(scale q kᵀ + bias) v for each sample and head, a block of queries and a run of keys at a time.
// All is computed transposed, with a query in each lane. So narrow heads waste no lanes, and no sum crosses them.
#include "cpu/nn/exponential.h"
#include "cpu/nn/linear.h"

namespace fuseval::cpu {
namespace {

constexpr Index block = 64, longest_run = 96;  // their scores fit the first cache
constexpr Index vectors = block / lanes<float>;

// The softmax of a block of queries over the keys so far.
struct Softmax {
  Floats top[vectors], sum[vectors] = {};
  Floats lowered[vectors];  // by which the last run has lowered the weights of the earlier ones

  Softmax() { std::fill_n(top, vectors, Floats{} + std::numeric_limits<float>::lowest()); }

  // Turns a vector of each row of `scores` into weights: 2 to the power of `factor` times the score less the highest.
  void add(Index v, float* scores, Index keys, float factor) {
    Floats most = top[v], total = {};
    for (Index j = 0; j < keys; j += 2)
      most = larger(larger(load(scores + j * block), load(scores + std::min(j + 1, keys - 1) * block)), most);
    for (float* at = scores; at < scores + keys * block; at += block) {
      const Floats weight = decay(load(at) - most, factor);
      store(at, weight), total += weight;
    }
    lowered[v] = decay(std::exchange(top[v], most) - most, factor);
    sum[v] = sum[v] * lowered[v] + total;
  }
};

}  // namespace

void attention(Out<float> out, const Epilogue& epilogue, std::array<In<float>, 4> inputs, std::array<Axes, 4> strides,
               Axes shape, Index keys, Index value_width, float scale, float nothing) {
  const Index heads = shape[1], queries = shape[2], width = shape[3], blocks = ceil_div(queries, block);
  const Index tasks = shape[0] * heads * blocks, run = ceil_div(keys, ceil_div(keys, longest_run));
  const bool biased = inputs[3];
  parallel_for(tasks, tasks * block * keys * width / 16, [&](Index task) {
    const Index sample = task / blocks / heads, head = task / blocks % heads, first = task % blocks * block;
    const Index n = std::min(block, queries - first), used = ceil_div(n, lanes<float>);
    const auto transposed = [&](int i, Index token, Index column = 0) {
      const Axes& own = strides[i];
      const Index at = sample * own[0] + head * own[1] + token * own[2] + column * own[3];
      return Matrix<float>{inputs[i] + at, own[3], own[2]};
    };
    float* q = scratch<float>((width + 2 * run + 2 * padded(value_width)) * block);
    float *scores = q + width * block, *bias = scores + run * block;
    float *all = bias + run * block, *some = all + padded(value_width) * block;
    pack_matrix(q, transposed(0, first), width, n);

    Softmax softmax;
    for (Index key = 0; key < keys; key += run) {
      const Index m = std::min(run, keys - key), columns = used * lanes<float>;
      const Matrix<float> k = transposed(1, key);
      multiply<float>(scores, block, {k.data, k.step, k.pitch}, Strips<float>::packed(q, width), nullptr, m, width, columns);
      if (biased) pack_matrix(bias, transposed(3, first, key), m, n);
      for (Index v = 0, c = 0; v < used; ++v, c += lanes<float>) {
        const float* lift = bias + c / strip * strip * m + c % strip;
        for (Index j = 0; biased && j < m; ++j)
          store(scores + j * block + c, load(scores + j * block + c) * scale + load(lift + j * strip));
        softmax.add(v, scores + c, m, (biased ? 1 : scale) * float(M_LOG2E));
      }
      const auto weights = Strips<float>::row_major(scores, block);
      multiply<float>(key ? some : all, block, transposed(2, key), weights, nullptr, value_width, m, columns);
      for (Index v = 0; key && v < used; ++v)
        for (Index at = v * lanes<float>; at < value_width * block; at += block)
          store(all + at, load(all + at) * softmax.lowered[v] + load(some + at));
    }

    for (Index v = 0; v < used; ++v) {
      const Floats inverse = softmax.sum[v] == 0 ? Floats{} + nothing : 1 / softmax.sum[v];
      for (Index at = v * lanes<float>; at < value_width * block; at += block) store(all + at, load(all + at) * inverse);
    }
    pack_matrix<float>(some, {all, 1, block}, n, value_width);  // a transposition, into strips
    const Index row = (sample * queries + first) * heads + head;
    for (Index c = 0; c < value_width; c += lanes<float>) {
      const float* from = some + c / strip * strip * n + c % strip;
      for (Index i = 0; i < n; ++i)
        store(out + (row + i * heads) * value_width + c, load(from + i * strip), value_width - c);
    }
    finish(epilogue, out, value_width, row, n, heads);
  });
}

}  // namespace fuseval::cpu
