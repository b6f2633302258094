"""Batches of meshes in torch_geometric's manner: the points of all of them, one after another along the first axis."""

import copy
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..runtime.loading import delivered


def _entry(graph: Any, name: str) -> Any:
    return graph.get(name) if isinstance(graph, Mapping) else getattr(graph, name, None)


def is_graph(holder: Any) -> bool:
    names = ("num_graphs", "ptr", "edge_index", "face", "pos")
    return not isinstance(holder, Tensor) and any(_entry(holder, name) is not None for name in names)


def mesh_sizes(graph: Any, target: Tensor, number: int) -> list[int] | None:
    """Each mesh's number of points; None if the rows of the target are samples, and not points."""
    meshes = _entry(graph, "num_graphs")
    owner = _entry(graph, "batch")  # each point's mesh
    if len(target) == meshes:
        return None
    if isinstance(owner, Tensor) and owner.shape == target.shape[:1]:
        sizes = owner.bincount(minlength=meshes or 0).tolist()
        if not all(sizes) or (owner.diff() < 0).any():
            raise ValueError(
                f"batch {number} holds meshes that are empty, or whose points are interleaved; expected the points of "
                "each mesh to follow those of the one before, as in torch_geometric."
            )
        return sizes
    if meshes is not None:
        raise ValueError(
            f"batch {number} holds {meshes} meshes, and its target has shape {tuple(target.shape)}; expected a row for "
            "each point, (points, C), or for each mesh. Pass another target_key=, or a function as prepare=."
        )
    return [len(target)] if owner is None and _entry(graph, "num_nodes") == len(target) else None


def graph_on(graph: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """A copy that the model may change, with its floating-point tensors in `dtype`. It is never cut into rows."""

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return delivered(value, device, dtype if value.is_floating_point() else None)

    if isinstance(graph, Mapping):
        return UserDict({name: moved(value) for name, value in graph.items()})
    graph = copy.copy(graph)
    return graph.apply(moved) if hasattr(graph, "apply") else graph
