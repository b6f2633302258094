"""Gives the ops that depend on strides those of the recording. The other rules may have changed them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from ..internals import CPU_ATTENTION, UNSAFE_VIEW
from ..watch import aten
from .nodes import Rules, instead


def _as_recorded(x: Tensor, strides: Sequence[int]) -> Tensor:
    return x if x.stride() == tuple(strides) else x.new_empty_strided(x.shape, strides).copy_(x)


def _restore(inputs: int, node: fx.Node) -> None:
    """At the tensor that owns the memory, so that its views and the writes to it follow."""
    owner: Any
    for owner in node.args[:inputs]:
        while owner.all_input_nodes and not ((slot := owner.meta.get("slot")) and slot.base == slot.number):
            owner = owner.all_input_nodes[0]
        if owner.op == "call_function" and owner.target is not _as_recorded:
            with node.graph.inserting_after(owner):
                restored = instead(owner, _as_recorded, owner, list(owner.meta["slot"].strides))
            owner.replace_all_uses_with(restored)
            restored.update_arg(0, owner)


_OF_ONE_INPUT = (
    *(aten.view.default, UNSAFE_VIEW, aten.view.dtype, aten.view_as_complex.default, aten.as_strided.default),
    aten.native_group_norm.default,
)
RULES: Rules = {
    **dict.fromkeys(_OF_ONE_INPUT, lambda node, *_, **__: _restore(1, node)),
    CPU_ATTENTION: lambda node, *_, **__: _restore(3, node),
}
