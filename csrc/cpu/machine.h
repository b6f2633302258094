// Threads and SIMD vectors for the instruction set that this module is built for.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/kernels.h"

namespace fuseval::cpu {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

typedef float Floats __attribute__((vector_size(vector_bytes)));
typedef double Doubles __attribute__((vector_size(vector_bytes)));
typedef std::int32_t Integers __attribute__((vector_size(vector_bytes)));
typedef std::uint32_t Bits __attribute__((vector_size(vector_bytes)));
constexpr Index float_lanes = vector_bytes / 4, double_lanes = vector_bytes / 8;

// Loads and stores take the first `count` lanes, if there are fewer than a vector holds.
template <class V, class T>
inline V load(const T* from, Index count = sizeof(V) / sizeof(T)) {
  V v;
  if (count * sizeof(T) >= sizeof v) return memcpy(&v, from, sizeof v), v;
  T some[sizeof v / sizeof(T)] = {};
  std::copy_n(from, count, some);
  return memcpy(&v, some, sizeof v), v;
}

inline void store(float* to, Floats v, Index count = float_lanes) {
  if (count >= float_lanes) return (void)memcpy(to, &v, sizeof v);
  float some[float_lanes];
  memcpy(some, &v, sizeof v);
  std::copy_n(some, count, to);
}

inline Doubles widened(const double* from) { return load<Doubles>(from); }

inline Doubles widened(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));  // GCC would convert in halves
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  return Doubles{from[0], from[1]};
#endif
}

inline Doubles lane_numbers() {
  constexpr double numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
  return load<Doubles>(numbers);
}

// Combines the lanes pairwise, halving the vector each time.
template <int Bytes = vector_bytes, class V, class Combine>
inline double fold(V v, Combine combine) {
  if constexpr (Bytes == 16) {
    return combine(v[0], v[1]);
  } else {
    typedef double Half __attribute__((vector_size(Bytes / 2)));
    Half halves[2];
    memcpy(halves, &v, Bytes);
    return fold<Bytes / 2>(combine(halves[0], halves[1]), combine);
  }
}

inline double total(Doubles v) { return fold(v, [](auto a, auto b) { return a + b; }); }
inline double highest(Doubles v) { return fold(v, [](auto a, auto b) { return a > b ? a : b; }); }

template <class V>
inline V square_root(V v) {
#pragma omp simd
  for (std::size_t lane = 0; lane < sizeof v / sizeof v[0]; ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
}

// Converts `count` values, from index `first` on, to float64.
inline void widen(double* to, Array from, Index first, Index count) {
  from.visit([&](auto* values) {
    for (Index i = 0; i < count; ++i) to[i] = values[first + i];
  });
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

// Memory aligned to a cache line, valid until this thread asks for the same T again.
template <class T>
inline T* scratch(Index count) {
  thread_local std::vector<T> memory;
  if (Index(memory.size()) < count + 16) memory.resize(count + 16);
  return memory.data() + -std::uintptr_t(memory.data()) % 64 / sizeof(T);
}

}  // namespace fuseval::cpu
