#include "cpu/planes.h"

namespace fuseval::cpu {
namespace {

// The columns of `FieldStats` in ops/field_stats.py. Two more follow for each axis.
enum { count, squared, absolute, maximum, target_mean, target_scatter, target_absolute, spread, variance, columns };

constexpr Index block = 512, task_points = 1 << 14, prefetch_distance = 512;
// With more channels or fewer points than these, adding up the lanes by channel costs more than gathering saves.
constexpr Index most_interleaved = 64, least_interleaved = 256;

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

  bool needs_staging() const {
    return ensemble > 1 || mask || members.values.type != Type::float32 || target.values.type != Type::float32;
  }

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

// What the lanes of a vector hold: neighbouring points of one channel, or values as they lie with channels last.
struct Lanes {
  Index step;                   // in memory, from a point to the next
  Index ahead;                  // how far past the stretch's start the values to prefetch begin
  Doubles point;                // each lane's, counted from the first of those that are read together
  Doubles pivot, scale, shift;  // of each lane's channel. The target's moments are taken about the pivot
};

template <int Axes>
using Sums = std::array<Doubles, columns + 2 * Axes>;

// Each lane's sums over a stretch, for `to_statistics`. `next[a]` are the points one step further along axis a.
template <int Axes, bool Weighted, bool Interleaved, class T>
ALWAYS_INLINE Sums<Axes> lane_sums(Points<T> here, const Points<T>* next, const Axis* axes, const Stretch& stretch,
                                   const Lanes& held) {
  const Index position = stretch.position, n = stretch.n;
  const double* const weights = Weighted ? stretch.weights + position : nullptr;
  constexpr bool staged = std::is_same_v<T, double>;
  const bool masked = staged && here.scored;
  const Doubles zero = {};
  const auto order = __builtin_convertvector(held.point, Integers<Doubles>);
  Sums<Axes> sum = {};
  Doubles phase[Axes + 1], advance[Axes + 1];
  for (int a = 0; a < Axes; ++a) {
    const double period = axes[a].period;
    phase[a] = held.point + double(position ? position % axes[a].period : 0);
    advance[a] = zero + lanes<double>;
    for (Index turns = 0; turns * period < lanes<double>; ++turns) {
      phase[a] = phase[a] >= period ? phase[a] - period : phase[a];
      advance[a] = advance[a] >= period ? advance[a] - period : advance[a];
    }
  }

  const auto step = [&](Index i, auto whole) __attribute__((always_inline)) {
    const Index at = Interleaved ? i * held.step : i;
    if (!staged) {
      __builtin_prefetch(here.target + held.ahead + i);
      __builtin_prefetch(here.prediction + held.ahead + i);
    }
    auto keep = held.point < double(n - i);
    if (masked) keep &= load(here.scored + i) > 0;
    const auto kept = [&](Doubles v) { return whole ? v : keep ? v : zero; };
    const Doubles y = widened(here.target + at), e = widened(here.prediction + at) - y;
    const Doubles gap = magnitude(kept(e)), d = kept(y - held.pivot);
    Doubles weight = Weighted ? load(weights + i, whole ? lanes<double> : n - i) : zero + 1;
    if (Weighted && Interleaved) weight = permuted(weight, order);
    const auto weighted = [&](Doubles v) { return Weighted ? weight * v : v; };
    sum[squared] += weighted(gap) * gap;
    sum[absolute] += weighted(gap);
    sum[maximum] = larger(sum[maximum], gap);
    sum[target_mean] += weighted(d);
    sum[target_scatter] += weighted(d) * d;
    sum[target_absolute] += weighted(magnitude(kept(y * held.scale + held.shift)));
    if (Weighted || !whole) sum[count] += kept(weight);
    if (staged && here.variance) {
      const Doubles v = kept(load(here.variance + i));
      sum[variance] += weighted(v);
      sum[spread] += weighted(square_root(v));
    }
#pragma GCC unroll 3
    for (int a = 0; a < Axes; ++a) {
      const double period = axes[a].period;
      auto pair = phase[a] < period - axes[a].stride;
      if (!whole) pair &= keep;
      if (masked) pair &= load(next[a].scored + i) > 0;
      const Doubles next_y = widened(next[a].target + at), next_e = widened(next[a].prediction + at) - next_y;
      const Doubles de = pair ? next_e - e : zero, dy = pair ? next_y - y : zero;
      sum[columns + 2 * a] += weighted(de) * de;
      sum[columns + 2 * a + 1] += weighted(dy) * dy;
      phase[a] += advance[a];
      phase[a] = phase[a] >= period ? phase[a] - period : phase[a];
    }
  };
  Index i = 0;
  for (; i + lanes<double> <= n && !masked; i += lanes<double>) step(i, std::true_type{});
  if (!Weighted) sum[count] += double(i / lanes<double>);
  for (; i < n; i += lanes<double>) step(i, std::false_type{});
  return sum;
}

// Turns a channel's sums into its statistics, in physical units.
void to_statistics(double* out, Index width, double pivot, double scale, double shift) {
  const double mean = out[count] ? out[target_mean] / out[count] : 0;
  out[target_scatter] = std::fabs(out[target_scatter] - out[target_mean] * mean);
  out[target_mean] = out[count] ? (pivot + mean) * scale + shift : 0;
  for (const Index c : {absolute, maximum, spread}) out[c] *= std::fabs(scale);
  for (const Index c : {squared, target_scatter, variance}) out[c] *= scale * scale;
  for (Index c = columns; c < width; ++c) out[c] *= scale * scale;
  if (std::isnan(out[absolute])) out[maximum] = NAN;
}

// The statistics of a stretch of one channel.
template <int Axes, bool Weighted, class T>
void sums(double* out, Points<T> here, const Points<T>* next, const Axis* axes, const Stretch& stretch) {
  const Index first = here.scored ? std::find(here.scored, here.scored + stretch.n, 1.0) - here.scored : 0;
  const double pivot = first < stretch.n ? here.target[first] : 0;
  const Doubles zero = {};
  const Index ahead = prefetch_distance + (Axes ? axes[0].stride : 0);
  const Lanes held{1, ahead, lane_numbers<double>(), zero + pivot, zero + stretch.scale, zero + stretch.shift};
  const auto sum = lane_sums<Axes, Weighted, false>(here, next, axes, stretch, held);
#pragma GCC unroll 16
  for (Index c = 0; c < Index(sum.size()); ++c) out[c] = c == maximum ? highest(sum[c]) : total(sum[c]);
  to_statistics(out, sum.size(), pivot, stretch.scale, stretch.shift);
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
  if (!fields.needs_staging()) {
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

// All channels of a stretch, where both float32 fields have them last. Here `stretch.plane` is the sample, and the
// channels' statistics are `apart` in `out`.
//
// As many points as a vector has lanes fill one vector for each channel. The k-th of these always has the same channels
// in the same lanes, so a pass over every k-th vector needs no shuffling.
template <int Axes, bool Weighted>
void measure_interleaved(double* out, Index apart, const Fields& fields, const Axis* axes, const Stretch& stretch,
                         const double* scale, const double* shift) {
  constexpr Index width = columns + 2 * Axes;
  const Index channels = fields.target.step;
  Axis flat_axes[Axes + 1] = {};
  for (int a = 0; a < Axes; ++a) flat_axes[a].stride = axes[a].stride * channels;
  Stretch flat = stretch;
  flat.position *= channels;
  flat.n = (stretch.n + lanes<double>) * channels;
  const Index room = (Axes + 1) * (flat.n + lanes<double>);
  float* const tiles = scratch<float, Fields>(2 * room);
  const auto values = [&](const Planes& from, float* tile) {
    return floats<Axes>({from.values, from.points * channels, 1}, fields.planes / channels, flat_axes, flat, tile);
  };
  const auto prediction = values(fields.members, tiles), target = values(fields.target, tiles + room);

  for (Index c = 0; c < channels; ++c) std::fill_n(out + c * apart, width, 0.0);
  for (Index k = 0, point = 0, c = 0; k < channels; ++k) {
    // Each pass prefetches its share of the next stretch, whose first pass would otherwise wait for all of it.
    const Index ahead = flat_axes[0].stride + channels * stretch.n + k * (stretch.n - lanes<double>);
    Lanes held{channels, ahead, {}, {}, {}, {}};
    double* into[lanes<double>];
    for (Index lane = 0; lane < lanes<double>; ++lane) {
      held.point[lane] = point;
      held.pivot[lane] = target[0][c];
      held.scale[lane] = scale ? scale[c] : 1;
      held.shift[lane] = shift ? shift[c] : 0;
      into[lane] = out + c * apart;
      if (++c == channels) c = 0, ++point;
    }
    Points<float> rows[Axes + 1];
    const Index first = k * lanes<double>;
    for (int a = 0; a <= Axes; ++a) rows[a] = {prediction[a] + first, target[a] + first, nullptr, nullptr};
    const auto sum = lane_sums<Axes, Weighted, true>(rows[0], rows + 1, axes, stretch, held);
    double table[width][lanes<double>];
#pragma GCC unroll 16
    for (Index column = 0; column < width; ++column) store(table[column], sum[column]);
    for (Index lane = 0; lane < lanes<double>; ++lane) {
      const double top = larger(into[lane][maximum], table[maximum][lane]);
      for (Index column = 0; column < width; ++column) into[lane][column] += table[column][lane];
      into[lane][maximum] = top;
    }
  }
  for (Index c = 0; c < channels; ++c)
    to_statistics(out + c * apart, width, target[0][c], scale ? scale[c] : 1, shift ? shift[c] : 0);
}

template <bool Weighted>
constexpr std::array by_axes{measure<0, Weighted>, measure<1, Weighted>, measure<2, Weighted>, measure<3, Weighted>};
template <bool Weighted>
constexpr std::array interleaved_by_axes{measure_interleaved<0, Weighted>, measure_interleaved<1, Weighted>,
                                         measure_interleaved<2, Weighted>, measure_interleaved<3, Weighted>};

}  // namespace

void field_stats(Out<double> out, Array members, Array target, In<bool> mask, In<double> weights, In<double> scale,
                 In<double> shift, Index ensemble, Index samples, Index channels, Index points, Index weight_rows,
                 std::array<Index, 2> steps, const std::vector<Index>& extents) {
  const Index planes = samples * channels;
  const Fields fields{{members, points, steps[0]}, {target, points, steps[1]}, mask, ensemble, planes, points};
  const bool interleaved = steps[0] > 1 && steps[1] > 1 && channels <= most_interleaved &&
                           points >= least_interleaved && !fields.needs_staging();
  const Index per_task = interleaved ? ceil_div(task_points, channels * lanes<double>) * lanes<double> : task_points;
  const Index width = columns + 2 * extents.size(), tasks = ceil_div(points, per_task);
  Axis axes[3];
  for (Index a = extents.size() - 1, stride = 1; a >= 0; stride *= extents[a--])
    axes[a] = {stride, stride * extents[a]};
  std::vector<double> partial(tasks > 1 ? planes * tasks * width : 0);
  double* const results = tasks > 1 ? partial.data() : out;
  const Index work = planes * points * (ensemble + 1 + extents.size()) + planes * 64;

  if (interleaved) {
    const auto run = (weights ? interleaved_by_axes<true> : interleaved_by_axes<false>).at(extents.size());
    parallel_for(samples * tasks, work, [&](Index task) {
      const Index sample = task / tasks, part = task % tasks, position = part * per_task;
      const double* const own = weights_of(weights, weight_rows, sample, points);
      run(results + (sample * channels * tasks + part) * width, tasks * width, fields, axes,
          {sample, position, std::min(per_task, points - position), own, 1, 0}, scale, shift);
    });
  } else {
    // The channels of a stretch follow each other, so that with channels last it comes from memory only once.
    const auto run = (weights ? by_axes<true> : by_axes<false>).at(extents.size());
    parallel_blocks(planes * tasks, ceil_div(4096, points), work, [&](Index task, Index end) {
      Index channel = task % channels, part = task / channels % tasks, sample = task / channels / tasks;
      while (task < end) {
        const double* const own = weights_of(weights, weight_rows, sample, points);
        for (; channel < channels && task < end; ++channel, ++task) {
          const Index plane = sample * channels + channel, position = part * per_task;
          run(results + (plane * tasks + part) * width, fields, axes,
              {plane, position, std::min(per_task, points - position), own, scale ? scale[channel] : 1,
               shift ? shift[channel] : 0});
        }
        channel = 0;
        if (++part == tasks) part = 0, ++sample;
      }
    });
  }

  if (tasks == 1) return;
  std::fill_n(out.data, planes * width, 0.0);
  for (Index task = 0; task < planes * tasks; ++task) merge(out + task / tasks * width, &partial[task * width], width);
}

}  // namespace fuseval::cpu
