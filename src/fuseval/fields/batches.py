"""Finds the condition, the target and the mask in a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .masks import boolean_mask

Key = str | int


def _entry(batch: Any, key: Key, option: str, number: int) -> Any:
    if isinstance(batch, Tensor):
        raise TypeError(f"batch {number} is a bare tensor. Pass prepare=, a function that returns (condition, target).")
    if isinstance(batch, Sequence):
        if isinstance(key, str) and key in getattr(batch, "_fields", ()):
            return getattr(batch, key)
        if isinstance(key, str) or not -len(batch) <= key < len(batch):
            raise (TypeError if isinstance(key, str) else IndexError)(
                f"batch {number} is a {type(batch).__name__} of {len(batch)} items, which has no item {key!r}. "
                f"Pass an index as {option}=, or a function as prepare=."
            )
    elif hasattr(batch, "keys") and key not in batch:
        present = ", ".join(map(repr, batch.keys()))
        raise KeyError(f"batch {number} has no key {key!r}; it has {present}. Pass {option}=")
    return batch[key]


def _cuts_across_meshes(graph: Any, rows: int) -> bool:
    """Whether `graph` holds meshes in torch_geometric's manner, and `rows` is not one for each of them."""
    entry = graph.get if isinstance(graph, Mapping) else lambda name: getattr(graph, name, None)
    if (meshes := entry("num_graphs")) is not None:
        return rows != meshes
    if all(entry(name) is None for name in ("ptr", "edge_index", "face", "pos")):
        return False
    owner = entry("batch")  # each point's mesh
    return owner.shape == (rows,) if isinstance(owner, Tensor) else entry("num_nodes") == rows


def unpack(
    batch: Any, number: int, condition_key: Key, target_key: Key, mask_key: Key | None,
    prepare: Callable[[Any], Any] | None, optional_condition: bool,
) -> tuple[Any, Tensor, Tensor | None]:  # fmt: skip
    """Return the condition, the target and the boolean mask. A batch of only a target may lack a condition."""
    mask = None if mask_key is None else boolean_mask(_entry(batch, mask_key, "mask_key", number))
    if prepare is not None:
        prepared = prepare(batch)
        if not isinstance(prepared, tuple | list) or len(prepared) != 2:
            raise TypeError("prepare must return a pair: (condition, target).")
        condition, target = prepared
    else:
        target = _entry(batch, target_key, "target_key", number)
        alone = optional_condition and isinstance(batch, Mapping | Sequence) and len(batch) == 1 + (mask is not None)
        condition = None if alone else _entry(batch, condition_key, "condition_key", number)
    if not isinstance(target, Tensor) or target.dim() == 0:
        raise TypeError(f"the target of batch {number} is a {type(target).__name__}; expected a tensor (B, C, *grid).")
    holders = [batch, condition, *(batch if isinstance(batch, tuple | list) else ())]
    if any(_cuts_across_meshes(holder, len(target)) for holder in holders):
        raise ValueError(
            f"batch {number} holds meshes, and its target of shape {tuple(target.shape)} does not have a row for each "
            "mesh; expected (B, C, *grid). Meshes are not supported. If all have the same number of points, pass "
            "prepare=, a function that returns the condition and a target of shape (B, C, points)."
        )
    return condition, target, mask
