"""What the rules know about a node, and how they add one."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..tape import Role

Rules = dict[Any, Callable[..., fx.Node | None]]


def stage(node: fx.Node) -> Role:
    """The stage that computes a node: that of its one role, or else the step."""
    role = node.meta.get("role", Role.STATE)
    return Role(role) if role in (Role.WEIGHTS, Role.CONTEXT, Role.TIME) else Role.STATE


def inherit_role(node: fx.Node) -> None:
    if node.op == "call_function":
        roles = (int(source.meta["role"]) for source in node.all_input_nodes)
        node.meta["role"] = functools.reduce(int.__or__, roles, int(node.meta.get("role", 0)))


def _reads_volatile(node: fx.Node) -> bool:
    return any(source.meta.get("volatile") for source in node.all_input_nodes)


def added(node: fx.Node, target: Callable[..., Any], *args: Any, shape: Sequence[int] | None = None) -> fx.Node:
    """A new node before `node`, for a value of its own. With a `shape`, it has the dtype of `node`."""
    new = node.graph.call_function(target, args)
    new.meta["volatile"] = _reads_volatile(new)  # it may be a view
    if shape is not None:
        new.meta["slot"] = replace(node.meta["slot"], shape=tuple(shape))
    inherit_role(new)
    return new


def instead(node: fx.Node, target: Callable[..., Any], *args: Any) -> fx.Node:
    """A new node for the value of `node`."""
    new = node.graph.call_function(target, args)
    new.meta.update(node.meta)
    inherit_role(new)
    return new


def shape_of(node: Any) -> tuple[int, ...]:
    """Empty for anything but a tensor."""
    return node.meta["slot"].shape if isinstance(node, fx.Node) and "slot" in node.meta else ()


def contiguous(shape: Sequence[int]) -> list[int]:
    """The strides of such a tensor."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def typed(*nodes: fx.Node | None, dtype: torch.dtype = torch.float32) -> bool:
    """Whether those that are given have this dtype, and are not empty."""
    return all(n is None or (n.meta["slot"].dtype == dtype and 0 not in n.meta["slot"].shape) for n in nodes)


def absorbs(node: Any, *targets: Any) -> bool:
    """Whether `node` is such a call, and its only user may do its work later."""
    return isinstance(node, fx.Node) and node.target in targets and len(node.users) == 1 and not _reads_volatile(node)
