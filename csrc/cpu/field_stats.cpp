#include "cpu/planes.h"

namespace fuseval::cpu {
namespace {

// The columns of `FieldStats` in ops/field_stats.py. Two more follow for each axis.
enum { count, squared, absolute, maximum, target_mean, target_scatter, target_absolute, spread, variance, columns };

constexpr Index block = 512, task_points = 1 << 14;

// Points as the loop reads them. `scored` is 1 for a point that is, and 0 for one that is not.
template <class T>
struct Points {
  const T *prediction, *target;
  const double *scored, *variance;  // null: all scored; one member
};

// Up to a block of points in float64, for what the loop can't read in place: other types, ensembles and masks.
struct alignas(64) Staged {
  double prediction[block + 8], target[block + 8], scored[block + 8], variance[block + 8];
};

struct Fields {
  Planes members, target;
  const bool* mask;
  Index ensemble, planes, points;

  // Takes `n` points, of which those past the end of the plane are zeros.
  Points<double> stage(Staged& to, Index plane, Index position, Index n) const {
    const Index padded = ceil_div(n, lanes<double>) * lanes<double>;
    n = std::clamp<Index>(points - position, 0, n);
    target.read(to.target, plane, position, n);
    members.read(to.prediction, plane, position, n);
    if (ensemble > 1) {
      // Sums about the first member: they don't cancel, however large the common offset.
      double drift[block], member[block];
      std::fill_n(drift, n, 0.0), std::fill_n(to.variance, padded, 0.0);
      for (Index m = 1; m < ensemble; ++m) {
        members.read(member, m * planes + plane, position, n);
        for (Index i = 0; i < n; ++i) {
          const double d = member[i] - to.prediction[i];
          drift[i] += d, to.variance[i] += d * d;
        }
      }
      const double per_member = 1.0 / ensemble, per_degree = 1.0 / (ensemble - 1);
      for (Index i = 0; i < n; ++i) {
        to.variance[i] = magnitude(to.variance[i] - drift[i] * drift[i] * per_member) * per_degree;
        to.prediction[i] += drift[i] * per_member;
      }
    }
    for (Index i = 0; mask && i < n; ++i) to.scored[i] = mask[plane * points + position + i];
    for (Index i = n; i < padded; ++i) to.prediction[i] = to.target[i] = to.scored[i] = 0;
    return {to.prediction, to.target, mask ? to.scored : nullptr, ensemble > 1 ? to.variance : nullptr};
  }
};

// Points `position` to `position + n` of a plane, and what applies to them.
struct Stretch {
  Index plane, position, n;
  const double* weights;  // of the whole plane
  double scale, shift;
};

// Along this axis, the point at `position` has a next one if position % period < period - stride.
struct Axis {
  Index stride, period;
};

// The statistics of a stretch. `next[a]` are the points one step further along axis a.
template <int Axes, bool Weighted, class T>
void sums(double* out, Points<T> here, const Points<T>* next, const Axis* axes, const Stretch& stretch) {
  const Index position = stretch.position, n = stretch.n;
  const double scale = stretch.scale, shift = stretch.shift;
  const double* const weights = Weighted ? stretch.weights + position : nullptr;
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
  const Index first = staged && here.scored ? std::find(here.scored, here.scored + n, 1.0) - here.scored : 0;
  const double pivot = first < n ? here.target[first] : 0;

  const auto step = [&](Index i, auto whole) {
    auto keep = lane < double(n - i);
    if (staged && here.scored) keep &= load(here.scored + i) > 0;
    const auto kept = [&](Doubles v) { return whole ? v : keep ? v : zero; };
    const Doubles y = widened(here.target + i), e = widened(here.prediction + i) - y;
    const Doubles gap = magnitude(kept(e)), d = kept(y - pivot);
    const Doubles weight = Weighted ? load(weights + i, whole ? lanes<double> : n - i) : zero + 1;
    const auto weighted = [&](Doubles v) { return Weighted ? weight * v : v; };
    e2 += weighted(gap) * gap, e1 += weighted(gap), top = larger(top, gap);
    d1 += weighted(d), d2 += weighted(d) * d;
    size += weighted(magnitude(kept(y * scale + shift)));
    if (Weighted || (staged && here.scored)) scored += kept(weight);
    if (staged && here.variance) {
      const Doubles v = kept(load(here.variance + i));
      var += weighted(v), deviation += weighted(square_root(v));
    }
#pragma GCC unroll 3
    for (int a = 0; a < Axes; ++a) {
      const double period = axes[a].period;
      auto pair = phase[a] < period - axes[a].stride;
      if (!whole) pair &= keep;
      if (staged && here.scored) pair &= load(next[a].scored + i) > 0;
      const Doubles next_y = widened(next[a].target + i), next_e = widened(next[a].prediction + i) - next_y;
      const Doubles de = pair ? next_e - e : zero, dy = pair ? next_y - y : zero;
      de2[a] += weighted(de) * de, dy2[a] += weighted(dy) * dy;
      phase[a] += advance[a], phase[a] = phase[a] >= period ? phase[a] - period : phase[a];
    }
  };
  Index i = 0;
  for (; i + lanes<double> <= n && !(staged && here.scored); i += lanes<double>) step(i, std::true_type{});
  for (; i < n; i += lanes<double>) step(i, std::false_type{});

  const double points = Weighted || (staged && here.scored) ? total(scored) : n;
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

// The float32 points of a stretch, followed by those one step further along each axis. They are read in place if
// they lie side by side and the loop's look-ahead stays inside the tensor, and else gathered into `tile`.
template <int Axes>
std::array<const float*, Axes + 1> floats(const Planes& from, Index planes, const Axis* axes, const Stretch& stretch,
                                          float* tile) {
  const Index first = from.offset(stretch.plane, stretch.position), span = stretch.n + lanes<double>;
  const bool in_place = from.step == 1 && first + span + (Axes ? axes[0].stride : 0) <= planes * from.points;
  const auto gathered = [&](Index ahead, Index count) {
    const Index inside = std::clamp<Index>(from.points - stretch.position - ahead, 0, count);
    from.read(tile, stretch.plane, stretch.position + ahead, inside);
    std::fill(tile + inside, tile + count, 0.0f);
    return std::exchange(tile, tile + count);
  };
  Index halo = 0;  // neighbours this near are gathered along with the stretch
  for (int a = 0; a < Axes; ++a) halo = axes[a].stride <= span ? std::max(halo, axes[a].stride) : halo;
  std::array<const float*, Axes + 1> rows;
  rows[0] = in_place ? static_cast<const float*>(from.values.data) + first : gathered(0, span + halo);
  for (int a = 0; a < Axes; ++a)
    rows[a + 1] = in_place || axes[a].stride <= halo ? rows[0] + axes[a].stride : gathered(axes[a].stride, span);
  return rows;
}

template <int Axes, bool Weighted>
void measure(double* out, const Fields& fields, const Axis* axes, const Stretch& stretch) {
  constexpr Index width = columns + 2 * Axes;
  if (fields.ensemble == 1 && !fields.mask && fields.members.values.type == Type::float32 &&
      fields.target.values.type == Type::float32) {
    const Index room = (Axes + 1) * (stretch.n + lanes<double>);
    float* const tiles = scratch<float, Fields>(2 * room);
    const auto prediction = floats<Axes>(fields.members, fields.planes, axes, stretch, tiles);
    const auto target = floats<Axes>(fields.target, fields.planes, axes, stretch, tiles + room);
    Points<float> rows[Axes + 1];
    for (int a = 0; a <= Axes; ++a) rows[a] = {prediction[a], target[a], nullptr, nullptr};
    return sums<Axes, Weighted>(out, rows[0], rows + 1, axes, stretch);
  }
  Staged staged[Axes + 1];
  for (Index done = 0; done < stretch.n; done += block) {
    Stretch some = stretch;
    some.position += done;
    some.n = std::min(block, stretch.n - done);
    Points<double> rows[Axes + 1];
    for (int a = 0; a <= Axes; ++a)
      rows[a] = fields.stage(staged[a], some.plane, some.position + (a ? axes[a - 1].stride : 0), some.n);
    double more[width];
    sums<Axes, Weighted>(done ? more : out, rows[0], rows + 1, axes, some);
    if (done) merge(out, more, width);
  }
}

template <bool Weighted>
constexpr std::array by_axes{measure<0, Weighted>, measure<1, Weighted>, measure<2, Weighted>, measure<3, Weighted>};

}  // namespace

void field_stats(Out<double> out, Array members, Array target, In<bool> mask, In<double> weights, In<double> scale,
                 In<double> shift, Index ensemble, Index samples, Index channels, Index points, Index weight_rows,
                 std::array<Index, 2> steps, const std::vector<Index>& extents) {
  const Index planes = samples * channels;
  const Fields fields{{members, points, steps[0]}, {target, points, steps[1]}, mask, ensemble, planes, points};
  const Index width = columns + 2 * extents.size(), tasks = ceil_div(points, task_points);
  Axis axes[3];
  for (Index a = extents.size() - 1, stride = 1; a >= 0; stride *= extents[a--])
    axes[a] = {stride, stride * extents[a]};
  const auto run = (weights ? by_axes<true> : by_axes<false>).at(extents.size());
  std::vector<double> partial(tasks > 1 ? planes * tasks * width : 0);

  // The channels of a stretch follow each other, so that with channels last it comes from memory only once.
  const Index work = planes * points * (ensemble + 1 + extents.size()) + planes * 64;
  parallel_blocks(planes * tasks, ceil_div(4096, points), work, [&](Index task, Index end) {
    Index channel = task % channels, part = task / channels % tasks, sample = task / channels / tasks;
    while (task < end) {
      const double* const own = weights_of(weights, weight_rows, sample, points);
      for (; channel < channels && task < end; ++channel, ++task) {
        const Index plane = sample * channels + channel, position = part * task_points;
        run((tasks > 1 ? partial.data() : out) + (plane * tasks + part) * width, fields, axes,
            {plane, position, std::min(task_points, points - position), own, scale ? scale[channel] : 1,
             shift ? shift[channel] : 0});
      }
      channel = 0;
      if (++part == tasks) part = 0, ++sample;
    }
  });

  if (tasks == 1) return;
  std::fill_n(out.data, planes * width, 0.0);
  for (Index task = 0; task < planes * tasks; ++task) merge(out + task / tasks * width, &partial[task * width], width);
}

}  // namespace fuseval::cpu
