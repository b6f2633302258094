"""Puts the layer kernels in the place of torch's."""

import functools
import math
import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn import layers
from ..analyses.rounding import delicate_values
from ..internals import CPU_ATTENTION, INVERSE_RFFT, RFFT, aten
from ..nodes import Role, Rules, absorbs, added, instead, is_tensor, meta_of, shape_of, stage, typed
from ..sizes import Dim, contiguous, is_static, product
from .rules import rewrite

_WINOGRAD_CHANNELS = 8  # fewer inputs don't repay the transform
_MOST_KEYS = 1024  # beyond them torch's attention, which takes the keys in blocks, is as fast
_RESAMPLINGS = aten.pad.default, *(getattr(aten, f"upsample_nearest{axes}d").default for axes in (1, 2, 3))


def use_layer_kernels(graph: fx.Graph, winograd: bool, outputs_escape: bool) -> None:
    exact = delicate_values(graph, outputs_escape) if winograd else set(graph.nodes)
    rewrite(graph, _RULES | {aten.convolution.default: functools.partial(_convolution, exact)})


def _channels_last(shape: Sequence[Dim]) -> list[Dim]:
    samples, *grid, channels = contiguous([shape[0], *shape[2:], shape[1]])
    return [samples, channels, *grid]


def _layer(node: fx.Node, kernel: Any, channels: Any, strides: Sequence[Dim] | None, *args: Any) -> fx.Node:
    """Without `strides`, the result is contiguous."""
    strides = list(strides or contiguous(shape_of(node)))
    layer = instead(node, kernel, (list(shape_of(node)), strides, None, []), *args)
    layer.meta["tensor"] = meta_of(node)._replace(strides=tuple(strides))
    layer.meta["channels"] = channels
    return layer


def _fixed_grids(*images: fx.Node) -> bool:
    """Whether only their first axis follows a size."""
    return all(is_static(shape_of(image)[1:]) for image in images)


def _full_precision(*nodes: fx.Node | None) -> bool:
    return typed(*nodes) or typed(*nodes, dtype=torch.float64)


def _bmm(node: fx.Node, a: fx.Node, b: fx.Node) -> fx.Node | None:
    _, rows, columns = shape_of(node)
    if not _fixed_grids(a, b):
        return None
    # Few rows don't repay the packing, few columns don't fill a vector, and a transposed `a` would be copied.
    if min(rows, columns) < 8 or not _full_precision(a, b) or meta_of(a).strides[2] != 1:
        return None
    return _layer(node, layers.bmm, columns, None, a, b, None)


def _matrix_product(node: fx.Node, x: fx.Node, matrix: fx.Node, bias: fx.Node | None = None) -> fx.Node | None:
    columns = shape_of(node)[1]
    if stage(matrix) != Role.WEIGHTS or not _full_precision(x, matrix, bias) or (bias and shape_of(bias) != (columns,)):
        return None
    return _layer(node, layers.linear, columns, None, x, added(node, layers.pack, matrix), bias, columns)


def _addmm(node: fx.Node, bias: fx.Node, x: fx.Node, matrix: fx.Node, **scales: float) -> fx.Node | None:
    return None if scales else _matrix_product(node, x, matrix, bias)


def _convolution(
    exact: Container[fx.Node], node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None, *options: Any
) -> fx.Node | None:
    outputs, inputs, *size = shape_of(weight)
    stride, padding, dilation = ((list(values) * len(size))[: len(size)] for values in options[:3])
    transposed, extra, groups = options[3:]
    if stage(weight) != Role.WEIGHTS or not typed(x, weight, bias) or groups != 1 or not _fixed_grids(x):
        return None
    if transposed:
        apart = stride == size and set(dilation) == {1} and not any([*padding, *extra])
        return _upscaling(node, x, weight, bias) if apart else None
    if {*size, *stride} == {1} and not any(padding):
        return _pointwise(node, x, weight, bias)
    if len(size) == 2 and 1 < inputs <= 4 and stride == [1, 1] and not _resamples(x):
        # So few channels don't repay a transform. With such weights, torch's result is channels-last too.
        return instead(node, aten.convolution.default, x, added(node, _filters_last, weight), bias, *options)
    x, sources = _sources(x)
    sources = [[-1] * width + along + [-1] * width for along, width in zip(sources, padding, strict=True)]
    extent = (1, 1) if node in exact or inputs < _WINOGRAD_CHANNELS else layers.transformed(size, stride)
    geometry = _indices([*extent, *layers.convolution_geometry(shape_of(x)[2:], sources, size, stride, dilation)])
    packed = added(node, layers.pack_filters, weight, extent)
    packed.meta["winograd"] = extent != (1, 1)
    strides = _channels_last(shape_of(node))
    return _layer(node, layers.convolution, outputs, strides, x, packed, bias, geometry, outputs)


def _filters_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _indices(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, device="cpu")


def _resamples(x: Any) -> bool:
    """Whether `x` is an image whose grid was padded, with zeros or with its own values, or made a whole multiple."""
    if not absorbs(x, *_RESAMPLINGS) or len(x.all_input_nodes) > 1 or not _fixed_grids(x.args[0]):
        return False
    if x.target is not aten.pad.default:  # for other factors, torch's kernels differ in the pixels that they take
        return not any(map(operator.mod, shape_of(x)[2:], shape_of(x.args[0])[2:]))
    return not any([*x.args[1][2 * len(shape_of(x)[2:]) :], *x.args[3:]])


def _sources(x: Any) -> tuple[fx.Node, list[list[int]]]:
    """Look through resampling: the image behind it, and where each axis of `x` reads that."""
    args, axes = x.args, range(len(shape_of(x)) - 2)
    if not _resamples(x):
        return x, [list(range(extent)) for extent in shape_of(x)[2:]]
    image, sources = _sources(args[0])
    # The op is applied to an image of coordinates, which count from 1 so that a padded zero stands out.
    coordinates = torch.stack(torch.meshgrid(*(_indices(along).float() + 1 for along in sources), indexing="ij"))
    moved = x.target(coordinates[None], *args[1:])[0].long() - 1
    return image, [moved[axis].movedim(axis, 0).reshape(moved.shape[axis + 1], -1).amax(1).tolist() for axis in axes]


def _pointwise(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node:
    shape = shape_of(node)
    # An FFT would copy a channels-last image, and so would each change between the two layouts.
    if any(node.graph.find_nodes(op="call_function", target=transform) for transform in (RFFT, INVERSE_RFFT)):
        return _layer(node, layers.mix_planes, math.prod(shape[2:]), None, x, weight, bias)
    points, packed = added(node, _points, x), added(node, _by_tap, added(node, aten.transpose.int, weight, 0, 1))
    return _layer(node, layers.linear, shape[1], _channels_last(shape), points, packed, bias, shape[1])


def _upscaling(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node:
    """A transposed convolution whose filters don't overlap: a linear layer with outputs for each tap, shuffled."""
    (samples, _, *grid), (_, outputs, *size) = shape_of(x), shape_of(weight)
    columns, shape = outputs * math.prod(size), [samples, *grid, *size, outputs]
    packed, bias = added(node, _by_tap, weight), bias and added(node, aten.repeat.default, bias, [math.prod(size)])
    taps = added(
        node, layers.linear, (shape, contiguous(shape), None, []), added(node, _points, x), packed, bias, columns
    )
    return instead(node, _shuffled, taps, list(shape_of(node)))


def _by_tap(weight: Tensor) -> Tensor:
    return layers.pack(weight.movedim(1, -1).flatten(1))


def _points(image: Tensor) -> Tensor:
    return image.movedim(1, -1).flatten(0, -2)


def _shuffled(taps: Tensor, shape: Sequence[int]) -> Tensor:
    samples, channels, *grid = shape
    order = [axis + shift for axis in range(1, len(grid) + 1) for shift in (0, len(grid))]
    return taps.permute(0, *order, -1).reshape(samples, *grid, channels).movedim(-1, 1)


def _group_norm(node: fx.Node, x: fx.Node, weight: Any, bias: Any, *sizes: Any) -> fx.Node | None:
    shape, (groups, epsilon) = shape_of(x), sizes[-2:]
    if not typed(x, weight, bias) or len(shape) < 3 or not _fixed_grids(x):
        return None
    return _layer(node, layers.group_norm, shape[1], _channels_last(shape), x, weight, bias, groups, epsilon)


def _instance_norm(node: fx.Node, x: fx.Node, weight: Any, bias: Any, mean: Any, *rest: Any) -> fx.Node | None:
    return None if mean else _group_norm(node, x, weight, bias, shape_of(x)[1], rest[3])


def _layer_norm(node: fx.Node, x: fx.Node, shape: Any, weight: Any, bias: Any, epsilon: float) -> fx.Node | None:
    channels = product(shape)
    if not typed(x, weight, bias) or not is_static(shape):
        return None
    return _layer(node, layers.layer_norm, channels, None, x, weight, bias, channels, epsilon)


def _norm(node: fx.Node, x: fx.Node, order: float = 2, axes: Any = None, keep: bool = False, **options: Any) -> Any:
    """torch's is fast only along the last axis."""
    shape = shape_of(x)
    if order != 2 or not (axes and shape and typed(x)) or options or len(shape) - 1 in [a % len(shape) for a in axes]:
        return None
    squares = added(node, aten.mul.Tensor, x, x, shape=shape)
    total = added(node, aten.sum.dim_IntList, squares, axes, keep, shape=shape_of(node))
    return instead(node, aten.sqrt.default, total)


def _attention(node: fx.Node, *args: Any, scale: float | None = None, **options: Any) -> fx.Node | None:
    (queries, keys, values, *flags), (samples, heads, tokens, width) = args, shape_of(node)
    scale = width**-0.5 if scale is None else scale
    alike = shape_of(keys) == shape_of(values) == (samples, heads, shape_of(keys)[2], shape_of(queries)[3])
    if (
        any([*flags, *options.values()])
        or not (alike and typed(*args[:3]) and scale > 0)
        or not _fixed_grids(queries, keys)
        or shape_of(keys)[2] > _MOST_KEYS
    ):
        return None
    strides = [tokens * heads * width, width, heads * width, 1]
    return _layer(node, layers.attention, width, strides, queries, keys, values, scale)


def _batch_norm(node: fx.Node, x: fx.Node, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """With running statistics, it is a product and a sum."""
    training, _, epsilon = rest
    if training or not typed(x, weight, bias, mean, variance):
        return None
    shape = [shape_of(x)[1]] + [1] * (len(shape_of(x)) - 2)
    affine = added(node, _affine, weight, bias, mean, variance, epsilon, shape)
    gain, shift = (added(node, operator.getitem, affine, part, shape=shape) for part in range(2))
    return instead(node, aten.addcmul.default, shift, x, gain)


def _affine(weight: Any, bias: Any, mean: Tensor, variance: Tensor, epsilon: float, shape: Any) -> tuple[Tensor, ...]:
    gain = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    return gain.view(shape), ((0 if bias is None else bias) - mean * gain).view(shape)


# These ops return further values, which only a backward pass uses.
_OF_FIRST_RESULTS: Rules = {
    aten.native_batch_norm.default: _batch_norm,
    aten.native_group_norm.default: _group_norm,
    aten.native_layer_norm.default: _layer_norm,
    CPU_ATTENTION: _attention,
}


def _first_result(node: fx.Node, source: Any, position: int) -> fx.Node | None:
    if position != 0 or source.target not in _OF_FIRST_RESULTS or len(source.users) > 1:
        return None
    if not all(map(is_tensor, source.all_input_nodes)):
        return None
    return _OF_FIRST_RESULTS[source.target](node, *source.args, **source.kwargs)


_RULES: Rules = {
    aten.mm.default: _matrix_product,
    aten.bmm.default: _bmm,
    aten.addmm.default: _addmm,
    aten.instance_norm.default: _instance_norm,
    aten.linalg_vector_norm.default: _norm,
    operator.getitem: _first_result,
}
