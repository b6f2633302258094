// The pointwise work and the reductions that follow a layer, done while the layer's rows are still in the cache.
// ops/nn/epilogue.py describes the code.
#include "cpu/machine.h"
#include "cpu/nn/primitives.h"

namespace fuseval::cpu {
namespace {

constexpr Index most_registers = 48, block_values = 1024, most_rows = 32, width = lanes<float>;
constexpr Index sum = Index(Primitive::count);  // and the maximum is the opcode after it

struct Instruction {
  Index opcode, wide, result, inputs[3];
};

// Some rows of channels. If `step` is 0 each row has one value, which fills a vector.
struct Register {
  float* data;
  Index pitch, step;

  float* at(Index row, Index channel) const { return data + row * pitch + channel * step; }
};

struct Operand {
  Index repeat, period, wide;

  // What meets `count` rows, from `first` on and `step` apart. Unless that is evenly spaced, it is copied to `room`.
  Register rows(const float* data, float* room, Index channels, Index first, Index count, Index step) const {
    const Index run = repeat == 1 ? first : first / repeat;
    Index own = run < period ? run : run % period, within = first - run * repeat;
    const bool even = (count - 1) * step < (repeat == 1 ? period - own : repeat - within);
    if (wide && even) return {const_cast<float*>(data) + own * channels, repeat == 1 ? step * channels : 0, 1};
    const Register to = {room, wide ? channels : even && repeat > 1 ? 0 : width, wide};
    for (Index r = 0; r < (to.pitch ? count : 1); ++r) {
      if (wide) std::copy_n(data + own * channels, channels, to.at(r, 0));
      else store(to.at(r, 0), data[own] - Floats{});
      for (within += step; within >= repeat; within -= repeat) own = own + 1 < period ? own + 1 : 0;
    }
    return to;
  }
};

template <class Function, std::size_t... I>
HOT_LOOP void map(Register to, const Register* all, const Index* inputs, Index rows, Index channels,
                  Function function, std::index_sequence<I...>) {
  const Register from[] = {all[inputs[I]]...};
  if (to.step && to.pitch == channels && ((from[I].pitch == channels * from[I].step) && ...)) {
    channels *= rows;
    rows = 1;
  }
  const Index whole = channels / width * width, rest = channels - whole;
  for (Index r = 0; r < rows; ++r) {
#pragma GCC unroll 2
    for (Index c = 0; c < whole; c += width) store(to.at(r, c), function(load(from[I].at(r, c))...));
    if (rest) store(to.at(r, whole), function(load(from[I].at(r, whole), rest)...), rest);
  }
}

template <class Combine>
ALWAYS_INLINE void reduce(Register to, Register from, Index rows, Index channels, float neutral, Combine combine) {
  const Index whole = channels / width * width, rest = channels - whole;
  const Floats start = Floats{} + neutral;
  for (Index r = 0; r < rows; ++r) {
    Floats all = start;
    if (rest) all = lane_numbers<float>() < float(rest) ? load(from.at(r, whole), rest) : start;
    // Summing in runs keeps the rounding error of a long row near that of torch's pairwise sum.
    for (Index first = 0; first < whole; first += 32 * width) {
      Floats run = start;
      for (Index c = first; c < std::min(whole, first + 32 * width); c += width) run = combine(run, load(from.at(r, c)));
      all = combine(all, run);
    }
    store(to.at(r, 0), fold(all, combine) - Floats{});
  }
}

}  // namespace

void finish(const Epilogue& epilogue, float* out, Index channels, Index first, Index count, Index step) {
  const Index* code = epilogue.first;
  if (!code) return;
  const Index operands = code[0], constants = code[1], temporaries = code[2], length = code[3];
  const auto* operand = reinterpret_cast<const Operand*>(code + 4);
  const auto* constant = reinterpret_cast<const double*>(operand + operands);
  const auto* instructions = reinterpret_cast<const Instruction*>(constant + constants);
  const Index first_constant = 1 + operands, first_temporary = first_constant + constants;

  const Index block = std::clamp<Index>(block_values / channels, 1, most_rows);
  const Index room = ceil_div(block * channels, width) * width + block * width;
  float* memory = scratch<float, Register>((first_temporary + temporaries) * room);
  Register registers[most_registers];
  for (Index i = 0; i < constants; ++i) {
    registers[first_constant + i] = {memory + (first_constant + i) * room, 0, 0};
    store(registers[first_constant + i].data, float(constant[i]) - Floats{});
  }

  for (Index rows; count > 0; first += rows * step, count -= rows) {
    rows = std::min(count, block);
    registers[0] = {out + first * channels, step * channels, 1};
    for (Index i = 0; i < operands; ++i)
      registers[1 + i] = operand[i].rows(epilogue.second[i], memory + (1 + i) * room, channels, first, rows, step);
    for (const Instruction* next = instructions; next < instructions + length; ++next) {
      const Register temporary = {memory + next->result * room, next->wide ? channels : width, next->wide};
      const Register to = next->result ? temporary : registers[0];
      if (next->opcode == sum) {
        reduce(to, registers[next->inputs[0]], rows, channels, 0, [](auto a, auto b) { return a + b; });
      } else if (next->opcode > sum) {
        const auto greatest = [](auto a, auto b) { return (a < b) | (b != b) ? b : a; };
        reduce(to, registers[next->inputs[0]], rows, channels, -HUGE_VALF, greatest);
      } else {
        with_primitive<Floats>(Primitive(next->opcode), [&](auto function, auto inputs) {
          map(to, registers, next->inputs, rows, next->wide ? channels : width, function, inputs);
        });
      }
      registers[next->result] = to;
    }
  }
}

void pointwise(Out<float> out, const Epilogue& epilogue, Index rows, Index channels) {
  parallel_blocks(rows, ceil_div(8 * block_values, channels), rows * channels,
                  [&](Index begin, Index end) { finish(epilogue, out, channels, begin, end - begin); });
}

}  // namespace fuseval::cpu
