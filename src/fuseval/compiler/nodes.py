"""What analyses and passes know about a node of the graph, and how they add one.

The graph is a `torch.fx.Graph` in which nothing is overwritten, so a node can move, or go if nobody uses it.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .sizes import Dim, Shape, contiguous
from .tracing.schemas import by_name, schema_of
from .tracing.trace import TensorMeta

Rules = dict[Any, Callable[..., fx.Node | None]]


class Role(enum.IntFlag):
    """What a value depends on, beside the weights."""

    WEIGHTS = 0
    CONTEXT = 1  # inputs that stay the same over a row's calls, and the number of rows
    TIME = 2
    STATE = 4  # inputs that change with every call


def stage(node: fx.Node) -> Role:
    """The stage that computes a node: that of its one role, or else the step."""
    role = node.meta["role"]
    return Role(role) if role <= Role.TIME else Role.STATE


def role_of(sources: Sequence[fx.Node]) -> int:
    role = 0
    for source in sources:
        role |= source.meta["role"]
    return role


def added(node: fx.Node, target: Callable[..., Any], *args: Any, shape: Sequence[Dim] | None = None) -> fx.Node:
    """A new node before `node`, for a value of its own. With a `shape`, it has the dtype of `node`."""
    new = node.graph.call_function(target, args)
    new.meta["role"] = role_of(new.all_input_nodes)
    if shape is not None:
        new.meta["tensor"] = dense_meta(tuple(shape), meta_of(node))
    return new


def instead(node: fx.Node, target: Callable[..., Any], *args: Any) -> fx.Node:
    """A new node for the value of `node`."""
    new = node.graph.call_function(target, args)
    new.meta.update(node.meta)
    new.meta["role"] |= role_of(new.all_input_nodes)
    return new


def remove_dead_nodes(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not node.meta.get("effect"):
            graph.erase_node(node)


def meta_of(node: Any) -> TensorMeta:
    return node.meta["tensor"]


def dense_meta(shape: Shape, like: TensorMeta, dtype: torch.dtype | None = None) -> TensorMeta:
    return TensorMeta(shape, dtype or like.dtype, like.device, tuple(contiguous(shape)))


def is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and "tensor" in value.meta


def shape_of(node: Any) -> Shape:
    """Empty for anything but a tensor."""
    return meta_of(node).shape if is_tensor(node) else ()


def name_of(node: Any) -> str:
    """The name of its aten op without the overload, or of its function. Empty for anything else."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return ""
    return schema_of(node.target).name if is_aten(node) else node.target.__name__  # type: ignore[union-attr]


def is_aten(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten"


def allocates(node: Any) -> bool:
    """Whether its result is sure to share no memory with a tensor that is still in use."""
    if "channels" in node.meta or node.meta.get("owns_its_memory"):
        return True
    return is_aten(node) and not schema_of(node.target).view


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by the names in its schema."""
    return by_name(node.target, node.args, node.kwargs)


def typed(*nodes: fx.Node | None, dtype: torch.dtype = torch.float32) -> bool:
    """Whether those that are given are CPU tensors of this dtype, and not empty."""
    metas = [node.meta.get("tensor") for node in nodes if node is not None]
    return all(meta and meta.dtype == dtype and meta.device.type == "cpu" and 0 not in meta.shape for meta in metas)


def absorbs(node: Any, *targets: Any) -> bool:
    """Whether `node` is such a call, and its only user may do its work."""
    return isinstance(node, fx.Node) and node.target in targets and len(node.users) == 1
