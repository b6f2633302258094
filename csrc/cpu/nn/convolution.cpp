// Channels-last convolution. A block of tiles is gathered, multiplied and written back while it is in the cache.
// Along the last two axes the taps may go through Winograd's transform; all other taps count as further channels.
#include "cpu/nn/axis.h"
#include "cpu/nn/linear.h"
#include "cpu/nn/winograd.h"

namespace fuseval::cpu {
namespace {

// Calls body(Y, X) with the transforms of a filter of 1 × k or k × k taps, k = 1, 3, 5 or 7.
template <int Taps = 1, class Body>
void with_transforms(Extent filter, Body body) {
  if constexpr (Taps < 7)
    if (filter[1] != Taps) return with_transforms<Taps + 2>(filter, body);
  if (filter[0] == 1) body(Winograd<1>{}, Winograd<Taps>{});
  else body(Winograd<Taps>{}, Winograd<Taps>{});
}

struct Tile {
  Index sample, plane, top, left;
};

// Writes the transform of a tile's pixels: point p goes to `to + p * slot`.
template <class Y, class X>
void spread_tile(float* to, Index slot, const float* (&pixels)[Y::points][X::points], Index channels) {
  for (Index c = 0; c < channels; c += lanes<float>) {
    Floats rows[X::points][Y::points], d[X::points], v[8];
    for (int i = 0; i < Y::points; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < X::points; ++j) d[j] = load(pixels[i][j] + c, channels - c);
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

// The reverse: writes `count` results, which lie `steps` floats apart.
template <class Y, class X>
void gather_tile(float* to, Extent count, Extent steps, const float* from, Index slot, const float* bias,
                 Index channels) {
  for (Index c = 0; c < channels; c += lanes<float>) {
    const Floats offset = bias ? load(bias + c, channels - c) : Floats{};
    Floats rows[Y::outputs][X::points], m[Y::points], v[4];
    for (int j = 0; j < X::points; ++j) {
#pragma GCC unroll 8
      for (int i = 0; i < Y::points; ++i) m[i] = load(from + (i * X::points + j) * slot + c);
      Y::gather(v, m);
#pragma GCC unroll 8
      for (int i = 0; i < Y::outputs; ++i) rows[i][j] = v[i];
    }
    for (Index i = 0; i < count[0]; ++i) {
      X::gather(v, rows[i]);
#pragma GCC unroll 8
      for (int j = 0; j < X::outputs; ++j)
        if (j < count[1]) store(to + i * steps[0] + j * steps[1] + c, v[j] + offset, channels - c);
    }
  }
}

template <class Y, class X>
struct Convolution {
  static constexpr Index points = Y::points * X::points;
  Axis z, y, x;
  Index inputs, outputs;
  std::vector<float> zeros = std::vector<float>(inputs);

  Index depth() const { return z.taps * y.taps / Y::taps * x.taps / X::taps * inputs; }

  // Where the input's row starts; negative for a row of zeros.
  Index line(Index sample, Index plane, Index row) const {
    return (plane | row) < 0 ? -1 : ((sample * z.size + plane) * y.size + row) * x.size * inputs;
  }

  // With no transform, taps that lie side by side in the image are copied together.
  void copy(float* to, const float* image, Tile tile) const {
    const Index* columns = x.sources + tile.left * x.stride;
    for (Index c = 0, run; c < x.taps; c += run) {
      const Index column = columns[c * x.dilation];
      for (run = 1; c + run < x.taps && columns[(c + run) * x.dilation] == (column < 0 ? -1 : column + run);) ++run;
      float* next = to + c * inputs;
      for (Index a = 0, size = run * inputs, step = x.taps * inputs; a < z.taps; ++a) {
        const Index plane = z.source(tile.plane, a), *rows = y.sources + tile.top * y.stride;
        for (Index b = 0; b < y.taps; ++b, next += step) {
          const Index start = column < 0 ? -1 : line(tile.sample, plane, rows[b * y.dilation]);
          for (Index i = 0; i < size; i += lanes<float>)
            store(next + i, start < 0 ? Floats{} : load(image + start + column * inputs + i, size - i), size - i);
        }
      }
    }
  }

  void spread(float* to, Index slot, const float* image, Tile tile) const {
    if constexpr (points == 1) return copy(to, image, tile);
    for (Index a = 0; a < z.taps; ++a) {
      const Index plane = z.source(tile.plane, a);
      for (Index b = 0; b < y.taps; b += Y::taps) {
        for (Index c = 0; c < x.taps; c += X::taps, to += inputs) {
          Index columns[X::points];
          for (int j = 0; j < X::points; ++j) columns[j] = x.source(tile.left, c + j) * inputs;
          const float* pixels[Y::points][X::points];
          for (int i = 0; i < Y::points; ++i) {
            const Index start = line(tile.sample, plane, y.source(tile.top, b + i));
            for (int j = 0; j < X::points; ++j)
              pixels[i][j] = (start | columns[j]) < 0 ? zeros.data() : image + start + columns[j];
          }
          spread_tile<Y, X>(to, slot, pixels, inputs);
        }
      }
    }
  }

  Index position(Tile tile) const {
    return ((tile.sample * z.results + tile.plane) * y.results + tile.top) * x.results + tile.left;
  }

  // The results of a tile that lie inside the image.
  Extent extent(Tile tile) const {
    Extent count = {Y::outputs, X::outputs};
    while (tile.top + (count[0] - 1) * y.dilation >= y.results) --count[0];
    while (tile.left + (count[1] - 1) * x.dilation >= x.results) --count[1];
    return count;
  }

  // Writes the tiles' results. Those that lie side by side share a run of the epilogue.
  void gather(float* out, const float* from, Index pitch, Index slot, const float* bias, const Epilogue& epilogue,
              const Tile* tiles, Index count) const {
    const Index down = y.dilation * x.results;
    for (Index i = 0; i < count;) {
      const Index first = position(tiles[i]), height = extent(tiles[i])[0];
      Index length = 0;
      do {
        const Extent own = extent(tiles[i]);
        gather_tile<Y, X>(out + position(tiles[i]) * outputs, own, {down * outputs, x.dilation * outputs},
                          from + i * pitch, slot, bias, outputs);
        length += own[1];
      } while (++i < count && position(tiles[i]) == first + length * x.dilation && extent(tiles[i])[0] == height);
      for (Index row = 0; row < height; ++row) finish(epilogue, out, outputs, first + row * down, length, x.dilation);
    }
  }

  void run(float* out, const float* image, const float* packed, const float* bias, const Epilogue& epilogue,
           Index samples) const {
    const std::vector<Index> tops = y.corners(Y::outputs), lefts = x.corners(X::outputs);
    const Index down = tops.size(), across = lefts.size(), tiles = samples * z.results * down * across;
    const Index pitch = padded(std::max(depth() - inputs + padded(inputs), outputs)) | strip * (depth() > 256);
    constexpr Index most = 48;  // tiles that share one reading of the filters
    const Index block = ceil_div(ceil_div(tiles, ceil_div(tiles, most)), 6) * 6;
    const Index slot = block * pitch + strip;  // the extra line spreads the slots over the cache's sets
    parallel_blocks(tiles, block, tiles * points * depth() * outputs / 32, [&](Index begin, Index end) {
      float* slots = scratch<float>((points + 1) * slot);
      Tile own[most];
      for (Index i = 0, band = begin / across, column = begin % across; i < end - begin; ++band, column = 0) {
        const Index plane = band / down;
        Tile tile = {plane / z.results, plane % z.results, tops[band % down], 0};
        for (; column < across && i < end - begin; ++column, ++i) {
          tile.left = lefts[column], own[i] = tile;
          spread(slots + slot + i * pitch, slot, image, tile);
        }
      }
      // Each product lands in the slot that the one before has freed.
      for (Index p = 0; p < points; ++p) {
        const auto matrix = Strips<float>::packed(packed + p * depth() * padded(outputs), depth());
        multiply<float>(slots + p * slot, pitch, {slots + (p + 1) * slot, pitch}, matrix, nullptr, end - begin, depth(),
                        padded(outputs));
      }
      gather(out, slots, pitch, slot, bias, epilogue, own, end - begin);
    });
  }
};

}  // namespace

// G g Gᵀ for every filter, in float64, as one packed (inputs, outputs) matrix per point.
void pack_filters(Out<float> out, In<float> weight, Index inputs, Index outputs, Extent filter) {
  with_transforms(filter, [&](auto y, auto x) {
    const Index matrix = inputs * padded(outputs);
    parallel_for(matrix / strip, matrix * y.points * x.points, [&](Index row) {
      const Index first = row / inputs * strip, input = row % inputs;
      double half[y.taps][x.points][strip] = {};
      for (int a = 0; a < y.taps; ++a) {
        for (int b = 0; b < x.taps; ++b) {
          double g[strip] = {};
          for (Index c = 0; c < std::min(strip, outputs - first); ++c)
            g[c] = weight[(((first + c) * inputs + input) * y.taps + a) * x.taps + b];
          for (int j = 0; j < x.points; ++j)
            for (Index c = 0; c < strip; ++c) half[a][j][c] += x.matrices.filter[j][b] * g[c];
        }
      }
      for (int i = 0; i < y.points; ++i) {
        for (int j = 0; j < x.points; ++j) {
          double u[strip] = {};
          for (int a = 0; a < y.taps; ++a)
            for (Index c = 0; c < strip; ++c) u[c] += y.matrices.filter[i][a] * half[a][j][c];
          std::copy_n(u, strip, out + (i * x.points + j) * matrix + row * strip);
        }
      }
    });
  });
}

void convolution(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> packed, In<float> bias,
                 In<Index> geometry, Index samples, Index inputs, Index outputs) {
  if (samples == 0) return;
  const auto axes = axes_of(geometry + 2);
  with_transforms({geometry[0], geometry[1]}, [&](auto along_y, auto along_x) {
    const Convolution<decltype(along_y), decltype(along_x)> layer{axes[0], axes[1], axes[2], inputs, outputs};
    layer.run(out, x, packed, bias, epilogue, samples);
  });
}

}  // namespace fuseval::cpu
