"""Moves the views and the elementwise work that follow a layer kernel into it."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn.layers import LAYERS, Action
from ..watch import aten
from .nodes import Rules, absorbs, added, instead, shape_of, stage, typed

Step = tuple[list[int], list[fx.Node]]  # as a layer takes `steps` and `operands`
_NEVER = 1 << 40  # as a step's `repeat`: the operand's one row serves all


def _layout(layer: Any) -> tuple[list[int], list[int]]:
    """Its `shape` and `strides`."""
    return layer.args[-4:-2]


def _takes(layer: Any, node: fx.Node) -> bool:
    """Work is not dragged from an earlier stage into a later one."""
    return absorbs(layer, *LAYERS) and stage(layer) == stage(node) and typed(layer, node)


def _extended(node: fx.Node, layer: Any, steps: Sequence[Step], strides: Sequence[int] | None = None) -> fx.Node:
    """`layer` with more steps, in the place and the shape of `node`."""
    *own, _, before, numbers, operands = layer.args
    numbers = [*numbers, *(number for step, _ in steps for number in step)]
    operands = [*operands, *(operand for _, step in steps for operand in step)]
    better = instead(node, layer.target, *own, list(shape_of(node)), list(strides or before), numbers, operands)
    better.meta["channels"] = layer.meta["channels"]
    layer.args = ()  # it is dead, and must not count as a user
    return better


def _view(node: fx.Node, layer: Any, *args: Any) -> fx.Node | None:
    if not _takes(layer, node):
        return None
    view: Any = aten.view.default if node.target is aten.reshape.default else node.target
    memory = torch.empty_strided(*_layout(layer), device="cpu")
    with contextlib.suppress(RuntimeError):  # a reshape may have to copy
        return _extended(node, layer, [], view(memory, *args).stride())
    return None


def _activation(action: Action, node: fx.Node, layer: Any, approximate: str = "none") -> fx.Node | None:
    action = Action.gelu_tanh if approximate == "tanh" else action
    return _extended(node, layer, [([action.value, 1, 1], [])]) if _takes(layer, node) else None


def _step(action: Action, node: fx.Node, layer: Any, operand: Any) -> Step | None:
    """Pair the layer's rows with those of `operand`, if it is broadcast in a way that a step can express."""
    (shape, strides), channels = _layout(layer), layer.meta["channels"]
    if isinstance(operand, int | float):
        return [action.value, 1, 1], [added(node, _filled, channels, operand)]
    if operand is layer or not isinstance(operand, fx.Node) or not typed(operand) or shape_of(node) != tuple(shape):
        return None
    own = [1] * (len(shape) - len(shape_of(operand))) + list(shape_of(operand))
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])  # as in the layer's memory
    varying = [axis for axis in order if own[axis] > 1]
    # The operand has to vary along all the channels, and along one unbroken run of the axes over the rows.
    rows = [axis for axis in varying if strides[axis] >= channels]
    period, repeat = math.prod(shape[axis] for axis in rows), strides[rows[-1]] // channels if rows else _NEVER
    unbroken = all(strides[outer] == strides[inner] * shape[inner] for outer, inner in itertools.pairwise(rows))
    aligned = channels in [1, *(stride * extent for stride, extent in zip(strides, shape, strict=True))]
    if not (unbroken and aligned) or math.prod(own) != period * channels:
        return None
    if varying != sorted(varying):
        operand = added(node, _permuted, operand, own, order, shape=[own[axis] for axis in order])
    return [action.value, repeat, period], [operand]


def _filled(channels: int, value: float) -> Tensor:
    return torch.full((channels,), value, dtype=torch.float32, device="cpu")


def _permuted(operand: Tensor, shape: Sequence[int], order: list[int]) -> Tensor:
    return operand.reshape(shape).permute(order)


def _binary(action: Action, node: fx.Node, a: Any, b: Any, **scale: float) -> fx.Node | None:
    for layer, operand in () if scale else ((a, b), (b, a)):
        if _takes(layer, node) and (step := _step(action, node, layer, operand)):
            return _extended(node, layer, [step])
    return None


def _leaky_relu(node: fx.Node, x: fx.Node, slope: float = 0.01) -> fx.Node | None:
    return _binary(Action.leaky_relu, node, x, slope)


def _batch_norm(node: fx.Node, source: Any, position: int) -> fx.Node | None:
    """With running statistics, it is a product and a sum."""
    if position != 0 or not absorbs(source, aten.native_batch_norm.default):
        return None
    layer, weight, bias, mean, variance, training, _, epsilon = source.args
    if training or not _takes(layer, node) or not typed(weight, bias, mean, variance):
        return None
    shape = [shape_of(node)[1]] + [1] * (len(shape_of(node)) - 2)
    affine = added(node, _affine, weight, bias, mean, variance, epsilon, shape)
    steps = [
        _step(action, node, layer, added(node, operator.getitem, affine, part, shape=shape))
        for part, action in enumerate([Action.mul, Action.add])
    ]
    return _extended(node, layer, [step for step in steps if step]) if all(steps) else None


def _affine(
    weight: Any, bias: Any, mean: Tensor, variance: Tensor, epsilon: float, shape: Any
) -> tuple[Tensor, Tensor]:
    gain = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    return gain.view(shape), ((0 if bias is None else bias) - mean * gain).view(shape)


_VIEWS = aten.reshape.default, aten.permute.default, aten.transpose.int, aten.t.default, aten.unsqueeze.default
_ACTIVATIONS = Action.relu, Action.silu, Action.gelu, Action.tanh, Action.sigmoid
RULES: Rules = {
    **dict.fromkeys(_VIEWS, _view),
    **{getattr(aten, action.name).default: functools.partial(_activation, action) for action in _ACTIVATIONS},
    aten.leaky_relu.default: _leaky_relu,
    aten.add.Tensor: functools.partial(_binary, Action.add),
    aten.mul.Tensor: functools.partial(_binary, Action.mul),
    operator.getitem: _batch_norm,
}
