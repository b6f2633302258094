"""Has what depends on the time alone computed for all times at once, a time in each row."""

import operator

from torch import Tensor, fx

from ..nodes import Role, added, dense_meta, is_tensor, meta_of, shape_of, stage
from ..views import EXPAND

STEP = "step"  # the placeholder for the time's row in the table


def tabulate_time(graph: fx.Graph) -> None:
    """The step then picks its row. Where the time stage does not work row by row, it becomes part of the step."""
    timed = [node for node in graph.nodes if stage(node) == Role.TIME]
    if not timed:
        return
    rows = shape_of(timed[0])[0]
    results = [node for node in timed if any(stage(user) == Role.STATE for user in node.users)]
    row_by_row = all("rows" in node.meta for node in timed)
    if not (row_by_row and all(is_tensor(node) and shape_of(node)[0] == rows for node in results)):
        for node in timed:
            node.meta["role"] = Role.STATE.value
        return
    with graph.inserting_before(timed[0]):
        step = graph.placeholder(STEP)
        step.meta["role"] = Role.STATE.value
    for node in results:
        users = [user for user in node.users if stage(user) == Role.STATE]
        with graph.inserting_before(node.next):
            row = added(node, operator.getitem, added(node, by_row, node), step)
            row.meta["tensor"] = dense_meta((1, *shape_of(node)[1:]), meta_of(node))
            column = added(node, EXPAND, row, list(shape_of(node)), shape=shape_of(node))
        for user in users:
            user.replace_input_with(node, column)


def by_row(column: Tensor) -> tuple[Tensor, ...]:
    return column.unsqueeze(1).unbind()
