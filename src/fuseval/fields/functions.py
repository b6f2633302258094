"""Calls the user's models, metrics and maps."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.internals import tree_flatten, tree_unflatten


def by_default(model: Any, **inputs: Any) -> Any:
    """`model(*inputs)`, as it is called when there is no `call=`. An error gets a note that says so."""
    try:
        return model(*inputs.values())
    except (RuntimeError, TypeError, ValueError) as error:
        shapes = [f"{name} of shape {tuple(x.shape)}" for name, x in inputs.items() if isinstance(x, Tensor)]
        note = f"fuseval called model({', '.join(inputs)}) with {', '.join(shapes)}. For another call, pass call=."
        error.add_note(note)
        raise


def declared(function: Callable[..., Any] | None) -> frozenset[str]:
    """The names of a function's parameters; none for a built-in that does not tell."""
    if function is None:
        return frozenset()
    try:
        return frozenset(
            inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
        )
    except ValueError:
        return frozenset()


def mapped(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """`nest` with `function` applied to each of its tensors."""
    leaves, structure = tree_flatten(nest)
    return tree_unflatten([function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)


def user_columns(name: str, value: Any, samples: int) -> dict[str, Tensor]:
    """What a metric returned, as `"sample/<name>"` or `"batch/<name>"`. A dict's values are named `"<name>/<key>"`."""
    if isinstance(value, Mapping):
        parts = (user_columns(f"{name}/{key}", item, samples) for key, item in value.items())
        return {key: column for part in parts for key, column in part.items()}
    value = value.detach() if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
    if value.shape not in ((), (samples,)):
        raise ValueError(f"metric {name!r} returned shape {tuple(value.shape)}; expected ({samples},) or one number.")
    value = value.to(torch.float32 if value.is_mps else torch.float64)
    return {f"{'sample' if value.dim() else 'batch'}/{name}": value.expand(samples).clone()}
