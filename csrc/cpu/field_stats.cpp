#include "cpu/machine.h"

namespace fuseval::cpu {
namespace {

// The columns of `FieldStats` in ops/field_stats.py. Two more follow for each axis.
enum { count, squared, absolute, maximum, target_mean, target_scatter, target_absolute, spread, variance, columns };

constexpr Index block = 1024, blocks_per_task = 16;

// Up to a block of one plane, in float64 and before denormalization. Masked points hold zeros.
struct alignas(64) Block {
  double error[block], target[block], variance[block];
};

struct Fields {
  Array members, target;
  const bool* mask;
  Index ensemble, size;

  void read(Block& to, Index first, Index n) const {
    widen(to.target, target, first, n);
    members.visit([&](auto* values) {
      const auto* pivot = values + first;
      if (ensemble == 1) {
        for (Index i = 0; i < n; ++i) to.error[i] = pivot[i] - to.target[i];
        return;
      }
      // Sums about the first member: they don't cancel, however large the common offset.
      std::fill_n(to.error, n, 0.0), std::fill_n(to.variance, n, 0.0);
      for (Index m = 1; m < ensemble; ++m) {
        for (Index i = 0; i < n; ++i) {
          const double d = double(pivot[m * size + i]) - double(pivot[i]);
          to.error[i] += d, to.variance[i] += d * d;
        }
      }
      const double per_member = 1.0 / ensemble, per_degree = 1.0 / (ensemble - 1);
      for (Index i = 0; i < n; ++i) {
        const double mean = to.error[i] * per_member;
        to.variance[i] = magnitude(to.variance[i] - mean * to.error[i]) * per_degree;
        to.error[i] = pivot[i] - to.target[i] + mean;
      }
    });
    if (!mask) return;
    for (Index i = 0; i < n; ++i)
      if (!mask[first + i]) to.error[i] = to.target[i] = to.variance[i] = 0;
  }
};

// Adds the statistics of further points to `into`; the scatter by the parallel variance formula.
void merge(double* into, const double* more, Index width) {
  if (more[count] == 0) return;
  const double gap = more[target_mean] - into[target_mean], share = more[count] / (into[count] + more[count]);
  into[target_scatter] += gap * gap * into[count] * share;
  for (Index c = 0; c < width; ++c) {
    if (c == target_mean) into[c] += gap * share;
    else if (c == maximum) into[c] = larger(into[c], more[c]);
    else into[c] += more[c];
  }
  if (std::isnan(into[absolute])) into[maximum] = NAN;
}

void point_sums(double* out, const Block& in, const bool* mask, Index n, bool ensemble, double scale, double shift) {
  double e2 = 0, e1 = 0, top = 0, sum = 0, size = 0, scatter = 0, deviation = 0, var = 0;
  const Index scored = mask ? std::count(mask, mask + n, true) : n;
#pragma omp simd reduction(+ : e2, e1, sum) reduction(max : top)
  for (Index i = 0; i < n; ++i) {
    const double e = std::fabs(in.error[i]);
    e2 += e * e, e1 += e, top = larger(top, e), sum += in.target[i];
  }
  const double mean = sum / std::max<Index>(scored, 1);
  const auto about_mean = [&](auto weight) {
#pragma omp simd reduction(+ : scatter, size)
    for (Index i = 0; i < n; ++i) {
      const double d = (in.target[i] - mean) * weight(i);
      scatter += d * d, size += std::fabs(in.target[i] * scale + shift) * weight(i);
    }
  };
  if (mask) about_mean([=](Index i) { return double(mask[i]); });
  else about_mean([](Index) { return 1.0; });
  if (ensemble) {
#pragma omp simd reduction(+ : deviation, var)
    for (Index i = 0; i < n; ++i) deviation += std::sqrt(in.variance[i]), var += in.variance[i];
  }
  const double a = std::fabs(scale), aa = a * a;
  const double all[] = {double(scored), e2 * aa, e1 * a, top * a, mean * scale + shift,
                        scatter * aa,   size,    deviation * a, var * aa};
  std::copy_n(all, +columns, out);
}

// Σ (next - here)² of the error and of the target, over the points that `has_next` marks.
void difference_sums(double* out, const Block& here, const Block& next, Index offset, const double* has_next,
                     Index n, double scale) {
  double e2 = 0, t2 = 0;
#pragma omp simd reduction(+ : e2, t2)
  for (Index i = 0; i < n; ++i) {
    const double e = (next.error[offset + i] - here.error[i]) * has_next[i];
    const double t = (next.target[offset + i] - here.target[i]) * has_next[i];
    e2 += e * e, t2 += t * t;
  }
  out[0] = e2 * scale * scale, out[1] = t2 * scale * scale;
}

}  // namespace

void field_stats(Out<double> out, Array members, Array target, In<bool> mask, In<double> scale, In<double> shift,
                 Index ensemble, Index planes, Index channels, Index points, const std::vector<Index>& axes) {
  const Fields fields{members, target, mask, ensemble, planes * points};
  const Index width = columns + 2 * axes.size();
  // Neighbours up to `halo` away are read with the block, farther ones as a block of their own.
  std::vector<Index> strides(axes.size(), 1);
  for (Index a = Index(axes.size()) - 2; a >= 0; --a) strides[a] = strides[a + 1] * axes[a + 1];
  Index halo = 0;
  for (Index stride : strides)
    if (stride <= block / 4) halo = std::max(halo, stride);
  const Index step = points <= block ? block : block - halo, span = step * blocks_per_task;
  const Index tasks = ceil_div(points, span);
  std::vector<double> partial(tasks > 1 ? planes * tasks * width : 0);

  parallel_for(planes * tasks, fields.size * (ensemble + 1 + axes.size()), [&](Index task) {
    const Index plane = task / tasks, start = task % tasks * span;
    const double a = scale ? scale[plane % channels] : 1, b = shift ? shift[plane % channels] : 0;
    double* sums = (tasks > 1 ? partial.data() : out) + task * width;
    double* more = scratch<double>(width);
    std::fill_n(sums, width, 0.0);
    Block here, far;
    alignas(64) double has_next[block];
    for (Index at = start; at < std::min(points, start + span); at += step) {
      const Index n = std::min(step, points - at), first = plane * points + at;
      fields.read(here, first, std::min(n + halo, points - at));
      point_sums(more, here, mask ? mask + first : nullptr, n, ensemble > 1, a, b);
      for (std::size_t axis = 0; axis < axes.size(); ++axis) {
        const Index stride = strides[axis], period = stride * axes[axis];
        const Index pairs = std::clamp<Index>(points - at - stride, 0, n);
        std::fill_n(has_next, pairs, 1.0);
        for (Index end = period - at % period; end - stride < pairs; end += period)
          for (Index i = std::max<Index>(end - stride, 0); i < std::min(end, pairs); ++i) has_next[i] = 0;
        if (mask)
          for (Index i = 0; i < pairs; ++i) has_next[i] *= mask[first + i] & mask[first + i + stride];
        const bool near = stride <= halo;
        if (!near && pairs) fields.read(far, first + stride, pairs);
        difference_sums(more + columns + 2 * axis, here, near ? here : far, near ? stride : 0, has_next, pairs, a);
      }
      merge(sums, more, width);
    }
  });

  if (tasks == 1) return;
  std::fill_n(out.data, planes * width, 0.0);
  for (Index task = 0; task < planes * tasks; ++task) merge(out + task / tasks * width, &partial[task * width], width);
}

}  // namespace fuseval::cpu
