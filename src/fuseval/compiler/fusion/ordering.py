"""Orders a graph's nodes so that scatters share a sweep over their rows."""

from collections.abc import Iterator

from torch import fx

from ..nodes import shape_of
from ..normal_forms import INDEX_ADD


def scatters_together(graph: fx.Graph) -> Iterator[fx.Node]:
    """A scatter's first reader ends its row program. So readers wait for later scatters that don't need them.

    Otherwise the order stays, since work that comes early has to pass its results on through memory.
    """
    rows = None  # of the scatters that are open
    late: set[fx.Node] = set()  # these, and what depends on them
    held: list[fx.Node] = []  # since the last of them
    for node in graph.nodes:
        is_late = not late.isdisjoint(node.all_input_nodes)
        if node.target is INDEX_ADD and not is_late and shape_of(node.args[2]) == rows:
            yield from (other for other in held if other not in late)
            yield node
            held = [other for other in held if other in late]
            late.add(node)
        elif node.target is INDEX_ADD or node.op == "output" or node.meta.get("effect"):
            yield from (*held, node)
            rows = shape_of(node.args[2]) if node.target is INDEX_ADD else None
            held = []
            late = {node}
        else:
            held.append(node)
            if is_late:
                late.add(node)
