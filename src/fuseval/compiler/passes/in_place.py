"""Lets a write to a part of a tensor happen in place again, where nothing needs the tensor as it was.

This pass comes last, since nodes can't move after it.
"""

from typing import Any

from torch import Tensor, fx

from ..internals import aten
from ..nodes import allocates, stage
from ..pausing import stand_ins
from ..views import PERMUTE, RESHAPE, SELECT, SLICE


def _write_slice(whole: Tensor, part: Tensor, *span: Any) -> Tensor:
    SLICE(whole, *span).copy_(part)
    return whole


def _write_select(whole: Tensor, part: Tensor, axis: int, index: int) -> Tensor:
    whole.select(axis, index).copy_(part)
    return whole


_IN_PLACE = {aten.slice_scatter.default: _write_slice, aten.select_scatter.default: _write_select}


def write_in_place(graph: fx.Graph) -> None:
    earlier: set[fx.Node] = set()
    kept: set[fx.Node] = set()  # from before a pause, after which the rest may run more than once

    def is_done_with(node: fx.Node, but: fx.Node | None = None) -> bool:
        """Whether all that reads this memory has run. A later stage has not; an unknown function may give a view."""
        return all(
            user in earlier
            and stage(user) == stage(node)
            and (is_done_with(user) if user.target in (RESHAPE, PERMUTE, SLICE, SELECT) else allocates(user))
            for user in node.users
            if user is not but
        )

    for node in graph.nodes:
        if node.target is stand_ins:
            kept = earlier.copy()
        if node.target in _IN_PLACE and node.args[0] not in kept:
            whole, part = node.args[:2]
            if whole is not part and allocates(whole) and stage(whole) == stage(node) and is_done_with(whole, node):
                node.target = _IN_PLACE[node.target]
                node.meta["owns_its_memory"] = True
        earlier.add(node)
