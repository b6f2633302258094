"""Has the kernel that finishes a velocity take the solver's step too."""

import torch
from torch import fx

from ..internals import aten
from ..nodes import Role, added, dense_meta, meta_of, shape_of, stage
from ..views import RESHAPE
from .formulas import formula_for

# The placeholders in `start + size * velocity`.
START = "step_start"
SIZE = "step_size"


def append_step(graph: fx.Graph) -> None:
    """Unless the velocity comes straight from a library's kernel, after which the solver's own is as good."""
    (output,) = graph.find_nodes(op="output")
    velocity = last = output.args[0][0]
    while last.target is RESHAPE:
        last = last.args[0]
    if stage(last) != Role.STATE or meta_of(last).dtype is not torch.float32 or formula_for(last) is None:
        return
    shape = shape_of(velocity)
    with graph.inserting_before(next(iter(graph.nodes))):
        start = graph.placeholder(START)
        size = graph.placeholder(SIZE)
    start.meta.update(role=Role.STATE.value, tensor=dense_meta(shape, meta_of(velocity)))
    size.meta.update(role=Role.STATE.value, tensor=dense_meta((), meta_of(velocity)))
    with graph.inserting_before(output):
        change = added(velocity, aten.mul.Tensor, velocity, size, shape=shape)
        output.args = ([added(velocity, aten.add.Tensor, start, change, shape=shape)],)
