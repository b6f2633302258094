// Runs a list of instructions over tiles of rows. A register holds one value for each row of the tile, so
// every instruction is pure vector arithmetic, whatever the shapes were, and stays in the cache.
// ops/nn/row_program.py describes the instructions.
#include <atomic>
#include <thread>

#include "cpu/nn/linear.h"
#include "cpu/nn/primitives.h"

namespace fuseval::cpu {
namespace {

enum Opcode { dot = int(Primitive::count), product, splat, read, write, accumulate, save, restore };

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
void map(Register<T>* registers, Operand at, Index count, Function function, std::index_sequence<Input...>) {
  for (Index i = 0; i < count; ++i, at += 1 + sizeof...(Input)) {
    Register<T> result;
    for (int h = 0; h < halves; ++h) result.half[h] = function(registers[at[1 + Input]].half[h]...);
    registers[at[0]] = result;
  }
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
void products(Register<T>* registers, Operand at, Index count, Index depth, Index width, const T* packed, Blocks& blocks) {
  constexpr int columns = Blocks::columns;
  if (blocks.ends.empty()) blocks.index(packed, depth, width);
  for (Index i = 0; i < count; ++i, at += width + depth) {
    const std::int32_t* k = blocks.rows.data();
    for (Index first = 0; first < width; first += columns) {
      const T* block = packed + Blocks::offset(first, depth);
      Vector<T> sum[columns][halves] = {};
      for (const auto* end = blocks.rows.data() + blocks.ends[first / columns]; k < end; ++k) {
        const Register<T>& x = registers[at[width + *k]];
        const T* weights = block + *k * strip;
#pragma GCC unroll 8
        for (int c = 0; c < columns; ++c) sum[c][0] += weights[c] * x.half[0], sum[c][1] += weights[c] * x.half[1];
      }
#pragma GCC unroll 8
      for (int c = 0; c < columns; ++c)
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
    for (Index i = 0; i < h.count; ++i) {
      T* slot = saved + first * slots + at[2 * i + 1] * tile<T>;
      if (first + tile<T> < rows)  // the next tile's slot, on its way while this tile is computed
        for (Index line = 0; line < tile<T>; line += 64 / sizeof(T))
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

  void run_tile(Index first, Register<T>* registers, std::vector<Blocks>& blocks) {
    for (Operand next = code; next < code + length;) {
      Header h;
      memcpy(&h, next, sizeof h);
      const Operand at = next + sizeof h / sizeof *next;
      next = at + h.length;
      switch (h.opcode) {
        case dot: dots(registers, at, h.count, h.depth); break;
        case product: products(registers, at, h.count, h.depth, h.width, tensor(h.tensor), blocks[h.tensor]); break;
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
      std::vector<Blocks> blocks(tensors.size());
      for (Index own; !failed && (own = next++) < tiles;) run_tile(own * tile<T>, registers, blocks);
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
