// Channels-last convolution by Winograd's method. A block of tiles is transformed, multiplied and
// transformed back while it is in the cache.
#include "cpu/linear.h"
#include "cpu/winograd.h"

namespace fuseval::cpu {
namespace {

// Calls body(Y, X) with the transforms of a filter of 1 × k or k × k taps, k = 3, 5 or 7.
template <int Taps = 3, class Body>
void with_transforms(Extent filter, Body body) {
  if constexpr (Taps < 7)
    if (filter[1] != Taps) return with_transforms<Taps + 2>(filter, body);
  if (filter[0] == 1) body(Winograd<1>{}, Winograd<Taps>{});
  else body(Winograd<Taps>{}, Winograd<Taps>{});
}

// A channels-last image, and a tile's corner in it.
struct Window {
  Index sample, top, left;
};

struct Images {
  Index height, width, channels, size;

  bool has(Index y, Index x) const { return 0 <= y && y < height && 0 <= x && x < width; }
  Index at(Window w) const { return ((w.sample * height + w.top) * width + w.left) * channels; }
};

// Writes the transform of one tile: point p goes to `to + p * slot`.
template <class Y, class X, bool Inside>
void spread_tile(float* to, Index slot, const float* x, Images in, Window w) {
  for (Index c = 0; c < in.channels; c += float_lanes) {
    Floats rows[X::points][Y::points], d[X::points], v[8];
    for (int i = 0; i < Y::points; ++i) {
      const Index start = in.at(w) + i * in.width * in.channels + c;
#pragma GCC unroll 8
      for (int j = 0; j < X::points; ++j) {
        // Lanes past the last channel hold the next pixel, which the product never reads.
        const Index at = start + j * in.channels;
        if (Inside) d[j] = load<Floats>(x + at);
        else d[j] = in.has(w.top + i, w.left + j) ? load<Floats>(x + at, in.size - at) : Floats{};
      }
      X::spread(v, d);
#pragma GCC unroll 8
      for (int j = 0; j < X::points; ++j) rows[j][i] = v[j];
    }
    for (int j = 0; j < X::points; ++j) {
      Y::spread(v, rows[j]);
#pragma GCC unroll 8
      for (int i = 0; i < Y::points; ++i) store(to + (i * X::points + j) * slot + c, v[i]);
    }
  }
}

template <class Y, class X>
void gather_tile(float* y, const float* from, Index slot, const float* bias, const float* residual, Images out,
                 Window w) {
  const Index height = std::min<Index>(Y::outputs, out.height - w.top), width = out.width - w.left;
  for (Index c = 0; c < out.channels; c += float_lanes) {
    const Index lanes = out.channels - c;
    const Floats offset = bias ? load<Floats>(bias + c, lanes) : Floats{};
    Floats rows[Y::outputs][X::points], m[Y::points], v[4];
    for (int j = 0; j < X::points; ++j) {
#pragma GCC unroll 8
      for (int i = 0; i < Y::points; ++i) m[i] = load<Floats>(from + (i * X::points + j) * slot + c);
      Y::gather(v, m);
#pragma GCC unroll 8
      for (int i = 0; i < Y::outputs; ++i) rows[i][j] = v[i];
    }
    for (Index i = 0; i < height; ++i) {
      X::gather(v, rows[i]);
#pragma GCC unroll 8
      for (int j = 0; j < X::outputs; ++j) {
        if (j >= width) break;
        const Index at = out.at(w) + (i * out.width + j) * out.channels + c;
        store(y + at, residual ? v[j] + offset + load<Floats>(residual + at, lanes) : v[j] + offset, lanes);
      }
    }
  }
}

}  // namespace

// G g Gᵀ for every filter, in float64, as one packed (inputs, outputs) matrix per point.
void pack_filters(Out<float> out, In<float> weight, Index inputs, Index outputs, Extent filter) {
  with_transforms(filter, [&](auto y, auto x) {
    constexpr int height = y.points - y.outputs + 1, width = x.points - x.outputs + 1;
    const Index matrix = inputs * padded(outputs);
    parallel_for(matrix / strip, matrix * y.points * x.points, [&](Index row) {
      const Index first = row / inputs * strip, input = row % inputs;
      double half[height][x.points][strip] = {};
      for (int a = 0; a < height; ++a) {
        for (int b = 0; b < width; ++b) {
          double g[strip] = {};
          for (Index c = 0; c < std::min(strip, outputs - first); ++c)
            g[c] = weight[(((first + c) * inputs + input) * height + a) * width + b];
          for (int j = 0; j < x.points; ++j)
            for (Index c = 0; c < strip; ++c) half[a][j][c] += x.matrices.filter[j][b] * g[c];
        }
      }
      for (int point = 0; point < y.points * x.points; ++point) {
        double u[strip] = {};
        for (int a = 0; a < height; ++a)
          for (Index c = 0; c < strip; ++c) u[c] += y.matrices.filter[point / x.points][a] * half[a][point % x.points][c];
        std::copy_n(u, strip, out + point * matrix + row * strip);
      }
    });
  });
}

void convolution(Out<float> out, In<float> x, In<float> packed, In<float> bias, In<float> residual, Index samples,
                 Index inputs, Index outputs, Extent image, Extent filter, Extent padding) {
  const Images source{image[0], image[1], inputs, samples * image[0] * image[1] * inputs};
  const Images result{image[0] + 2 * padding[0] - filter[0] + 1, image[1] + 2 * padding[1] - filter[1] + 1, outputs, 0};
  with_transforms(filter, [&](auto along_y, auto along_x) {
    using Y = decltype(along_y);
    using X = decltype(along_x);
    constexpr Index points = Y::points * X::points;
    const Index down = ceil_div(result.height, Y::outputs), across = ceil_div(result.width, X::outputs);
    const Index tiles = samples * down * across, pitch = padded(std::max(inputs, outputs));
    // Filters too large for the cache are streamed, and so shared by more tiles.
    const Index most = points * inputs * outputs > 1 << 18 ? 48 : 24;
    const Index block = ceil_div(ceil_div(tiles, ceil_div(tiles, most)), 6) * 6;
    const Index slot = block * pitch + strip;  // the extra line spreads the slots over the cache's sets
    const auto window = [&](Index tile, Extent shift) {
      return Window{tile / (down * across), tile / across % down * Y::outputs - shift[0],
                    tile % across * X::outputs - shift[1]};
    };
    parallel_blocks(tiles, block, tiles * points * inputs * outputs / 32, [&](Index begin, Index end) {
      float* slots = scratch<float>((points + 1) * slot);
      for (Index tile = begin; tile < end; ++tile) {
        const Window w = window(tile, padding), last = {w.sample, w.top + Y::points - 1, w.left + X::points - 1};
        const bool inside = source.has(w.top, w.left) && source.has(last.top, last.left) &&
                            source.at(last) + padded(inputs) <= source.size;
        const auto spread = inside ? spread_tile<Y, X, true> : spread_tile<Y, X, false>;
        spread(slots + slot + (tile - begin) * pitch, slot, x, source, w);
      }
      // Each product lands in the slot that the one before has freed.
      for (Index p = 0; p < points; ++p)
        multiply(slots + p * slot, pitch, slots + (p + 1) * slot, pitch, packed + p * inputs * padded(outputs), nullptr,
                 end - begin, inputs, padded(outputs));
      for (Index tile = begin; tile < end; ++tile)
        gather_tile<Y, X>(out, slots + (tile - begin) * pitch, slot, bias, residual, result, window(tile, {0, 0}));
    });
  });
}

}  // namespace fuseval::cpu
