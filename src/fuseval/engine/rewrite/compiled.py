"""Makes the step's layer kernels callable from Inductor's code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn import layers
from ..tape import Role
from .nodes import Rules, instead, stage


@functools.cache
def _operator(kernel: Callable[..., Tensor]) -> Any:
    custom = torch.library.custom_op(f"fuseval::{kernel.__name__}", kernel, mutates_args=())
    custom.register_fake(lambda x, *args: x.new_empty_strided(*args[-4:-2]))
    return getattr(torch.ops.fuseval, kernel.__name__).default


def _as_operator(node: fx.Node, *args: Any) -> fx.Node | None:
    return instead(node, _operator(node.target), *args) if stage(node) == Role.STATE else None


RULES: Rules = dict.fromkeys(layers.LAYERS, _as_operator)
