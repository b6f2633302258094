"""Makes the step's layer kernels callable from Inductor's code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...ops import layers
from ..tape import Role
from .nodes import Rules, instead, stage


@functools.cache
def _operator(kernel: Callable[..., Tensor]) -> Any:
    custom = torch.library.custom_op(f"fuseval::{kernel.__name__}", kernel, mutates_args=())
    custom.register_fake(lambda x, *args: x.new_empty_strided(*args[-4:-2]))
    return getattr(torch.ops.fuseval, kernel.__name__).default


def _as_operator(node: fx.Node, *args: Any) -> fx.Node | None:
    return instead(node, _operator(node.target), *args) if stage(node) == Role.STATE else None


def _pointwise_in_torch(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """The kernel's layout follows its input's, which is the compiler's to choose."""
    return torch.nn.functional.linear(x.movedim(1, -1), matrix, bias).movedim(-1, 1)


RULES: Rules = {
    **dict.fromkeys(layers.LAYERS, _as_operator),
    layers.pointwise: lambda node, x, matrix, _, bias: instead(node, _pointwise_in_torch, x, matrix, bias),
}
