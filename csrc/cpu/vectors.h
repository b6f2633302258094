// SIMD vectors for the instruction set that this module is built for.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/array.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
// For a loop that takes its body as a lambda. Left to itself, GCC calls a long one, and loads its constants each time.
#define HOT_LOOP __attribute__((noinline, flatten))

namespace fuseval::cpu {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

template <class T, int Bytes = vector_bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T>
using Vector = typename VectorOf<T>::type;
template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
using Integers = decltype(V{} < V{});  // signed, and as wide as the lanes of V
template <class T>
constexpr Index lanes = vector_bytes / sizeof(T);

using Floats = Vector<float>;
using Doubles = Vector<double>;

// The first `bytes` of a vector; the rest is loaded as zeros.
#if defined(__AVX512F__)
inline Floats load_some(const void* from, int bytes) { return _mm512_maskz_loadu_ps((1 << bytes / 4) - 1, from); }
inline void store_some(void* to, Floats v, int bytes) { _mm512_mask_storeu_ps(to, (1 << bytes / 4) - 1, v); }
#elif defined(__AVX2__)
inline __m256i mask_of(int bytes) { return bit_cast<__m256i>(Vector<int>{0, 4, 8, 12, 16, 20, 24, 28} < bytes); }
inline Floats load_some(const void* from, int bytes) { return _mm256_maskload_ps((const float*)from, mask_of(bytes)); }
inline void store_some(void* to, Floats v, int bytes) { _mm256_maskstore_ps((float*)to, mask_of(bytes), v); }
#else  // inlined, these would keep the caller's vectors out of the registers
[[gnu::noinline]] inline Floats load_some(const void* from, int bytes) {
  Floats v = {};
  return memcpy(&v, from, bytes), v;
}
[[gnu::noinline]] inline void store_some(void* to, Floats v, int bytes) { memcpy(to, &v, bytes); }
#endif

// Loads and stores take the first `count` lanes, if there are fewer than a vector holds.
template <class T>
ALWAYS_INLINE Vector<T> load(const T* from, Index count = lanes<T>) {
  if (count < lanes<T>) return bit_cast<Vector<T>>(load_some(from, count * sizeof(T)));
  Vector<T> v;
  return memcpy(&v, from, sizeof v), v;
}

template <class T>
ALWAYS_INLINE void store(T* to, Vector<T> v, Index count = lanes<T>) {
  if (count < lanes<T>) store_some(to, bit_cast<Floats>(v), count * sizeof(T));
  else memcpy(to, &v, sizeof v);
}

inline Doubles widened(const double* from) { return load(from); }

inline Doubles widened(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));  // GCC would convert in halves
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  return Doubles{from[0], from[1]};
#endif
}

template <class T>
inline Vector<T> lane_numbers() {
  constexpr T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

// Combines the lanes pairwise, halving the vector each time.
template <class V, class Combine>
ALWAYS_INLINE Lane<V> fold(V v, Combine combine) {
  if constexpr (sizeof v == 2 * sizeof v[0]) {
    return combine(v[0], v[1]);
  } else {
    typename VectorOf<Lane<V>, sizeof v / 2>::type halves[2];
    memcpy(halves, &v, sizeof v);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
ALWAYS_INLINE Lane<V> total(V v) { return fold(v, [](auto a, auto b) { return a + b; }); }
template <class V>
ALWAYS_INLINE Lane<V> highest(V v) { return fold(v, [](auto a, auto b) { return a > b ? a : b; }); }

// The larger and the smaller of x and a limit. NaN stays NaN. GCC makes two instructions of `?:` with a constant.
#if defined(__AVX512F__)
inline Floats at_least(Floats x, float limit) { return _mm512_maskz_max_ps(0xffff, limit - Floats{}, x); }
inline Floats at_most(Floats x, float limit) { return _mm512_maskz_min_ps(0xffff, limit - Floats{}, x); }
#elif defined(__AVX2__)
inline Floats at_least(Floats x, float limit) { return _mm256_max_ps(limit - Floats{}, x); }
inline Floats at_most(Floats x, float limit) { return _mm256_min_ps(limit - Floats{}, x); }
#else
inline Floats at_least(Floats x, float limit) { return x < limit ? limit - Floats{} : x; }
inline Floats at_most(Floats x, float limit) { return x > limit ? limit - Floats{} : x; }
#endif

inline Floats magnitude(Floats x) { return bit_cast<Floats>(bit_cast<Vector<int>>(x) & 0x7fffffff); }
using fuseval::magnitude;

template <class V>
inline V square_root(V v) {
#pragma omp simd
  for (Index lane = 0; lane < lanes<Lane<V>>; ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
}

// Lane i of the result is lane order[i] of v.
template <class V>
ALWAYS_INLINE V permuted(V v, Integers<V> order) {
#ifdef __clang__
  V out;
  for (Index lane = 0; lane < lanes<Lane<V>>; ++lane) out[lane] = v[order[lane]];
  return out;
#else
  return __builtin_shuffle(v, order);
#endif
}

// Lane i of the result is lane Order::of(i) of a and b, one after the other.
template <class Order, class V, std::size_t... I>
ALWAYS_INLINE V shuffled(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::of(I)...);
#else
  return __builtin_shuffle(a, b, Integers<V>{Order::of(I)...});
#endif
}

// Takes `Run` lanes from each of two vectors in turn, from the first or the second half of each block of lanes.
template <int Lanes, int Block, int Run, int Half>
struct Interleaved {
  static constexpr int of(int i) {
    const int turn = i % Block / Run;
    return i / Block * Block + Half * Block / 2 + turn / 2 * Run + i % Run + turn % 2 * Lanes;
  }
};

// One round of a transposition, in each group of `Block` vectors.
template <int Block, int Run, class V, int N>
ALWAYS_INLINE void interleave(V (&v)[N]) {
  constexpr auto all = std::make_index_sequence<N>();
  V next[N];
#pragma GCC unroll 8
  for (int pair = 0; pair < N / 2; ++pair) {
    const int group = pair / (Block / 2) * Block, i = pair % (Block / 2);
    const int to = group + i / Run * 2 * Run + i % Run;
    next[to] = shuffled<Interleaved<N, Block, Run, 0>>(v[group + i], v[group + i + Block / 2], all);
    next[to + Run] = shuffled<Interleaved<N, Block, Run, 1>>(v[group + i], v[group + i + Block / 2], all);
  }
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) v[i] = next[i];
}

// AVX2 interleaves only within the halves of a vector in one instruction, so there the halves change places last.
template <class V, int N>
ALWAYS_INLINE void transpose(V (&v)[N]) {
  constexpr int block = sizeof(V) == 32 ? N / 2 : N;
#pragma GCC unroll 4
  for (int round = 1; round < block; round *= 2) interleave<block, 1>(v);
  if constexpr (block < N) interleave<N, block>(v);
}

}  // namespace fuseval::cpu
