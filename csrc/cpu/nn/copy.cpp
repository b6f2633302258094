// A copy between any two layouts. torch moves one value at a time where they differ; this transposes tiles of vectors.
#include <functional>
#include <numeric>

#include "cpu/machine.h"

namespace fuseval::cpu {
namespace {

constexpr Index width = lanes<float>;

struct Loop {
  Index length, to, from;  // the last two are strides
};

// Outermost in the result first, with those joined that run on in both tensors. There are at least three.
std::vector<Loop> loops_of(const Sizes& shape, const Sizes& to, const Sizes& from) {
  std::vector<Loop> axes, loops(3, {1, 0, 0});
  for (std::size_t i = 0; i < shape.size(); ++i)
    if (shape[i] != 1) axes.push_back({shape[i], to[i], from[i]});
  std::sort(axes.begin(), axes.end(), [](Loop a, Loop b) { return a.to > b.to; });
  for (const Loop& axis : axes) {
    Loop& last = loops.back();
    const bool runs_on = last.to == axis.to * axis.length && last.from == axis.from * axis.length;
    if (runs_on) last = {last.length * axis.length, axis.to, axis.from};
    else loops.push_back(axis);
  }
  loops.erase(loops.begin(), loops.begin() + std::min<Index>(3, loops.size() - 3));
  return loops;
}

// `rows` runs along the source's memory, and `columns` along the result's.
void copy_transposed(float* to, const float* from, Loop rows, Loop columns) {
  for (Index r = 0; r < rows.length; r += width) {
    for (Index c = 0; c < columns.length; c += width) {
      Floats v[width];
#pragma GCC unroll 16
      for (Index i = 0; i < width; ++i)
        v[i] = load(from + std::min(c + i, columns.length - 1) * columns.from + r, rows.length - r);
      transpose(v);
#pragma GCC unroll 16
      for (Index i = 0; i < width; ++i)
        if (r + i < rows.length) store(to + (r + i) * rows.to + c, v[i], columns.length - c);
    }
  }
}

void copy_rows(float* to, const float* from, Loop rows, Loop columns) {
  const bool dense = columns.to == 1 && columns.from == 1;
  for (Index r = 0; r < rows.length; ++r, to += rows.to, from += rows.from) {
    Index c = 0;
    for (; dense && c + width <= columns.length; c += width) store(to + c, load(from + c));
    for (; c < columns.length; ++c) to[c * columns.to] = from[c * columns.from];
  }
}

void copy_nest(float* to, const float* from, const Loop* loop, const Loop* end) {
  if (end - loop == 2) {
    const bool transposes = loop[0].from == 1 && loop[1].to == 1 && std::min(loop[0].length, loop[1].length) > 2;
    return (transposes ? copy_transposed : copy_rows)(to, from, loop[0], loop[1]);
  }
  for (Index i = 0; i < loop->length; ++i) copy_nest(to + i * loop->to, from + i * loop->from, loop + 1, end);
}

}  // namespace

void copy(Out<float> out, In<float> x, const Sizes& shape, const Sizes& out_strides, const Sizes& strides) {
  const Index values = std::accumulate(shape.begin(), shape.end(), Index(1), std::multiplies());
  if (values == 0) return;
  std::vector<Loop> loops = loops_of(shape, out_strides, strides);
  const auto dense = std::find_if(loops.begin(), loops.end(), [](Loop loop) { return loop.from == 1; });
  if (dense < loops.end() - 1) std::rotate(dense, dense + 1, loops.end() - 1);
  const Loop* outer = loops.data();
  parallel_for(outer->length, values, [&](Index i) {
    copy_nest(out + i * outer->to, x + i * outer->from, outer + 1, outer + loops.size());
  });
}

}  // namespace fuseval::cpu
