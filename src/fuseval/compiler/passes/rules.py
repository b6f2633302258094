"""Rewrites a graph node by node."""

import contextlib

from torch import fx

from ..nodes import Rules, is_tensor
from ..sizes import Inexact


def rewrite(graph: fx.Graph, rules: Rules) -> None:
    """A rule takes a node of its target and that node's arguments, and returns a better node or None.

    New nodes go before the old one. Rules don't see a node that takes a float which changes between passes.
    """
    for node in list(graph.nodes):
        rule = rules.get(node.target)
        if rule is None or any(source.op == "placeholder" and not is_tensor(source) for source in node.all_input_nodes):
            continue
        with graph.inserting_before(node), contextlib.suppress(Inexact):
            if better := rule(node, *node.args, **node.kwargs):
                node.replace_all_uses_with(better)
                graph.erase_node(node)
