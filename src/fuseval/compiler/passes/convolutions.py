"""The rule for convolutions. They take in the padding and the upsampling before them, and write channels last."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn import copies, layers
from ..analyses.rounding import is_delicate
from ..internals import INVERSE_RFFT, RFFT, aten
from ..nodes import Role, absorbs, added, instead, meta_of, shape_of, stage, typed
from ..sizes import contiguous, product
from .layer_nodes import as_layer, channels_last, fixed_grids

_WINOGRAD_CHANNELS = 8  # fewer inputs don't repay the transform
_FEW_INPUTS = 4  # with no more, torch's kernel is faster than copying out each result's taps
_FEW_GROUPS = 4  # Winograd's method saves about as many multiplications as the zeros between so many groups cost
_RESAMPLINGS = aten.pad.default, *(getattr(aten, f"upsample_nearest{axes}d").default for axes in (1, 2, 3))


def convolution(
    winograd: bool, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None, *options: Any
) -> fx.Node | None:
    outputs, inputs, *size = shape_of(weight)
    stride, padding, dilation = ((list(values) * len(size))[: len(size)] for values in options[:3])
    transposed, extra, groups = options[3:]
    if stage(weight) != Role.WEIGHTS or not typed(x, weight, bias) or not fixed_grids(x):
        return None
    if transposed:
        apart = groups == 1 and stride == size and set(dilation) == {1} and not any([*padding, *extra])
        return _upscaling(node, x, weight, bias) if apart else None
    if groups == 1 and {*size, *stride} == {1} and not any(padding):
        return _pointwise(node, x, weight, bias)
    if groups == 1 and stride == [1, 1] and 1 < inputs <= _FEW_INPUTS and not _resamples(x):
        # With such weights, torch's result is channels-last too.
        filters = added(node, _filters_last, weight)
        return _with_channels_last(instead(node, aten.convolution.default, x, filters, bias, *options))

    x, sources = _sources(x)
    sources = [[-1] * width + along + [-1] * width for along, width in zip(sources, padding, strict=True)]
    geometry = layers.convolution_geometry(shape_of(x)[2:], sources, size, stride, dilation)
    strides = channels_last(shape_of(node))
    if groups == outputs > 1 and inputs == 1:
        taps = added(node, _taps_first, weight)
        return as_layer(node, layers.depthwise, outputs, strides, x, taps, bias, _indices(geometry))
    if groups == outputs == 1 and inputs >= _WINOGRAD_CHANNELS:
        return _to_one_channel(node, x, weight, bias, _indices(geometry))
    transforms = winograd and not is_delicate(node) and inputs >= _WINOGRAD_CHANNELS
    extent = layers.transformed(size, stride, shape_of(node)[2:]) if transforms else (1, 1)
    if groups > 1 and (groups > _FEW_GROUPS or extent == (1, 1)):
        return None
    packed = added(node, layers.pack_filters, added(node, _ungrouped, weight, groups), extent)
    packed.meta["winograd"] = extent != (1, 1)
    return as_layer(
        node, layers.convolution, outputs, strides, x, packed, bias, _indices([*extent, *geometry]), outputs
    )


def _with_channels_last(node: fx.Node) -> fx.Node:
    node.meta["tensor"] = meta_of(node)._replace(strides=tuple(channels_last(shape_of(node))))
    return node


def _to_one_channel(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None, geometry: Tensor) -> fx.Node:
    """A matrix product would use one lane of a vector. So each input is filtered by itself, and all are summed."""
    samples, _, *grid = shape_of(node)
    shape: list[Any] = [product([samples, *grid]), shape_of(x)[1]]
    taps = added(node, _taps_first, added(node, aten.transpose.int, weight, 0, 1))
    result: layers.Result = shape, contiguous(shape), None, []
    filtered = added(node, layers.depthwise, result, x, taps, None, geometry, shape=shape)
    filtered.meta["channels"] = shape[1]
    ones = added(node, layers.pack, torch.ones(shape[1], 1, dtype=torch.float32, device="cpu"))
    return as_layer(node, layers.linear, 1, None, filtered, ones, bias, 1)


def _taps_first(weight: Tensor) -> Tensor:
    return weight.flatten(1).T.contiguous()


def _ungrouped(weight: Tensor, groups: int) -> Tensor:
    """The filters of the same convolution with one group."""
    if groups == 1:
        return weight
    return torch.block_diag(*weight.flatten(1).chunk(groups)).view(len(weight), -1, *weight.shape[2:])


def _filters_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _indices(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, device="cpu")


def _resamples(x: Any) -> bool:
    """Whether `x` is an image whose grid was padded, with zeros or with its own values, or made a whole multiple."""
    if not absorbs(x, *_RESAMPLINGS) or len(x.all_input_nodes) > 1 or not fixed_grids(x.args[0]):
        return False
    if x.target is not aten.pad.default:  # for other factors, torch's kernels differ in the pixels that they take
        return not any(map(operator.mod, shape_of(x)[2:], shape_of(x.args[0])[2:]))
    return not any([*x.args[1][2 * len(shape_of(x)[2:]) :], *x.args[3:]])


def _sources(x: Any) -> tuple[fx.Node, list[list[int]]]:
    """Look through resampling: the image behind it, and where each axis of `x` reads that."""
    args = x.args
    axes = range(len(shape_of(x)) - 2)
    if not _resamples(x):
        return x, [list(range(extent)) for extent in shape_of(x)[2:]]
    image, sources = _sources(args[0])
    # The op is applied to an image of coordinates, which count from 1 so that a padded zero stands out.
    coordinates = torch.stack(torch.meshgrid(*(_indices(along).float() + 1 for along in sources), indexing="ij"))
    moved = x.target(coordinates[None], *args[1:])[0].long() - 1
    return image, [moved[axis].movedim(axis, 0).reshape(moved.shape[axis + 1], -1).amax(1).tolist() for axis in axes]


def _pointwise(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node:
    shape = shape_of(node)
    if _stays_channels_first(node.graph, x):
        return as_layer(node, layers.mix_planes, math.prod(shape[2:]), None, x, weight, bias)
    packed = added(node, _by_tap, added(node, aten.transpose.int, weight, 0, 1))
    return as_layer(node, layers.linear, shape[1], channels_last(shape), _as_points(x), packed, bias, shape[1])


def _stays_channels_first(graph: fx.Graph, x: fx.Node) -> bool:
    """An FFT along the last axis would copy a channels-last image.

    So would the change of layout, which only a wider filter repays.
    """

    def calls(*targets: Any) -> list[fx.Node]:
        return [node for target in targets for node in graph.find_nodes(op="call_function", target=target)]

    wider = any(math.prod(shape_of(node.args[1])[2:]) > 1 for node in calls(aten.convolution.default))
    others = calls(
        layers.convolution, layers.depthwise, layers.linear, layers.group_norm, aten.native_group_norm.default
    )
    along_lines = any(len(shape_of(node)) - 1 in node.args[1] for node in calls(RFFT, INVERSE_RFFT))  # type: ignore[operator]
    return along_lines or (meta_of(x).strides[-1] == 1 and not wider and not others)


def _as_points(image: fx.Node) -> fx.Node:
    samples, channels, *grid = shape_of(image)
    return added(image, _points, image, shape=[product([samples, *grid]), channels])


def _upscaling(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node:
    """A transposed convolution whose filters don't overlap: a linear layer with outputs for each tap, shuffled."""
    samples, _, *grid = shape_of(x)
    _, outputs, *size = shape_of(weight)
    shape = [samples, *grid, *size, outputs]
    biases = bias and added(node, aten.repeat.default, bias, [math.prod(size)])
    factors = _as_points(x), added(node, _by_tap, weight), biases
    result: layers.Result = shape, contiguous(shape), None, []
    taps = added(node, layers.linear, result, *factors, outputs * math.prod(size))
    return _with_channels_last(instead(node, _shuffled, taps, list(shape_of(node))))


def _by_tap(weight: Tensor) -> Tensor:
    return layers.pack(weight.movedim(1, -1).flatten(1))


def _points(image: Tensor) -> Tensor:
    return copies.contiguous(image.movedim(1, -1)).flatten(0, -2)


def _shuffled(taps: Tensor, shape: Sequence[int]) -> Tensor:
    samples, channels, *grid = shape
    order = [axis + shift for axis in range(1, len(grid) + 1) for shift in (0, len(grid))]
    return copies.repacked(taps.permute(0, *order, -1), [samples, *grid, channels]).movedim(-1, 1)
