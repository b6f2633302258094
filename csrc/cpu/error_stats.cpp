#include "common/error_sums.h"
#include "cpu/machine.h"

namespace fuseval::cpu {
namespace {

using Sums = ErrorSums<double>;

void add_components(Sums& sums, const double* prediction, const double* label, Index n) {
  Index i = 0;
  if (n >= 2 * lanes<double>) {
    ErrorSums<Doubles> wide;
    for (; i + lanes<double> <= n; i += lanes<double>) wide.add(load(prediction + i), load(label + i));
    for (int c = 0; c < Sums::vectors; ++c)
      for (int lane = 0; lane < lanes<double>; ++lane) sums.merge(c, wide.column[c][lane]);
  }
  for (; i < n; ++i) sums.add(prediction[i], label[i]);
}

}  // namespace

bool error_stats(Out<double> out, Array prediction, Array label, In<bool> keep, In<Index> group, Index rows,
                 Index width, Index groups, bool vectors) {
  // A task sums into a table of its own, which covers the groups that its rows name.
  struct Table {
    Index first = 0, last = 0;
    std::vector<Sums> sums;
  };
  const Index block = ceil_div(1536, width);
  Index span = 16 * block;
  std::vector<Table> tables(ceil_div(rows, span));
  if (group) {
    parallel_blocks(rows, span, rows, [&](Index begin, Index end) {
      Index low = group[begin], high = low;
      for (Index r = begin; r < end; ++r) low = std::min(low, group[r]), high = std::max(high, group[r]);
      tables[begin / span] = {low, high, {}};
    });
    Index entries = 0;
    for (const Table& table : tables) {
      if (table.first < 0 || table.last >= groups) return false;
      entries += table.last - table.first;
    }
    // Many groups in no order: a table per task would outgrow the input.
    if (entries > groups + rows / 8) span = rows, tables = {{0, groups - 1, {}}};
  }

  parallel_blocks(rows, span, rows * width * 2, [&](Index begin, Index end) {
    Table& table = tables[begin / span];
    table.sums.resize(table.last - table.first + 1);
    double *p = scratch<double>(2 * block * width), *y = p + block * width;
    for (Index at = begin; at < end; at += block) {
      const Index n = std::min(block, end - at);
      widen(p, prediction, at * width, n * width), widen(y, label, at * width, n * width);
      for (Index r = 0; keep && r < n; ++r)
        if (!keep[at + r]) std::fill_n(y + r * width, width, NAN);
      for (Index r = 0, stop; r < n; r = stop) {
        for (stop = group ? r + 1 : n; stop < n && group[at + stop] == group[at + r];) ++stop;
        Sums& sums = table.sums[group ? group[at + r] - table.first : 0];
        add_components(sums, p + r * width, y + r * width, (stop - r) * width);
        for (Index row = r; vectors && row < stop; ++row) sums.add_vector(p, y, row * width, width);
      }
    }
  });

  Sums* result = reinterpret_cast<Sums*>(out.data);
  std::fill_n(result, groups, Sums{});
  for (const Table& table : tables) {
    for (Index g = table.first; g <= table.last; ++g) {
      for (int c = 0; c < Sums::columns; ++c) result[g].merge(c, table.sums[g - table.first].column[c]);
      result[g].show_nan();
    }
  }
  return true;
}

}  // namespace fuseval::cpu
