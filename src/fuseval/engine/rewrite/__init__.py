"""Rewrites a traced graph to use faster kernels.

A rule takes a node and its arguments, and returns a better node or None.
"""

from torch import fx

from ..plan import Plan
from . import compiled, epilogues, fourier, indexing, layers, layouts, tidying
from .nodes import inherit_role, stage

__all__ = ["optimise", "stage"]


def optimise(graph: fx.Graph, plan: Plan) -> None:
    """Rewrite `graph` in place, and give every node its role."""
    rounds = [
        (tidying.RULES, True),
        (layers.RULES | indexing.RULES, plan.kernels),
        (fourier.RULES, plan.kernels and not plan.compiled),
        (layouts.RULES, True),
        (epilogues.RULES, plan.kernels and not plan.fused),
        (compiled.RULES, plan.compiled),
    ]
    graph.eliminate_dead_code()
    for rules in (rules for rules, wanted in rounds if wanted):
        for node in list(graph.nodes):
            inherit_role(node)
            rule = rules.get(node.target)
            with graph.inserting_before(node):
                better = rule and rule(node, *node.args, **node.kwargs)
            if better:
                node.replace_all_uses_with(better)
                graph.erase_node(node)
        graph.eliminate_dead_code()
