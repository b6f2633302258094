"""The passes that rewrite a graph, in the order in which they run."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from ..analyses.rounding import mark_delicate_values
from ..fusion import fuse_rows
from ..nodes import remove_dead_nodes
from ..printing import listing
from ..triton import AROUND_PRODUCTS, append_step, fuse_for_triton
from .columns import split_products
from .contractions import use_contractions
from .copies import use_copy_kernel
from .epilogues import fuse_epilogues
from .fourier import truncate_transforms
from .gathers import multiply_fewer_rows
from .hoisting import tabulate_time
from .identities import drop_identities
from .in_place import write_in_place
from .indices import trust_indices
from .layers import multiply_in_bfloat16, use_layer_kernels
from .layouts import restore_layouts
from .moments import use_moments
from .norms import spell_out_norms
from .products import use_product_kernels
from .rules import rewrite
from .strides import follow_strides


@dataclass(frozen=True)
class Optimizations:
    """What the passes may do, beside hoisting."""

    kernels: bool = False  # our layers and epilogues, on the CPU
    row_fusion: bool = False  # row programs, for graphs with many narrow rows; it needs `kernels`
    winograd: bool = False
    outputs_escape: bool = False  # unseen Python gets the results, and may compare them
    bfloat16: bool = False  # for the products in our linear layers
    inductor: bool = False
    triton: bool = False  # generated kernels, on a GPU
    step: bool = False  # the call gives a velocity, and its last generated kernel may take the solver's step


class Pass(NamedTuple):
    name: str
    run: Callable[[fx.Graph, Optimizations], fx.Graph | None]  # returns a new graph, or changes the one it is given
    needs: str | None = None  # a field of `Optimizations`


PASSES = [
    Pass("indices", lambda graph, _: trust_indices(graph)),
    Pass("identities", lambda graph, _: drop_identities(graph)),
    Pass("time", lambda graph, _: tabulate_time(graph)),
    Pass("rounding", lambda graph, o: mark_delicate_values(graph, o.outputs_escape), "kernels"),
    Pass("norms", lambda graph, _: spell_out_norms(graph), "row_fusion"),
    Pass("contractions", lambda graph, _: use_contractions(graph), "row_fusion"),
    Pass("gathers", lambda graph, _: multiply_fewer_rows(graph), "row_fusion"),
    Pass("columns", lambda graph, _: split_products(graph), "kernels"),
    Pass("layers", lambda graph, o: use_layer_kernels(graph, o.winograd), "kernels"),
    Pass("fourier", lambda graph, _: truncate_transforms(graph), "kernels"),
    Pass("libraries", lambda graph, _: rewrite(graph, AROUND_PRODUCTS), "triton"),
    Pass("step", lambda graph, o: append_step(graph) if o.step else None, "triton"),
    Pass("triton", lambda graph, _: fuse_for_triton(graph), "triton"),
    Pass("layouts", lambda graph, _: restore_layouts(graph)),
    Pass("rows", lambda graph, _: fuse_rows(graph), "row_fusion"),
    Pass("products", lambda graph, _: use_product_kernels(graph), "kernels"),
    Pass("bfloat16", lambda graph, _: multiply_in_bfloat16(graph), "bfloat16"),
    Pass("strides", lambda graph, _: follow_strides(graph), "kernels"),
    Pass("moments", lambda graph, _: use_moments(graph), "kernels"),
    Pass("epilogues", lambda graph, _: fuse_epilogues(graph), "kernels"),
    Pass("copies", lambda graph, _: use_copy_kernel(graph), "kernels"),
    Pass("in place", lambda graph, _: write_in_place(graph), "kernels"),
]


def optimize(graph: fx.Graph, optimizations: Optimizations) -> fx.Graph:
    _show("trace", graph)
    for name, run, needs in PASSES:
        if needs is None or getattr(optimizations, needs):
            graph = run(graph, optimizations) or graph
            remove_dead_nodes(graph)
            _show(name, graph)
    return graph


def _show(name: str, graph: fx.Graph) -> None:
    if os.environ.get("FUSEVAL_PRINT_GRAPHS") == "1":
        print(f"--- after {name}", listing(graph), sep="\n", file=sys.stderr)
