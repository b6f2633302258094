#include "cpu/machine.h"

namespace fuseval::cpu {
namespace {

// The columns of `FieldStats` in ops/field_stats.py. Two more follow for each axis.
enum { count, squared, absolute, maximum, target_mean, target_scatter, target_absolute, spread, variance, columns };

constexpr Index block = 512, task_points = 1 << 14;

// Points as the loop reads them. A weight is 1 for a point that is scored, and 0 for one that is not.
template <class T>
struct Points {
  const T *prediction, *target;
  const double *weight, *variance;  // null: all scored; one member
};

// Up to a block of points in float64, for what the loop can't read in place: other types, ensembles and masks.
struct alignas(64) Staged {
  double prediction[block + 8], target[block + 8], weight[block + 8], variance[block + 8];
};

struct Fields {
  Array members, target;
  const bool* mask;
  Index ensemble, size;

  // Takes `n` points, of which those past the end of the tensors are zeros.
  Points<double> stage(Staged& to, Index first, Index n) const {
    const Index padded = ceil_div(n, lanes<double>) * lanes<double>;
    first = std::min(first, size), n = std::min(n, size - first);
    widen(to.target, target, first, n), widen(to.prediction, members, first, n);
    if (ensemble > 1) {
      // Sums about the first member: they don't cancel, however large the common offset.
      double drift[block];
      std::fill_n(drift, n, 0.0), std::fill_n(to.variance, padded, 0.0);
      members.visit([&](auto* values) {
        for (Index m = 1; m < ensemble; ++m) {
          for (Index i = 0; i < n; ++i) {
            const double d = values[m * size + first + i] - to.prediction[i];
            drift[i] += d, to.variance[i] += d * d;
          }
        }
      });
      const double per_member = 1.0 / ensemble, per_degree = 1.0 / (ensemble - 1);
      for (Index i = 0; i < n; ++i) {
        to.variance[i] = magnitude(to.variance[i] - drift[i] * drift[i] * per_member) * per_degree;
        to.prediction[i] += drift[i] * per_member;
      }
    }
    for (Index i = 0; mask && i < n; ++i) to.weight[i] = mask[first + i];
    for (Index i = n; i < padded; ++i) to.prediction[i] = to.target[i] = to.weight[i] = 0;
    return {to.prediction, to.target, mask ? to.weight : nullptr, ensemble > 1 ? to.variance : nullptr};
  }
};

// Along this axis, the point at `position` has a next one if position % period < period - stride.
struct Axis {
  Index stride, period;
};

// The statistics of `n` points that start at `position` in their plane.
// `next[a]` are the points one step further along axis a.
template <int Axes, class T>
void sums(double* out, Points<T> here, const Points<T>* next, const Axis* axes, Index position, Index n, double scale,
          double shift) {
  constexpr bool staged = std::is_same_v<T, double>;
  const Doubles zero = {}, lane = lane_numbers<double>();
  Doubles e2 = {}, e1 = {}, top = {}, d1 = {}, d2 = {}, size = {}, scored = {}, deviation = {}, var = {};
  Doubles de2[Axes + 1] = {}, dy2[Axes + 1] = {}, phase[Axes + 1], advance[Axes + 1];
  for (int a = 0; a < Axes; ++a) {
    const double period = axes[a].period;
    phase[a] = lane + double(position ? position % axes[a].period : 0), advance[a] = zero + lanes<double>;
    for (Index turns = 0; turns * period < lanes<double>; ++turns) {
      phase[a] = phase[a] >= period ? phase[a] - period : phase[a];
      advance[a] = advance[a] >= period ? advance[a] - period : advance[a];
    }
  }
  // The target's moments are taken about its first scored value.
  const Index first = staged && here.weight ? std::find(here.weight, here.weight + n, 1.0) - here.weight : 0;
  const double pivot = first < n ? here.target[first] : 0;

  const auto step = [&](Index i, auto whole) {
    auto keep = lane < double(n - i);
    if (staged && here.weight) keep &= load(here.weight + i) > 0;
    const auto kept = [&](Doubles v) { return whole ? v : keep ? v : zero; };
    const Doubles y = widened(here.target + i), e = widened(here.prediction + i) - y;
    const Doubles gap = magnitude(kept(e)), d = kept(y - pivot);
    e2 += gap * gap, e1 += gap, top = larger(top, gap), d1 += d, d2 += d * d;
    size += magnitude(kept(y * scale + shift));
    if (staged && here.weight) scored += kept(zero + 1);
    if (staged && here.variance) {
      const Doubles v = kept(load(here.variance + i));
      var += v, deviation += square_root(v);
    }
#pragma GCC unroll 3
    for (int a = 0; a < Axes; ++a) {
      const double period = axes[a].period;
      auto pair = phase[a] < period - axes[a].stride;
      if (!whole) pair &= keep;
      if (staged && here.weight) pair &= load(next[a].weight + i) > 0;
      const Doubles next_y = widened(next[a].target + i), next_e = widened(next[a].prediction + i) - next_y;
      const Doubles de = pair ? next_e - e : zero, dy = pair ? next_y - y : zero;
      de2[a] += de * de, dy2[a] += dy * dy;
      phase[a] += advance[a], phase[a] = phase[a] >= period ? phase[a] - period : phase[a];
    }
  };
  Index i = 0;
  for (; i + lanes<double> <= n && !(staged && here.weight); i += lanes<double>) step(i, std::true_type{});
  for (; i < n; i += lanes<double>) step(i, std::false_type{});

  const double points = staged && here.weight ? total(scored) : n;
  const double drift = total(d1), mean = points ? drift / points : 0;
  const double a = std::fabs(scale), aa = a * a;
  out[count] = points, out[squared] = total(e2) * aa, out[absolute] = total(e1) * a;
  out[maximum] = std::isnan(out[absolute]) ? NAN : highest(top) * a;
  out[target_mean] = points ? (pivot + mean) * scale + shift : 0;
  out[target_scatter] = std::fabs(total(d2) - drift * mean) * aa, out[target_absolute] = total(size);
  out[spread] = staged ? total(deviation) * a : 0, out[variance] = staged ? total(var) * aa : 0;
  for (int axis = 0; axis < Axes; ++axis)
    out[columns + 2 * axis] = total(de2[axis]) * aa, out[columns + 2 * axis + 1] = total(dy2[axis]) * aa;
}

// Adds the statistics of further points to `into`; the scatter by the parallel variance formula.
void merge(double* into, const double* more, Index width) {
  if (more[count] == 0) return;
  const double gap = more[target_mean] - into[target_mean], share = more[count] / (into[count] + more[count]);
  into[target_scatter] += gap * gap * into[count] * share;
  for (Index c = 0; c < width; ++c) {
    if (c == target_mean) into[c] += gap * share;
    else if (c == maximum) into[c] = std::isnan(more[c]) ? NAN : larger(more[c], into[c]);
    else into[c] += more[c];
  }
}

template <int Axes>
void stretch(double* out, const Fields& fields, const Axis* axes, Index first, Index position, Index n, double scale,
             double shift) {
  constexpr Index width = columns + 2 * Axes;
  // Float32 is read in place as far as the loop's look-ahead stays inside the tensors.
  const bool plain = fields.ensemble == 1 && !fields.mask && fields.members.type == Type::float32 &&
                     fields.target.type == Type::float32;
  Index done = plain ? std::clamp<Index>(fields.size - first - lanes<double> - (Axes ? axes[0].stride : 0), 0, n) : 0;
  const auto in_place = [&](Index at) {
    const auto from = [at](Array array) { return static_cast<const float*>(array.data) + at; };
    return Points<float>{from(fields.members), from(fields.target), nullptr, nullptr};
  };
  if (done) {
    Points<float> next[Axes + 1];
    for (int a = 0; a < Axes; ++a) next[a] = in_place(first + axes[a].stride);
    sums<Axes>(out, in_place(first), next, axes, position, done, scale, shift);
  }
  for (Staged staged[Axes + 1]; done < n; done += block) {
    const Index some = std::min(block, n - done);
    Points<double> next[Axes + 1];
    for (int a = 0; a < Axes; ++a) next[a] = fields.stage(staged[a + 1], first + done + axes[a].stride, some);
    double more[width];
    const Points<double> here = fields.stage(staged[0], first + done, some);
    sums<Axes>(done ? more : out, here, next, axes, position + done, some, scale, shift);
    if (done) merge(out, more, width);
  }
}

}  // namespace

void field_stats(Out<double> out, Array members, Array target, In<bool> mask, In<double> scale, In<double> shift,
                 Index ensemble, Index planes, Index channels, Index points, const std::vector<Index>& extents) {
  const Fields fields{members, target, mask, ensemble, planes * points};
  const Index width = columns + 2 * extents.size(), tasks = ceil_div(points, task_points);
  Axis axes[3];
  for (Index a = extents.size() - 1, stride = 1; a >= 0; stride *= extents[a--])
    axes[a] = {stride, stride * extents[a]};
  const auto run = std::array{stretch<0>, stretch<1>, stretch<2>, stretch<3>}.at(extents.size());
  std::vector<double> partial(tasks > 1 ? planes * tasks * width : 0);

  const Index work = fields.size * (ensemble + 1 + extents.size()) + planes * 64;
  parallel_blocks(planes * tasks, ceil_div(4096, points), work, [&](Index task, Index end) {
    const Index position = task % tasks * task_points;
    for (Index plane = task / tasks, channel = plane % channels; task < end; ++task) {
      run((tasks > 1 ? partial.data() : out) + task * width, fields, axes, plane++ * points + position, position,
          std::min(task_points, points - position), scale ? scale[channel] : 1, shift ? shift[channel] : 0);
      if (++channel == channels) channel = 0;  // a block of several tasks is one of whole planes
    }
  });

  if (tasks == 1) return;
  std::fill_n(out.data, planes * width, 0.0);
  for (Index task = 0; task < planes * tasks; ++task) merge(out + task / tasks * width, &partial[task * width], width);
}

}  // namespace fuseval::cpu
