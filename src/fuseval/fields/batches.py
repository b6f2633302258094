"""Finds the condition, the target and the mask in a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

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


def unpack(
    batch: Any, number: int, condition_key: Key, target_key: Key, mask_key: Key | None,
    prepare: Callable[[Any], Any] | None, optional_condition: bool,
) -> tuple[Any, Tensor, Tensor | None]:  # fmt: skip
    """Return the condition, the target and the mask. A batch that holds only its target may lack a condition."""
    mask = None if mask_key is None else _entry(batch, mask_key, "mask_key", number)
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
    return condition, target, mask
