// One warp per task. Its lanes are merged by shuffles in a fixed order, so every run gives the same bits.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/kernels.h"

namespace fuseval::cuda {

constexpr int warp = 32, warps_per_block = 4;

__device__ inline Index task_index() { return Index(blockIdx.x) * warps_per_block + threadIdx.x / warp; }
__device__ inline int lane_index() { return threadIdx.x % warp; }
__device__ inline double from_lane_above(double value, int distance) {
  return __shfl_down_sync(0xffffffff, value, distance);
}

template <class Kernel, class... Arguments>
void launch(Kernel kernel, Index tasks, std::uintptr_t stream, Arguments... arguments) {
  if (tasks == 0) return;
  const auto blocks = unsigned(ceil_div(tasks, warps_per_block));
#ifdef __CUDACC__
  kernel<<<blocks, warp * warps_per_block, 0, reinterpret_cast<cudaStream_t>(stream)>>>(arguments...);
#else  // the tests run this source on the host
  launch_on_host(kernel, blocks, warp * warps_per_block, arguments...);
#endif
  if (const cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace fuseval::cuda
