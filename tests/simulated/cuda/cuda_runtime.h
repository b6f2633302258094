// As much of CUDA as the kernels use, on the host. A warp's lanes are coroutines that take turns at each shuffle.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <functional>
#include <stdexcept>
#include <vector>

#define __global__
#define __device__

using cudaStream_t = void*;
using cudaError_t = int;
inline cudaError_t cudaGetLastError() { return 0; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

// The type needs a name, or each source file gets variables of its own.
struct uint3 {
  unsigned x;
};
inline uint3 blockIdx, threadIdx;

namespace shim {

constexpr unsigned lanes = 32;
inline ucontext_t scheduler, contexts[lanes];
inline bool finished[lanes];
inline double offered[lanes];
inline std::function<void()> body;

inline void wait_for_the_warp() { swapcontext(&contexts[threadIdx.x % lanes], &scheduler); }

inline void run_lane() {
  body();
  finished[threadIdx.x % lanes] = true;
}

inline void run_warp(unsigned first) {
  constexpr std::size_t stack = 64 << 10;
  static std::vector<char> stacks(lanes * stack);
  for (unsigned lane = 0; lane < lanes; ++lane) {
    getcontext(&contexts[lane]);
    contexts[lane].uc_stack = {.ss_sp = &stacks[lane * stack], .ss_size = stack};
    contexts[lane].uc_link = &scheduler;
    makecontext(&contexts[lane], run_lane, 0);
    finished[lane] = false;
  }
  for (unsigned running = lanes; running;) {
    running = 0;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      threadIdx.x = first + lane;
      if (!finished[lane]) swapcontext(&scheduler, &contexts[lane]);
      running += !finished[lane];
    }
    // On a GPU, a shuffle that some lanes of its mask never reach is undefined.
    if (running % lanes) throw std::logic_error("some lanes of a warp left before a shuffle");
  }
}

}  // namespace shim

inline double __shfl_down_sync(unsigned, double value, unsigned distance) {
  const unsigned lane = threadIdx.x % shim::lanes;
  shim::offered[lane] = value;
  shim::wait_for_the_warp();
  if (lane + distance < shim::lanes) value = shim::offered[lane + distance];
  shim::wait_for_the_warp();
  return value;
}

template <class Kernel, class... Arguments>
void launch_on_host(Kernel kernel, unsigned blocks, unsigned threads, Arguments... arguments) {
  shim::body = [&] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (unsigned first = 0; first < threads; first += shim::lanes) shim::run_warp(first);
}
