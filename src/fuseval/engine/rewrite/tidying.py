"""Drops the ops that a replay does not need, and frees constants from the tensors that gave them their shape."""

import functools
from typing import Any

from torch import fx

from ..internals import UNSAFE_VIEW
from ..tape import Role
from ..watch import aten
from .nodes import Rules, instead


def _same(node: fx.Node, x: fx.Node) -> fx.Node:
    return x


def _copy(node: fx.Node, x: fx.Node, **options: Any) -> fx.Node | None:
    # A copy that is asked for a layout may be there for a kernel's sake.
    return None if options or node.meta["volatile"] or x.meta["volatile"] else x


def _view(node: fx.Node, x: fx.Node, shape: list[int]) -> fx.Node | None:
    # Hoisting and the kernels change strides. Only memory that is written later needs a true view.
    return None if node.meta["volatile"] else instead(node, aten.reshape.default, x, shape)


def _filled(value: float | None, node: fx.Node, like: Any, *args: Any, **options: Any) -> None:
    """Note the constant. One that takes only its shape from another tensor does not wait for that tensor."""
    fill, slot, volatile = args[-1] if value is None else value, node.meta["slot"], node.meta["volatile"]
    node.meta |= {} if volatile else {"fill": fill}
    if isinstance(like, fx.Node):
        node.target, node.args = aten.full.default, (list(slot.shape), fill)
        node.kwargs = {"dtype": slot.dtype, "device": slot.device}
        node.meta["role"] = Role.STATE if volatile else Role.WEIGHTS


_FILLS = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], 1),
    **dict.fromkeys(["full_like", "new_full"], None),
}
RULES: Rules = {
    **{getattr(aten, name).default: functools.partial(_filled, value) for name, value in _FILLS.items()},
    aten.detach.default: _same,
    aten.alias.default: _same,
    aten.clone.default: _copy,
    aten.view.default: _view,
    UNSAFE_VIEW: _view,
}
