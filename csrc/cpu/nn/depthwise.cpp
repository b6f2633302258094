// Channels-last convolution in which each channel has one filter of its own.
// A band of rows is copied with its padding, a vector of channels at a time, so that all taps lie at even distances.
#include "cpu/nn/axis.h"

namespace fuseval::cpu {
namespace {

constexpr Index band = 16, tile = 8;  // rows; and results side by side, whose sums hide each other's latency

struct Depthwise {
  Axis z, y, x;
  Index channels;
  Index pitch = (ceil_div(x.results, tile) * tile - 1) * x.stride + (x.taps - 1) * x.dilation + 1;

  Index height(Index rows) const { return (rows - 1) * y.stride + (y.taps - 1) * y.dilation + 1; }

  // `image` points to the first of `count` channels in a sample.
  void copy(Floats* to, const float* image, Index count, Index plane, Index top, Index rows) const {
    for (Index a = 0; a < z.taps; ++a) {
      for (Index b = 0; b < height(rows); ++b, to += pitch) {
        const Index layer = z.source(plane, a), row = y.sources[top * y.stride + b];
        const Index length = (layer | row) < 0 ? 0 : x.length(), start = (layer * y.size + row) * x.size;
        for (Index c = 0; c < length; ++c)
          to[c] = x.sources[c] < 0 ? Floats{} : load(image + (start + x.sources[c]) * channels, count);
        std::fill(to + length, to + pitch, Floats{});
      }
    }
  }

  // A tile of results, from the copy's pixel under their first tap.
  void filter(float* to, Index results, const Floats* pixels, Index rows, const Floats* weight, Floats bias,
              Index count) const {
    Floats sum[tile];
    std::fill_n(sum, tile, bias);
    for (Index a = 0; a < z.taps; ++a) {
      for (Index b = 0; b < y.taps; ++b) {
        const Floats* from = pixels + (a * height(rows) + b * y.dilation) * pitch;
        for (Index c = 0; c < x.taps; ++c, ++weight, from += x.dilation) {
#pragma GCC unroll 8
          for (Index j = 0; j < tile; ++j) sum[j] += *weight * from[j * x.stride];
        }
      }
    }
#pragma GCC unroll 8
    for (Index j = 0; j < tile; ++j)
      if (j < results) store(to + j * channels, sum[j], count);
  }
};

}  // namespace

void depthwise(Out<float> out, const Epilogue& epilogue, In<float> image, In<float> weights, In<float> bias,
               In<Index> geometry, Index samples, Index channels) {
  const auto axes = axes_of(geometry);
  const Depthwise layer{axes[0], axes[1], axes[2], channels};
  const Axis &z = layer.z, &y = layer.y, &x = layer.x;
  const Index bands = ceil_div(y.results, band), tasks = samples * z.results * bands, taps = z.taps * y.taps * x.taps;
  parallel_for(tasks, samples * z.results * y.results * x.results * channels, [&](Index task) {
    const Index plane = task / bands, top = task % bands * band, rows = std::min(band, y.results - top);
    const Index first = (plane * y.results + top) * x.results, copied = z.taps * layer.height(rows) * layer.pitch;
    Floats *pixels = reinterpret_cast<Floats*>(scratch<float>((copied + taps) * lanes<float>)), *own = pixels + copied;
    const float* sample = image + plane / z.results * z.size * y.size * x.size * channels;
    for (Index c = 0; c < channels; c += lanes<float>) {
      const Index count = channels - c;
      const Floats lift = bias ? load(bias + c, count) : Floats{};
      for (Index tap = 0; tap < taps; ++tap) own[tap] = load(weights + tap * channels + c, count);
      layer.copy(pixels, sample + c, count, plane % z.results, top, rows);
      for (Index row = 0; row < rows; ++row) {
        for (Index left = 0; left < x.results; left += tile) {
          const Floats* corner = pixels + row * y.stride * layer.pitch + left * x.stride;
          float* to = out + (first + row * x.results + left) * channels + c;
          layer.filter(to, x.results - left, corner, rows, own, lift, count);
        }
      }
    }
    finish(epilogue, out, channels, first, rows * x.results);
  });
}

}  // namespace fuseval::cpu
