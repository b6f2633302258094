"""Moves the views and the elementwise work that follow a layer kernel into it."""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.layers import LAYERS, Action
from ..watch import aten
from .nodes import Rules, absorbs, added, instead, shape_of, stage, typed

Step = tuple[list[int], list[fx.Node]]  # as a layer takes `steps` and `operands`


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
    with contextlib.suppress(RuntimeError):  # a reshape may have to copy
        return _extended(
            node,
            layer,
            [],
            view(torch.empty(shape_of(layer), device="cpu").as_strided(*layer.args[-4:-2]), *args).stride(),
        )
    return None


def _activation(action: Action, node: fx.Node, layer: Any, approximate: str = "none") -> fx.Node | None:
    action = Action.gelu_tanh if approximate == "tanh" else action
    return _extended(node, layer, [([action.value, 1, 1], [])]) if _takes(layer, node) else None


def _step(action: Action, node: fx.Node, layer: Any, operand: Any) -> Step | None:
    """Pair the layer's rows with those of `operand`, if it is broadcast in a way that a step can express."""
    (shape, strides), channels = layer.args[-4:-2], layer.meta["channels"]
    if isinstance(operand, int | float):
        return [action.value, 1, 1], [added(node, _filled, channels, operand)]
    if operand is layer or not isinstance(operand, fx.Node) or not typed(operand) or shape_of(node) != tuple(shape):
        return None
    own = [1] * (len(shape) - len(shape_of(operand))) + list(shape_of(operand))
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    varying = [position for position, axis in enumerate(order) if own[axis] > 1]
    # In memory, the operand's axes have to be a run among the layer's rows, and then its channels.
    inner = max(n for n in range(len(shape) + 1) if n == 0 or math.prod(shape[axis] for axis in order[-n:]) <= channels)
    rows, outer = varying[: len(varying) - inner], order[: len(order) - inner]
    if math.prod(own[axis] for axis in order[len(outer) :]) != channels or (rows and rows[-1] - rows[0] >= len(rows)):
        return None
    if (axes := [order[position] for position in varying]) != sorted(axes):
        operand = added(node, _permuted, operand, own, order, shape=[own[axis] for axis in order])
    repeat = math.prod(shape[axis] for axis in outer[rows[-1] + 1 :]) if rows else 1 << 40
    return [action.value, repeat, math.prod(own) // channels], [operand]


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
