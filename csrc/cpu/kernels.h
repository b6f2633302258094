// The CPU kernels. The module of the same name in fuseval/ops states what each computes.
#pragma once

#include <array>
#include <vector>

#include "common/array.h"

namespace fuseval::cpu {

void rk_stage(Array out, Array x, const std::vector<Array>& slopes, const std::vector<double>& weights, Index size);

void denormalize(Array out, Array x, In<double> scale, In<double> shift, Index planes, Index channels, Index points);

// `axes` holds the extents of the trailing axes along which differences are taken.
void field_stats(Out<double> out, Array members, Array target, In<bool> mask, In<double> scale, In<double> shift,
                 Index ensemble, Index planes, Index channels, Index points, const std::vector<Index>& axes);

void ensemble_stats(Out<double> gaps, Out<Index> counts, Array members, Array target, In<bool> mask,
                    In<double> scale, Index ensemble, Index samples, Index channels, Index points, Index splits);

void atomization(Out<double> out, Array prediction, Array label, In<Index> numbers, In<Index> owner,
                 In<Index> counts, In<Index> ends, In<double> table, Index structures, Index atoms,
                 Index elements, bool per_atom);

// Returns false, with `out` unfinished, if a group is out of range.
bool error_stats(Out<double> out, Array prediction, Array label, In<bool> keep, In<Index> group, Index rows,
                 Index width, Index groups, bool vectors);

void pack(Out<float> out, In<float> matrix, Index depth, Index columns, Index row_stride, Index column_stride);

// `activation` is 0 for none, 1 for ReLU and 2 for SiLU. It comes before the residual is added.
void linear(Out<float> out, In<float> x, In<float> packed, In<float> bias, In<float> residual, Index rows, Index depth,
            Index columns, int activation);

using Extent = std::array<Index, 2>;  // height, width

void pack_filters(Out<float> out, In<float> weight, Index inputs, Index outputs, Extent filter);

void convolution(Out<float> out, In<float> x, In<float> packed, In<float> bias, In<float> residual, Index samples,
                 Index inputs, Index outputs, Extent image, Extent filter, Extent padding);

void group_norm(Out<float> out, In<float> x, In<float> offset, In<float> weight, In<float> bias, Index samples,
                Index points, Index channels, Index groups, double epsilon, bool activate);

// Returns false if an index is out of range.
bool row_program(In<std::int32_t> code, Index length, const std::vector<Out<float>>& tensors, Out<float> saved,
                 Index slots, Index rows, Index cells);

}  // namespace fuseval::cpu
