// Runs a list of instructions over tiles of rows. A cell holds one value for each row of the tile, so
// every instruction is pure vector arithmetic, whatever the shapes were, and stays in the cache.
// ops/row_program.py describes the instructions.
#include <utility>

#include "cpu/exponential.h"
#include "cpu/linear.h"

namespace fuseval::cpu {
namespace {

enum Opcode { add, sub, mul, div, greater, at_least, equal, choose, root, exp, log1p,
              dot, product, splat, read, write, accumulate, save, restore };

constexpr Index halves = 2, tile = halves * float_lanes;
struct Cell {
  Floats half[halves];
};

struct Header {
  std::int32_t opcode, count, depth, width, tensor, index, length;
};
using Operand = const std::int32_t*;

template <int Offset, std::size_t... Lane>
inline Floats interleave(Floats a, Floats b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Offset + Lane / 2 + Lane % 2 * float_lanes)...);
#else
  return __builtin_shuffle(a, b, Integers{(Offset + Lane / 2 + Lane % 2 * float_lanes)...});
#endif
}

inline __attribute__((always_inline)) void transpose(Floats (&v)[float_lanes]) {
  constexpr auto lanes = std::make_index_sequence<float_lanes>();
  constexpr int half = float_lanes / 2;
#pragma GCC unroll 4
  for (int round = 1; round < float_lanes; round *= 2) {
    Floats next[float_lanes];
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i)
      next[2 * i] = interleave<0>(v[i], v[i + half], lanes), next[2 * i + 1] = interleave<half>(v[i], v[i + half], lanes);
#pragma GCC unroll 16
    for (int i = 0; i < float_lanes; ++i) v[i] = next[i];
  }
}

template <class Function, std::size_t... Input>
void map(Cell* cells, Operand at, Index count, Function function, std::index_sequence<Input...>) {
  for (Index i = 0; i < count; ++i, at += 1 + sizeof...(Input)) {
    Cell result;
    for (int h = 0; h < halves; ++h) result.half[h] = function(cells[at[1 + Input]].half[h]...);
    cells[at[0]] = result;
  }
}

template <int Inputs, class Function>
void map(Cell* cells, Operand at, Index count, Function function) {
  map(cells, at, count, function, std::make_index_sequence<Inputs>());
}

void dots(Cell* cells, Operand at, Index count, Index depth) {
  for (Index i = 0; i < count; ++i, at += 1 + 2 * depth) {
    Cell even = {}, odd = {};
    const auto add_term = [&](Cell& sum, Index k) {
      for (int h = 0; h < halves; ++h) sum.half[h] += cells[at[1 + k]].half[h] * cells[at[1 + depth + k]].half[h];
    };
    for (Index k = 0; k + 1 < depth; k += 2) add_term(even, k), add_term(odd, k + 1);
    if (depth % 2) add_term(even, depth - 1);
    for (int h = 0; h < halves; ++h) cells[at[0]].half[h] = even.half[h] + odd.half[h];
  }
}

// A packed matrix in blocks of a few columns, without the rows in which a block is all zeros. The
// Clebsch-Gordan tensors of equivariant models are mostly zeros.
struct Blocks {
  static constexpr int columns = vector_bytes == 64 ? 8 : 4;
  std::vector<std::int32_t> rows, ends;

  void index(const float* packed, Index depth, Index width) {
    for (Index first = 0; first < width; first += columns) {
      for (Index k = 0; k < depth; ++k) {
        const float* row = packed + offset(first, depth) + k * strip;
        if (std::any_of(row, row + columns, [](float weight) { return weight != 0; })) rows.push_back(k);
      }
      ends.push_back(rows.size());
    }
  }

  static Index offset(Index first, Index depth) { return first / strip * strip * depth + first % strip; }
};

void products(Cell* cells, Operand at, Index count, Index depth, Index width, const float* packed, Blocks& blocks) {
  constexpr int columns = Blocks::columns;
  if (blocks.ends.empty()) blocks.index(packed, depth, width);
  for (Index i = 0; i < count; ++i, at += width + depth) {
    const std::int32_t* k = blocks.rows.data();
    for (Index first = 0; first < width; first += columns) {
      const float* block = packed + Blocks::offset(first, depth);
      Floats sum[columns][halves] = {};
      for (const auto* end = blocks.rows.data() + blocks.ends[first / columns]; k < end; ++k) {
        const Cell& x = cells[at[width + *k]];
        const float* weights = block + *k * strip;
#pragma GCC unroll 8
        for (int c = 0; c < columns; ++c) sum[c][0] += weights[c] * x.half[0], sum[c][1] += weights[c] * x.half[1];
      }
#pragma GCC unroll 8
      for (int c = 0; c < columns; ++c)
        if (first + c < width) cells[at[first + c]] = {sum[c][0], sum[c][1]};
    }
  }
}

// Moves `width` values between each of `rows` and the cells; `valid` rows exist, and the last is repeated.
template <Opcode Move>
void move(Cell* cells, Operand at, float* const* rows, Index valid, Index width) {
  Index c = 0;
  for (; c + float_lanes <= width; c += float_lanes) {
    for (int h = 0; h < halves; ++h) {
      float* const* row = rows + h * float_lanes;
      Floats v[float_lanes];
#pragma GCC unroll 16
      for (int i = 0; i < float_lanes; ++i) v[i] = Move == read ? load<Floats>(row[i] + c) : cells[at[c + i]].half[h];
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < float_lanes; ++i) {
        if (Move == read) cells[at[c + i]].half[h] = v[i];
        else if (h * float_lanes + i < valid) store(row[i] + c, Move == write ? v[i] : v[i] + load<Floats>(row[i] + c));
      }
    }
  }
  for (; c < width; ++c) {
    float* lanes = reinterpret_cast<float*>(cells + at[c]);
    for (Index r = 0; r < (Move == read ? tile : valid); ++r) {
      if (Move == read) lanes[r] = rows[r][c];
      else rows[r][c] = Move == write ? lanes[r] : lanes[r] + rows[r][c];
    }
  }
}

}  // namespace

bool row_program(In<std::int32_t> code, Index length, const std::vector<Out<float>>& tensors, Out<float> saved,
                 Index slots, Index rows, Index cell_count) {
  Cell* cells = reinterpret_cast<Cell*>(scratch<float>(cell_count * tile));
  const Floats zero = {}, one = zero + 1;
  std::vector<Blocks> blocks(tensors.size());
  for (Index first = 0; first < rows; first += tile) {
    const Index valid = std::min(tile, rows - first);
    for (Operand next = code; next < code + length;) {
      Header h;
      memcpy(&h, next, sizeof h);
      const Operand at = next + sizeof h / sizeof *next;
      next = at + h.length;
      switch (h.opcode) {
        case add: map<2>(cells, at, h.count, [](Floats a, Floats b) { return a + b; }); break;
        case sub: map<2>(cells, at, h.count, [](Floats a, Floats b) { return a - b; }); break;
        case mul: map<2>(cells, at, h.count, [](Floats a, Floats b) { return a * b; }); break;
        case div: map<2>(cells, at, h.count, [](Floats a, Floats b) { return a / b; }); break;
        case greater: map<2>(cells, at, h.count, [=](Floats a, Floats b) { return a > b ? one : zero; }); break;
        case at_least: map<2>(cells, at, h.count, [=](Floats a, Floats b) { return a >= b ? one : zero; }); break;
        case equal: map<2>(cells, at, h.count, [=](Floats a, Floats b) { return a == b ? one : zero; }); break;
        case choose: map<3>(cells, at, h.count, [](Floats c, Floats a, Floats b) { return c != 0 ? a : b; }); break;
        case exp: map<1>(cells, at, h.count, [](Floats a) { return exponential(a); }); break;
        case log1p: map<1>(cells, at, h.count, [](Floats a) { return log_one_plus(a); }); break;
        case root: map<1>(cells, at, h.count, [](Floats a) { return square_root(a); }); break;
        case dot: dots(cells, at, h.count, h.depth); break;
        case product: products(cells, at, h.count, h.depth, h.width, tensors[h.tensor], blocks[h.tensor]); break;
        case splat:
          for (Index i = 0; i < h.count; ++i) {
            const Floats value = tensors[h.tensor][at[2 * i + 1]] - zero;
            cells[at[2 * i]] = {value, value};
          }
          break;
        case save:
        case restore:
          for (Index i = 0; i < h.count; ++i) {
            float* slot = saved + first * slots + at[2 * i + 1] * tile;
            if (first + tile < rows)  // the next tile's slot, on its way while this tile is computed
              for (Index line = 0; line < tile; line += 16) __builtin_prefetch(slot + slots * tile + line, 0, 2);
            if (h.opcode == save) memcpy(slot, cells + at[2 * i], sizeof(Cell));
            else memcpy(cells + at[2 * i], slot, sizeof(Cell));
          }
          break;
        default: {  // the tensor is (count, rows, width), or (depth, width) and reached through an index
          const Index* index = h.index < 0 ? nullptr : reinterpret_cast<const Index*>(tensors[h.index].data);
          for (Index outer = 0; outer < h.count; ++outer) {
            float* row[tile];
            for (Index r = 0; r < tile; ++r) {
              const Index own = first + std::min(r, valid - 1);
              if (index && std::uint64_t(index[own]) >= std::uint64_t(h.depth)) return false;
              row[r] = tensors[h.tensor] + (index ? index[own] : outer * rows + own) * h.width;
            }
            const auto how = h.opcode == read ? move<read> : h.opcode == write ? move<write> : move<accumulate>;
            how(cells, at + outer * h.width, row, valid, h.width);
          }
        }
      }
    }
  }
  return true;
}

}  // namespace fuseval::cpu
