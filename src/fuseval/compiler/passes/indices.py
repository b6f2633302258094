"""Drops the handling of negative indices where there can be none."""

from typing import Any

from torch import fx

from ..normal_forms import from_the_start
from .rules import rewrite


def trust_indices(graph: fx.Graph) -> None:
    rewrite(graph, {from_the_start: _unless_it_points_to_rows})


def _unless_it_points_to_rows(node: fx.Node, index: fx.Node, length: Any) -> fx.Node | None:
    rows = index.meta.get("rows")
    return index if rows and rows.points_to else None
