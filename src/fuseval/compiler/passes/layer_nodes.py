"""What the rules for our layer kernels share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..nodes import added, instead, meta_of, shape_of, typed
from ..sizes import Dim, contiguous, is_static
from ..views import SLICE


def as_layer(node: fx.Node, kernel: Any, channels: Any, strides: Sequence[Dim] | None, *args: Any) -> fx.Node:
    """A kernel's node for the value of `node`. It writes rows of `channels`; without `strides`, contiguously."""
    strides = list(strides or contiguous(shape_of(node)))
    layer = instead(node, kernel, (list(shape_of(node)), strides, None, []), *args)
    layer.meta["tensor"] = meta_of(node)._replace(strides=tuple(strides))
    layer.meta["channels"] = channels
    return layer


def part_of(whole: fx.Node, axis: int, start: int, stop: int) -> fx.Node:
    shape = [stop - start if own == axis else size for own, size in enumerate(shape_of(whole))]
    return added(whole, SLICE, whole, axis, start, stop, shape=shape)


def channels_last(shape: Sequence[Dim]) -> list[Dim]:
    samples, *grid, channels = contiguous([shape[0], *shape[2:], shape[1]])
    return [samples, channels, *grid]


def fixed_grids(*images: fx.Node) -> bool:
    """Whether only their first axis follows a size."""
    return all(is_static(shape_of(image)[1:]) for image in images)


def full_precision(*nodes: fx.Node | None) -> bool:
    return typed(*nodes) or typed(*nodes, dtype=torch.float64)
