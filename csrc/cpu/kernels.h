// The CPU kernels. The module of the same name in fuseval/ops states what each computes.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "common/array.h"

namespace fuseval::cpu {

void rk_stage(Array out, Array x, const std::vector<Array>& slopes, const std::vector<double>& weights, Index size);

void denormalize(Array out, Array x, In<double> scale, In<double> shift, Index planes, Index channels, Index points);

// `steps` holds the distance between neighbouring points of the members and of the target.
// `axes` holds the extents of the trailing axes along which differences are taken.
void field_stats(Out<double> out, Array members, Array target, In<bool> mask, In<double> weights, In<double> scale,
                 In<double> shift, Index ensemble, Index samples, Index channels, Index points, Index weight_rows,
                 std::array<Index, 2> steps, const std::vector<Index>& axes);

void ensemble_stats(Out<double> gaps, Out<Index> counts, Array members, Array target, In<bool> mask,
                    In<double> weights, In<double> scale, Index ensemble, Index samples, Index channels, Index points,
                    Index weight_rows, std::array<Index, 2> steps, Index splits, Index unit);

void atomization(Out<double> out, Array prediction, Array label, In<Index> numbers, In<Index> owner,
                 In<Index> counts, In<Index> ends, In<double> table, Index structures, Index atoms,
                 Index elements, bool per_atom);

// Returns false, with `out` unfinished, if a group is out of range.
bool error_stats(Out<double> out, Array prediction, Array label, In<bool> keep, In<Index> group, Index rows,
                 Index width, Index groups, bool vectors);

// The layers. Each writes rows of channels, and applies its epilogue to them: the code, if any, and the operands.
using Epilogue = std::pair<In<Index>, std::vector<In<float>>>;
using Extent = std::array<Index, 2>;  // height, width
using Axes = std::array<Index, 4>;    // the shape or the strides of matrices with two batch axes

// Applies an epilogue to `count` rows of `out`, from `first` on and `step` apart.
void finish(const Epilogue& epilogue, float* out, Index channels, Index first, Index count, Index step = 1);

using Sizes = std::vector<Index>;
void copy(Out<float> out, In<float> x, const Sizes& shape, const Sizes& out_strides, const Sizes& strides);

// An epilogue with no layer before it.
void pointwise(Out<float> out, const Epilogue& epilogue, Index rows, Index channels);

// In these three, the untyped tensors have the type of `out`: float32, or float64 with no epilogue.
void pack(Array out, In<void> matrix, Index depth, Index columns, Index row_stride, Index column_stride);
void linear(Array out, const Epilogue& epilogue, In<void> x, In<void> packed, In<void> bias, Index rows, Index depth,
            Index columns, bool bfloat16);
// `a` has this `shape`. One of the last two strides of `b` is 1. `bias` has a value per row.
void bmm(Array out, const Epilogue& epilogue, In<void> a, In<void> b, In<float> bias, std::array<Axes, 2> strides,
         Axes shape, Index columns);

// Whether `linear` may be asked for `bfloat16`.
bool multiplies_bfloat16();

void pack_filters(Out<float> out, In<float> weight, Index inputs, Index outputs, Extent filter);

void convolution(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> packed, In<float> bias,
                 In<Index> geometry, Index samples, Index inputs, Index outputs);

// `weights` is (taps, channels).
void depthwise(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> weights, In<float> bias,
               In<Index> geometry, Index samples, Index channels);

// Over the points and each run of `members` channels. The results are (samples, channels).
void moments(Out<float> mean, Out<float> variance, In<float> x, Index samples, Index points, Index channels,
             Index members);

void group_norm(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> weight, In<float> bias, Index samples,
                Index points, Index channels, Index groups, double epsilon);

void layer_norm(Out<float> out, const Epilogue& epilogue, In<float> x, In<float> weight, In<float> bias, Index rows,
                Index channels, float epsilon);

// `inputs` are the queries, which have this `shape`, the keys, the values and the bias, if any. One of the last two
// strides of the queries and of the bias is 1. A query that sees no key gets `nothing`.
void attention(Out<float> out, const Epilogue& epilogue, std::array<In<float>, 4> inputs, std::array<Axes, 4> strides,
               Axes shape, Index keys, Index value_width, float scale, float nothing);

// Between `planes` and `(count, columns, planes)` complex modes. The other arguments are `Waves` in ops/nn/spectra.py.
void to_modes(Out<float> out, In<float> x, std::array<In<float>, 2> tables, Axes sizes, In<Index> rows, Index count,
              Index planes);
void from_modes(Out<float> out, In<float> modes, std::array<In<float>, 2> tables, Axes sizes, In<Index> rows,
                Index count, Index planes);

// `matrices` is (count, depth, width), and has the type of `values`. compressed.h describes the results.
void compress(Out<std::int32_t> index, Array values, In<void> matrices, Index count, Index depth, Index width);

// The tensors that are no indices have the type of `saved`. `depths` holds the rows of those that are reached through
// an index. Returns false if an index is out of range.
bool row_program(In<std::int32_t> code, Index length, const std::vector<Out<void>>& tensors,
                 const std::vector<Index>& depths, Array saved, Index slots, Index rows, Index registers);

}  // namespace fuseval::cpu
