// Threads and working memory.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vectors.h"

namespace fuseval::cpu {

// Converts `count` values, from index `first` on, to float64.
inline void widen(double* to, Array from, Index first, Index count) {
  from.visit([&](auto* values) {
    for (Index i = 0; i < count; ++i) to[i] = values[first + i];
  });
}

// As `Array::visit`, for an array that is float32 or float64.
template <class Body>
inline auto visit_full(Array array, Body body) {
  return array.type == Type::float64 ? body(static_cast<double*>(array.data)) : body(static_cast<float*>(array.data));
}

// The type in which elementwise arithmetic on T is done.
template <class T>
using Arithmetic = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Runs task(0..tasks), on torch's threads if `work` (about one unit per value touched) repays waking them.
// Kernels cut their tasks by shape alone and merge them in order, so the thread count changes no bit.
template <class Task>
inline void parallel_for(Index tasks, [[maybe_unused]] Index work, Task task) {
#ifdef _OPENMP
  if (tasks > 1 && work >= 1 << 16) {
#pragma omp parallel for schedule(static)
    for (Index i = 0; i < tasks; ++i) task(i);
    return;
  }
#endif
  for (Index i = 0; i < tasks; ++i) task(i);
}

// Runs body(begin, end) over [0, size) in blocks.
template <class Body>
inline void parallel_blocks(Index size, Index block, Index work, Body body) {
  parallel_for(ceil_div(size, block), work, [&](Index i) { body(i * block, std::min(size, (i + 1) * block)); });
}

// Memory aligned to a cache line, valid until this thread asks for the same T and Owner again.
template <class T, class Owner = void>
inline T* scratch(Index count) {
  thread_local std::vector<T> memory;
  if (Index(memory.size()) < count + 16) memory.resize(count + 16);
  return memory.data() + -std::uintptr_t(memory.data()) % 64 / sizeof(T);
}

}  // namespace fuseval::cpu
