"""What an op's schema and tags say about it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..internals import Argument, is_composite, schema_arguments

# These share their input's memory, though their schemas don't say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_SWITCHES = "train", "training", "dropout", "dropout_p", "use_input_stats"


class Schema(NamedTuple):
    name: str  # without the namespace and the overload
    arguments: list[Argument]
    written: list[str]  # the arguments that it may write to
    view: bool
    draws: bool
    dynamic: bool  # the shape of its result may depend on values
    reshapes_in_place: bool
    composite: bool


@functools.cache
def schema_of(op: Any) -> Schema:
    name = op.__name__.partition(".")[0]
    arguments = schema_arguments(op)
    # Batch norm updates its running statistics, though its schema does not say so.
    written = [a.name for a in arguments if a.written or (a.name.startswith("running_") and "backward" not in name)]
    return Schema(
        name,
        arguments,
        written,
        view=op.is_view or name in _UNDECLARED_VIEWS,
        draws=torch.Tag.nondeterministic_seeded in op.tags,
        dynamic=torch.Tag.dynamic_output_shape in op.tags,
        reshapes_in_place=torch.Tag.inplace_view in op.tags,
        composite=op.namespace == "aten" and is_composite(op),
    )


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments of a call, in the schema's order and with its defaults."""
    return {
        argument.name: args[position] if position < len(args) else kwargs.get(argument.name, argument.default)
        for position, argument in enumerate(schema_of(op).arguments)
    }


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that this call writes to."""
    if not schema_of(op).written:
        return []
    arguments = by_name(op, args, kwargs)
    names = [] if is_switched_off(arguments) else schema_of(op).written
    return [arguments[name] for name in names if arguments[name] is not None]


def is_switched_off(arguments: Mapping[str, Any]) -> bool:
    """Whether an op that may draw or update statistics is told not to, as dropout is in eval mode."""
    return any(switch is not None and not switch for switch in map(arguments.get, _SWITCHES))
