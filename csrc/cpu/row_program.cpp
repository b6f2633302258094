// Runs a list of instructions over tiles of rows. A cell holds one value for each row of the tile, so
// every instruction is pure vector arithmetic, whatever the shapes were, and stays in the cache.
// ops/row_program.py describes the instructions.
#include "cpu/exponential.h"
#include "cpu/linear.h"

namespace fuseval::cpu {
namespace {

enum Opcode { add, sub, mul, div, greater, at_least, equal, choose, root, exp, log1p,
              dot, product, splat, read, write, accumulate, save, restore };

constexpr Index halves = 2;
template <class T>
constexpr Index tile = halves * lanes<T>;

template <class T>
struct Cell {
  Vector<T> half[halves];
};

struct Header {
  std::int32_t opcode, count, depth, width, tensor, index, length;
};
using Operand = const std::int32_t*;

template <class T, class Function, std::size_t... Input>
void map(Cell<T>* cells, Operand at, Index count, Function function, std::index_sequence<Input...>) {
  for (Index i = 0; i < count; ++i, at += 1 + sizeof...(Input)) {
    Cell<T> result;
    for (int h = 0; h < halves; ++h) result.half[h] = function(cells[at[1 + Input]].half[h]...);
    cells[at[0]] = result;
  }
}

template <int Inputs, class T, class Function>
void map(Cell<T>* cells, Operand at, Index count, Function function) {
  map(cells, at, count, function, std::make_index_sequence<Inputs>());
}

template <class T>
void dots(Cell<T>* cells, Operand at, Index count, Index depth) {
  for (Index i = 0; i < count; ++i, at += 1 + 2 * depth) {
    Cell<T> even = {}, odd = {};
    const auto add_term = [&](Cell<T>& sum, Index k) {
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

  template <class T>
  void index(const T* packed, Index depth, Index width) {
    for (Index first = 0; first < width; first += columns) {
      for (Index k = 0; k < depth; ++k) {
        const T* row = packed + offset(first, depth) + k * strip;
        if (std::any_of(row, row + columns, [](T weight) { return weight != 0; })) rows.push_back(k);
      }
      ends.push_back(rows.size());
    }
  }

  static Index offset(Index first, Index depth) { return first / strip * strip * depth + first % strip; }
};

template <class T>
void products(Cell<T>* cells, Operand at, Index count, Index depth, Index width, const T* packed, Blocks& blocks) {
  constexpr int columns = Blocks::columns;
  if (blocks.ends.empty()) blocks.index(packed, depth, width);
  for (Index i = 0; i < count; ++i, at += width + depth) {
    const std::int32_t* k = blocks.rows.data();
    for (Index first = 0; first < width; first += columns) {
      const T* block = packed + Blocks::offset(first, depth);
      Vector<T> sum[columns][halves] = {};
      for (const auto* end = blocks.rows.data() + blocks.ends[first / columns]; k < end; ++k) {
        const Cell<T>& x = cells[at[width + *k]];
        const T* weights = block + *k * strip;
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
template <Opcode Move, class T>
void move(Cell<T>* cells, Operand at, T* const* rows, Index valid, Index width) {
  Index c = 0;
  for (; c + lanes<T> <= width; c += lanes<T>) {
    for (int h = 0; h < halves; ++h) {
      T* const* row = rows + h * lanes<T>;
      Vector<T> v[lanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < lanes<T>; ++i) v[i] = Move == read ? load(row[i] + c) : cells[at[c + i]].half[h];
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < lanes<T>; ++i) {
        if (Move == read) cells[at[c + i]].half[h] = v[i];
        else if (h * lanes<T> + i < valid) store(row[i] + c, Move == write ? v[i] : v[i] + load(row[i] + c));
      }
    }
  }
  for (; c < width; ++c) {
    T* cell = reinterpret_cast<T*>(cells + at[c]);
    for (Index r = 0; r < (Move == read ? tile<T> : valid); ++r) {
      if (Move == read) cell[r] = rows[r][c];
      else rows[r][c] = Move == write ? cell[r] : cell[r] + rows[r][c];
    }
  }
}

template <class T>
bool run(Operand code, Index length, const std::vector<Out<void>>& tensors, T* saved, Index slots, Index rows,
         Index cell_count) {
  using V = Vector<T>;
  constexpr Index tile = cpu::tile<T>;
  const auto tensor = [&](Index number) { return static_cast<T*>(tensors[number].data); };
  Cell<T>* cells = reinterpret_cast<Cell<T>*>(scratch<T>(cell_count * tile));
  const V zero = {}, one = zero + 1;
  std::vector<Blocks> blocks(tensors.size());
  for (Index first = 0; first < rows; first += tile) {
    const Index valid = std::min(tile, rows - first);
    for (Operand next = code; next < code + length;) {
      Header h;
      memcpy(&h, next, sizeof h);
      const Operand at = next + sizeof h / sizeof *next;
      next = at + h.length;
      switch (h.opcode) {
        case add: map<2>(cells, at, h.count, [](V a, V b) { return a + b; }); break;
        case sub: map<2>(cells, at, h.count, [](V a, V b) { return a - b; }); break;
        case mul: map<2>(cells, at, h.count, [](V a, V b) { return a * b; }); break;
        case div: map<2>(cells, at, h.count, [](V a, V b) { return a / b; }); break;
        case greater: map<2>(cells, at, h.count, [=](V a, V b) { return a > b ? one : zero; }); break;
        case at_least: map<2>(cells, at, h.count, [=](V a, V b) { return a >= b ? one : zero; }); break;
        case equal: map<2>(cells, at, h.count, [=](V a, V b) { return a == b ? one : zero; }); break;
        case choose: map<3>(cells, at, h.count, [](V c, V a, V b) { return c != 0 ? a : b; }); break;
        case exp: map<1>(cells, at, h.count, [](V a) { return exponential(a); }); break;
        case log1p: map<1>(cells, at, h.count, [](V a) { return log_one_plus(a); }); break;
        case root: map<1>(cells, at, h.count, [](V a) { return square_root(a); }); break;
        case dot: dots(cells, at, h.count, h.depth); break;
        case product: products(cells, at, h.count, h.depth, h.width, tensor(h.tensor), blocks[h.tensor]); break;
        case splat:
          for (Index i = 0; i < h.count; ++i) {
            const V value = tensor(h.tensor)[at[2 * i + 1]] - zero;
            cells[at[2 * i]] = {value, value};
          }
          break;
        case save:
        case restore:
          for (Index i = 0; i < h.count; ++i) {
            T* slot = saved + first * slots + at[2 * i + 1] * tile;
            if (first + tile < rows)  // the next tile's slot, on its way while this tile is computed
              for (Index line = 0; line < tile; line += 64 / sizeof(T))
                __builtin_prefetch(slot + slots * tile + line, 0, 2);
            if (h.opcode == save) memcpy(slot, cells + at[2 * i], sizeof(Cell<T>));
            else memcpy(cells + at[2 * i], slot, sizeof(Cell<T>));
          }
          break;
        default: {  // the tensor is (count, rows, width), or (depth, width) and reached through an index
          const Index* index = h.index < 0 ? nullptr : static_cast<const Index*>(tensors[h.index].data);
          for (Index outer = 0; outer < h.count; ++outer) {
            T* row[tile];
            for (Index r = 0; r < tile; ++r) {
              const Index own = first + std::min(r, valid - 1);
              if (index && std::uint64_t(index[own]) >= std::uint64_t(h.depth)) return false;
              row[r] = tensor(h.tensor) + (index ? index[own] : outer * rows + own) * h.width;
            }
            const auto how =
                h.opcode == read ? move<read, T> : h.opcode == write ? move<write, T> : move<accumulate, T>;
            how(cells, at + outer * h.width, row, valid, h.width);
          }
        }
      }
    }
  }
  return true;
}

}  // namespace

bool row_program(In<std::int32_t> code, Index length, const std::vector<Out<void>>& tensors, Array saved, Index slots,
                 Index rows, Index cells) {
  return visit_full(saved, [&](auto* typed) { return run(code, length, tensors, typed, slots, rows, cells); });
}

}  // namespace fuseval::cpu
