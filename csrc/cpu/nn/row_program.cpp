// Runs a list of instructions over tiles of rows. A register holds one value for each row of the tile, so
// every instruction is pure vector arithmetic, whatever the shapes were, and stays in the cache.
// ops/nn/row_program.py describes the instructions.
#include <atomic>
#include <thread>

#include "cpu/nn/compressed.h"
#include "cpu/nn/primitives.h"

namespace fuseval::cpu {
namespace {

enum Opcode { dot = int(Primitive::count), shared_dot, product, splat, read, write, accumulate, save, restore };

constexpr std::size_t most_fetched_bytes = 2 << 20;
constexpr Index halves = 2;
template <class T>
constexpr Index tile = halves * lanes<T>;

template <class T>
struct Register {
  Vector<T> half[halves];
};

struct Header {
  std::int32_t opcode, count, depth, width, tensor, index, length;
};
using Operand = const std::int32_t*;

template <class T, class Function, std::size_t... Input>
HOT_LOOP void map(Register<T>* registers, Operand at, Index count, Function function, std::index_sequence<Input...>) {
  for (Index i = 0; i < count; ++i, at += 1 + sizeof...(Input)) {
    Register<T> result;
    for (int h = 0; h < halves; ++h) result.half[h] = function(registers[at[1 + Input]].half[h]...);
    registers[at[0]] = result;
  }
}

// Four dots whose first factors are the same, as in a vector times a matrix. Loads are what limits a dot.
template <class T>
void four_dots(Register<T>* registers, Operand at, Index depth) {
  const Index pitch = 1 + 2 * depth;
  Vector<T> sum[4][halves] = {};
  for (Index k = 1; k <= depth; ++k) {
    const Register<T>& shared = registers[at[k]];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Register<T>& own = registers[at[i * pitch + depth + k]];
      for (int h = 0; h < halves; ++h) sum[i][h] += shared.half[h] * own.half[h];
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) registers[at[i * pitch]] = {sum[i][0], sum[i][1]};
}

template <class T>
void dots(Register<T>* registers, Operand at, Index count, Index depth) {
  for (Index i = 0; i < count; ++i, at += 1 + 2 * depth) {
    Register<T> even = {}, odd = {};
    const auto add_term = [&](Register<T>& sum, Index k) {
      for (int h = 0; h < halves; ++h) sum.half[h] += registers[at[1 + k]].half[h] * registers[at[1 + depth + k]].half[h];
    };
    for (Index k = 0; k + 1 < depth; k += 2) add_term(even, k), add_term(odd, k + 1);
    if (depth % 2) add_term(even, depth - 1);
    for (int h = 0; h < halves; ++h) registers[at[0]].half[h] = even.half[h] + odd.half[h];
  }
}

// What products with zero would add: NaN in each row where an operand is not finite, and zero in the others.
template <class T>
Register<T> times_zero(const Register<T>* registers, Operand operands, Index depth) {
  Integers<Vector<T>> bits[halves] = {};
  for (Index k = 0; k < depth; ++k) {
    const Register<T>& x = registers[operands[k]];
    for (int h = 0; h < halves; ++h) bits[h] |= bit_cast<Integers<Vector<T>>>(x.half[h] - x.half[h]);
  }
  return {bit_cast<Vector<T>>(bits[0]), bit_cast<Vector<T>>(bits[1])};
}

template <int Columns, class T>
void products(Register<T>* registers, Operand at, const Header& h, const Compressed<T>& matrix) {
  const Index width = h.width;
  const Index blocks = ceil_div(width, column_unit) * column_unit / Columns;
  for (Index i = 0; i < h.count; ++i, at += width + h.depth + 1) {
    const Operand operands = at + width;
    const std::int32_t* starts = matrix.starts + operands[h.depth] * blocks;
    const Index used = ceil_div(width, Columns);
    const bool skips = starts[used] - starts[0] < used * h.depth;
    const Register<T> skipped = skips ? times_zero(registers, operands, h.depth) : Register<T>{};
    for (Index first = 0; first < width; first += Columns, ++starts) {
      Vector<T> sum[Columns][halves];
#pragma GCC unroll 8
      for (int c = 0; c < Columns; ++c) sum[c][0] = skipped.half[0], sum[c][1] = skipped.half[1];
      for (Index k = starts[0], end = starts[1]; k < end; ++k) {
        const Register<T>& x = registers[operands[matrix.rows[k]]];
        const T* weights = matrix.values + k * Columns;
#pragma GCC unroll 8
        for (int c = 0; c < Columns; ++c) sum[c][0] += weights[c] * x.half[0], sum[c][1] += weights[c] * x.half[1];
      }
#pragma GCC unroll 8
      for (int c = 0; c < Columns; ++c)
        if (first + c < width) registers[at[first + c]] = {sum[c][0], sum[c][1]};
    }
  }
}

// Moves `width` values between each of `rows` and the registers; `valid` rows exist, and the last is repeated.
template <Opcode Move, class T>
void move(Register<T>* registers, Operand at, T* const* rows, Index valid, Index width) {
  Index c = 0;
  for (; c + lanes<T> <= width; c += lanes<T>) {
    for (int h = 0; h < halves; ++h) {
      T* const* row = rows + h * lanes<T>;
      Vector<T> v[lanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < lanes<T>; ++i) v[i] = Move == read ? load(row[i] + c) : registers[at[c + i]].half[h];
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < lanes<T>; ++i) {
        if (Move == read) registers[at[c + i]].half[h] = v[i];
        else if (h * lanes<T> + i < valid) store(row[i] + c, Move == write ? v[i] : v[i] + load(row[i] + c));
      }
    }
  }
  for (; c < width; ++c) {
    T* values = reinterpret_cast<T*>(registers + at[c]);
    for (Index r = 0; r < (Move == read ? tile<T> : valid); ++r) {
      if (Move == read) values[r] = rows[r][c];
      else rows[r][c] = Move == write ? values[r] : values[r] + rows[r][c];
    }
  }
}

template <class T>
struct Program {
  Operand code;
  Index length;
  const std::vector<Out<void>>& tensors;
  const std::vector<Index>& depths;
  T* saved;
  Index slots, rows;
  // For each tensor, the tile that may add to it next. Sums then have one order, however many threads there are.
  std::vector<std::atomic<Index>> turns = std::vector<std::atomic<Index>>(tensors.size());
  std::atomic<bool> failed = false;

  T* tensor(Index number) const { return static_cast<T*>(tensors[number].data); }

  void pass_on(const Header& h, Register<T>* registers, Operand at, Index first) const {
    // The next tile's slot is fetched while this tile is computed, unless it would leave the cache before its use.
    const bool fetches = first + tile<T> < rows && slots * sizeof(Register<T>) <= most_fetched_bytes;
    for (Index i = 0; i < h.count; ++i) {
      T* slot = saved + first * slots + at[2 * i + 1] * tile<T>;
      for (Index line = 0; fetches && line < tile<T>; line += 64 / sizeof(T))
        __builtin_prefetch(slot + slots * tile<T> + line, 0, 2);
      if (h.opcode == save) memcpy(slot, registers + at[2 * i], sizeof(Register<T>));
      else memcpy(registers + at[2 * i], slot, sizeof(Register<T>));
    }
  }

  // The tensor is (count, rows, width), or (depth, width) and reached through an index.
  template <Opcode Move>
  void transfer(const Header& h, Register<T>* registers, Operand at, Index first) {
    const Index valid = std::min(tile<T>, rows - first);
    const Index* index = h.index < 0 ? nullptr : static_cast<const Index*>(tensors[h.index].data);
    for (Index outer = 0; outer < h.count; ++outer) {
      T* row[tile<T>];
      for (Index r = 0; r < tile<T>; ++r) {
        const Index own = first + std::min(r, valid - 1);
        if (index && std::uint64_t(index[own]) >= std::uint64_t(depths[h.tensor])) return failed.store(true);
        row[r] = tensor(h.tensor) + (index ? index[own] : outer * rows + own) * h.width;
      }
      move<Move>(registers, at + outer * h.width, row, valid, h.width);
    }
  }

  void run_tile(Index first, Register<T>* registers) {
    for (Operand next = code; next < code + length;) {
      Header h;
      memcpy(&h, next, sizeof h);
      const Operand at = next + sizeof h / sizeof *next;
      next = at + h.length;
      switch (h.opcode) {
        case dot: dots(registers, at, h.count, h.depth); break;
        case shared_dot:
          for (Index i = 0; i < h.count; i += 4) four_dots(registers, at + i * (1 + 2 * h.depth), h.depth);
          break;
        case product: {
          const Compressed<T> matrix(static_cast<const std::int32_t*>(tensors[h.index].data), tensor(h.tensor));
          if (matrix.columns == 1) products<1>(registers, at, h, matrix);
          else products<Compressed<T>::wide>(registers, at, h, matrix);
          break;
        }
        case splat:
          for (Index i = 0; i < h.count; ++i) {
            const Vector<T> value = tensor(h.tensor)[at[2 * i + 1]] - Vector<T>{};
            registers[at[2 * i]] = {value, value};
          }
          break;
        case save:
        case restore: pass_on(h, registers, at, first); break;
        case read: transfer<read>(h, registers, at, first); break;
        case write: transfer<write>(h, registers, at, first); break;
        case accumulate:
          for (Index spins = 0; turns[h.tensor].load(std::memory_order_acquire) != first && !failed;)
            if (++spins > 1 << 14) std::this_thread::yield();
          if (failed) return;
          transfer<accumulate>(h, registers, at, first);
          turns[h.tensor].store(first + tile<T>, std::memory_order_release);
          break;
        default:
          with_primitive<Vector<T>>(Primitive(h.opcode),
                                    [&](auto function, auto inputs) { map(registers, at, h.count, function, inputs); });
      }
    }
  }

  bool run(Index register_count) {
    const Index tiles = ceil_div(rows, tile<T>);
    std::atomic<Index> next = 0;  // tiles start in order, so the one whose turn it is has always started
    parallel_for(std::min<Index>(tiles, 256), tiles * length * 4, [&](Index) {
      if (next >= tiles) return;
      Register<T>* registers = reinterpret_cast<Register<T>*>(scratch<T>(register_count * tile<T>));
      for (Index own; !failed && (own = next++) < tiles;) run_tile(own * tile<T>, registers);
    });
    return !failed;
  }
};

}  // namespace

bool row_program(In<std::int32_t> code, Index length, const std::vector<Out<void>>& tensors,
                 const std::vector<Index>& depths, Array saved, Index slots, Index rows, Index registers) {
  return visit_full(saved, [&](auto* typed) {
    return Program<std::decay_t<decltype(*typed)>>{code, length, tensors, depths, typed, slots, rows}.run(registers);
  });
}

}  // namespace fuseval::cpu
