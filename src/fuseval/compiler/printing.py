"""A graph as text."""

from torch import Tensor, fx

from .nodes import is_tensor, name_of, shape_of, stage

_CODE = "<code>"  # stands for a kernel's tensor of instructions


def listing(graph: fx.Graph) -> str:
    """A line for each node: its stage, its name and shape, and its call. `n[0]`, `n[1]`, ... are the sizes."""
    return "\n".join(map(_line, graph.nodes))


def _line(node: fx.Node) -> str:
    shape = f": {list(shape_of(node))}" if is_tensor(node) else ""
    line = f"{(stage(node).name or '').lower():<8}{node.name}{shape}"
    if node.op == "placeholder":
        return line
    args = fx.node.map_aggregate(node.args, lambda value: _CODE if isinstance(value, Tensor) else value)
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    return f"{line} = {name_of(node)}({', '.join(arguments).replace(repr(_CODE), _CODE)})"
