// A tensor as the kernels see it: an address and an element type. Python has checked the rest.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SHARED __host__ __device__ inline
#else
#define SHARED inline
#endif

namespace fuseval {

using Index = std::int64_t;

template <class To, class From>
SHARED To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The 16-bit types convert without branches, so that loops over them vectorise.
struct Half {
  std::uint16_t bits;

  SHARED Half(float value) {
    const auto all = bit_cast<std::uint32_t>(value), size = all & 0x7fffffff;
    const auto normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const auto tiny = bit_cast<std::uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const auto huge = size > 0x7f800000 ? 0x7e00u : 0x7c00u;
    bits = (all >> 16 & 0x8000) | (size >= 0x47800000 ? huge : size < 0x38800000 ? tiny : normal);
  }

  SHARED operator float() const {
    const std::uint32_t size = bits & 0x7fffu;
    const auto normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    const auto tiny = bit_cast<std::uint32_t>(float(int(size)) * 0x1p-24f);
    const std::uint32_t is_tiny = -std::uint32_t(size < 0x400);
    return bit_cast<float>((bits & 0x8000u) << 16 | (tiny & is_tiny) | (normal & ~is_tiny));
  }
};

struct BFloat {
  std::uint16_t bits;

  SHARED BFloat(float value) {
    const auto all = bit_cast<std::uint32_t>(value);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }

  SHARED operator float() const { return bit_cast<float>(std::uint32_t(bits) << 16); }
};

enum class Type { float32, float64, float16, bfloat16 };

// A contiguous floating-point tensor of any of the four types.
struct Array {
  void* data;
  Type type;

  // Calls `body` with a typed pointer.
  template <class Body>
  SHARED auto visit(Body body) const {
    switch (type) {
      case Type::float32: return body(static_cast<float*>(data));
      case Type::float64: return body(static_cast<double*>(data));
      case Type::float16: return body(static_cast<Half*>(data));
      default: return body(static_cast<BFloat*>(data));
    }
  }

  SHARED double operator[](Index i) const {
    return visit([i](auto* values) { return double(values[i]); });
  }
};

// A contiguous tensor of a known type; null for an argument that was left out.
template <class T>
struct Pointer {
  T* data;
  SHARED operator T*() const { return data; }
};

template <class T>
using In = Pointer<const T>;
template <class T>
using Out = Pointer<T>;

SHARED Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// These two take scalars and SIMD vectors alike.
template <class V>
SHARED V larger(V a, V b) { return a > b ? a : b; }
template <class V>
SHARED V magnitude(V a) { return larger(a, -a); }

}  // namespace fuseval
