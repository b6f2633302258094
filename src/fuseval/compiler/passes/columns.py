"""Gives each run of a product's columns a product of its own, where they are only used apart.

The two halves of a gated unit, or a norm's shift and scale, are then whole tensors, and join their kernels' epilogues.
"""

from typing import Any

from torch import fx

from ..internals import aten
from ..nodes import Role, added, shape_of, stage, typed
from ..sizes import is_static
from ..views import RESHAPE, SLICE
from .layer_nodes import part_of

_FEWEST_COLUMNS = 16  # a narrower product wastes lanes


def split_products(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and _is_linear_layer(node):
            whole = next(iter(node.users)) if len(node.users) == 1 else node
            whole = whole if whole.target is RESHAPE and shape_of(whole)[-1:] == shape_of(node)[1:] else node
            if _is_used_in_runs(whole):
                for run in list(whole.users):
                    with graph.inserting_before(run):
                        run.replace_all_uses_with(_own_product(node, run))


def _is_linear_layer(node: Any) -> bool:
    *bias, _, weights = node.args
    fixed = stage(weights) == Role.WEIGHTS and is_static(shape_of(weights))
    return fixed and typed(*node.args) and not node.kwargs and all(shape_of(b) == shape_of(weights)[1:] for b in bias)


def _is_used_in_runs(whole: fx.Node) -> bool:
    last = len(shape_of(whole)) - 1
    runs: list[Any] = list(whole.users)
    if not all(run.target is SLICE and run.args[1] == last and run.args[4:] in ((), (1,)) for run in runs):
        return False
    widths = [shape_of(run)[last] for run in runs]
    fixed = is_static([*widths, *(run.args[2] for run in runs)])
    return fixed and min(widths, default=0) >= _FEWEST_COLUMNS and sum(widths) <= shape_of(whole)[last]


def _own_product(product: Any, run: Any) -> fx.Node:
    *bias, x, weights = product.args
    start = run.args[2]
    width = shape_of(run)[-1]
    factors = *(part_of(b, 0, start, start + width) for b in bias), x, part_of(weights, 1, start, start + width)
    own = added(product, product.target, *factors, shape=(shape_of(x)[0], width))
    return own if shape_of(own) == shape_of(run) else added(run, RESHAPE, own, list(shape_of(run)), shape=shape_of(run))
