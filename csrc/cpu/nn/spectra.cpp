// Some modes of the real Fourier transform of many planes, and the inverse, as matrix products.
// Each lane holds a plane, so no count of modes wastes any. ops/nn/spectra.py describes the tables.
#include "cpu/nn/linear.h"

namespace fuseval::cpu {
namespace {

constexpr Index width = lanes<float>;
constexpr Index band = 4;  // rows of the planes that are in the first cache together

// Points, each with a value for `strip` planes. The transform along an axis takes (lines, length) of them, and gives
// (2, frequencies, lines): real parts, and then imaginary ones. Its inverse takes (lines, 2, frequencies).
struct Waves {
  const float* table;
  Index length, frequencies;

  Index cosines() const { return length / 2 + 1; }

  // A cosine meets the sum of a point and its mirror image, and a sine their difference. That halves the products.
  void mirror(float* line, Index step, Index count) const {
    for (Index i = 1; i < length - i; ++i) {
      float *a = line + i * step, *b = line + (length - i) * step;
      for (Index c = 0; c < count; c += width) {
        const Floats first = load(a + c), second = load(b + c);
        store(a + c, first + second);
        store(b + c, first - second);
      }
    }
  }

  // It overwrites `points`. The rows of `out` lie `pitch` apart.
  void forward(float* out, Index pitch, float* points, Index lines) const {
    for (Index line = 0; line < lines; ++line) mirror(points + line * length * strip, strip, strip);
    for (const bool sines : {false, true}) {
      const Index first = sines ? cosines() : 0, depth = sines ? length - first : cosines();
      const Strips<float> right = {points + first * strip, strip, length * strip};
      multiply<float>(out + sines * frequencies * pitch, pitch, {table + first, length}, right, nullptr, frequencies,
                      depth, lines * strip);
    }
  }

  // It gives (length, lines). The table is transposed.
  void inverse(float* out, const float* parts, Index lines) const {
    const Index pitch = lines * strip;
    for (const bool sines : {false, true}) {
      const Index first = sines ? cosines() : 0, rows = sines ? length - first : cosines();
      const Strips<float> right = {parts + sines * frequencies * strip, strip, 2 * frequencies * strip};
      multiply<float>(out + first * pitch, pitch, {table + first * frequencies, frequencies}, right, nullptr, rows,
                      frequencies, pitch);
    }
    mirror(out, pitch, pitch);
  }
};

// Moves a row of `valid` planes, which lie `area` apart, to points that lie `step` apart; or back.
template <bool Reads, class Plane>
void move_row(float* points, Index step, Plane* row, Index length, Index area, Index valid) {
  for (Index first = 0; first < strip; first += width) {
    for (Index c = 0; c < length; c += width) {
      Floats v[width];
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) {
        if (Reads) v[i] = load(row + std::min(first + i, valid - 1) * area + c, length - c);
        else v[i] = load(points + std::min(c + i, length - 1) * step + first);
      }
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) {
        if constexpr (Reads) {
          if (c + i < length) store(points + (c + i) * step + first, v[i]);
        } else {
          if (first + i < valid) store(row + (first + i) * area + c, v[i], length - c);
        }
      }
    }
  }
}

// A share of the planes, and its working memory.
struct Share {
  Waves down, across;
  Index first, valid;
  float *points, *lines, *parts;  // a band; all rows, transformed across; and those transformed down
};

template <class Body>
void for_each_share(std::array<In<float>, 2> tables, Axes sizes, Index planes, Body body) {
  const Waves down = {tables[0], sizes[0], sizes[1]}, across = {tables[1], sizes[2], sizes[3]};
  const Index in_band = band * across.length * strip, per_row = 2 * across.frequencies * strip;
  parallel_blocks(planes, strip, planes * down.length * across.length, [&](Index begin, Index end) {
    float* points = scratch<float>(in_band + (down.length + 2 * down.frequencies) * per_row);
    body(Share{down, across, begin, end - begin, points, points + in_band, points + in_band + down.length * per_row});
  });
}

}  // namespace

void to_modes(Out<float> out, In<float> x, std::array<In<float>, 2> tables, Axes sizes, In<Index> rows, Index count,
              Index planes) {
  for_each_share(tables, sizes, planes, [&](const Share& share) {
    const auto& [down, across, first, valid, points, lines, parts] = share;
    const Index area = down.length * across.length, columns = across.frequencies;
    for (Index top = 0; top < down.length; top += band) {
      const Index height = std::min(band, down.length - top);
      for (Index r = 0; r < height; ++r) {
        const float* row = x + first * area + (top + r) * across.length;
        move_row<true>(points + r * across.length * strip, strip, row, across.length, area, valid);
      }
      across.forward(lines + top * strip, down.length * strip, points, height);
    }
    down.forward(parts, 2 * columns * strip, lines, 2 * columns);

    // A mode is `even + sign i odd`, both of which are complex.
    const Index imaginary = columns * strip;
    for (Index r = 0; r < count; ++r) {
      const float sign = rows[2 * r + 1];
      for (Index c = 0; c < columns; ++c) {
        const float* even = parts + 2 * rows[2 * r] * imaginary + c * strip;
        const float* odd = even + 2 * down.frequencies * imaginary;
        float* to = out + 2 * ((r * columns + c) * planes + first);
#pragma omp simd
        for (Index p = 0; p < valid; ++p) {
          to[2 * p] = even[p] - sign * odd[imaginary + p];
          to[2 * p + 1] = even[imaginary + p] + sign * odd[p];
        }
      }
    }
  });
}

void from_modes(Out<float> out, In<float> modes, std::array<In<float>, 2> tables, Axes sizes, In<Index> rows,
                Index count, Index planes) {
  for_each_share(tables, sizes, planes, [&](const Share& share) {
    const auto& [down, across, first, valid, points, lines, parts] = share;
    const Index area = down.length * across.length, columns = across.frequencies;
    const Index imaginary = 2 * columns * down.frequencies * strip;
    std::fill_n(parts, 2 * imaginary, 0);
    for (Index r = 0; r < count; ++r) {
      const float sign = rows[2 * r + 1];
      for (Index c = 0; c < columns; ++c) {
        float* even = parts + (2 * c * down.frequencies + rows[2 * r]) * strip;
        float* odd = even + down.frequencies * strip;
        const float* from = modes + 2 * ((r * columns + c) * planes + first);
        for (Index half = 2; half < 4 && first + 2 * strip <= planes; ++half)
          __builtin_prefetch(from + half * strip, 0, 2);  // for the next share
#pragma omp simd
        for (Index p = 0; p < valid; ++p) {
          even[p] += from[2 * p];
          even[imaginary + p] += from[2 * p + 1];
          odd[p] += sign * from[2 * p + 1];
          odd[imaginary + p] -= sign * from[2 * p];
        }
      }
    }

    down.inverse(lines, parts, 2 * columns);
    for (Index top = 0; top < down.length; top += band) {
      const Index height = std::min(band, down.length - top);
      across.inverse(points, lines + top * 2 * columns * strip, height);
      for (Index r = 0; r < height; ++r) {
        float* row = out + first * area + (top + r) * across.length;
        move_row<false>(points + r * strip, height * strip, row, across.length, area, valid);
      }
    }
  });
}

}  // namespace fuseval::cpu
