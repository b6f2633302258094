"""A batch of structures as the compiler sees it: tensors with row axes, and nothing else that could go stale."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from ..compiler import Rows
from ..compiler.tracing.recorder import refuse
from .structures import Structures

_ROWS = {
    "structure": Rows("structures"),
    "cell": Rows("structures"),
    "counts": Rows("structures", counts="atoms"),
    "ptr": Rows("structures", starts="atoms"),
    "atom": Rows("atoms"),
    "owner": Rows("atoms", points_to="structures"),
    "edge": Rows("edges"),
    "edges": Rows("edges", axis=1, points_to="atoms"),
}
# What torch_geometric's batches, and MACE's copy of them, note beside their fields.
_GRAPH_COUNTS = "_num_graphs", "__num_graphs__"
_COLLATION = "_slice_dict", "_inc_dict", "__slices__", "__cumsum__", "__num_nodes_list__"


class Withheld(Mapping[Any, Any]):
    """Stands for a list or a dict, which differs from batch to batch where a trace can't follow."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getitem__(self, *_: Any) -> NoReturn:
        refuse(f"the model reads the list or dict {self.name!r} of its batch")

    __iter__ = __len__ = __getitem__


def rows_of(structures: Structures) -> dict[str, Rows]:
    """By the name of each tensor."""
    assert structures.shape is not None
    return {name: _ROWS[structures.shape.kinds[name]] for name in structures.tensor_names}


def for_tracing(like: Structures, tensors: Sequence[Tensor]) -> Structures:
    """A batch like this one, with other tensors of any sizes."""
    fields = like.fields | dict(zip(like.tensor_names, tensors, strict=True))
    fields |= {name: Withheld(name) for name, value in fields.items() if isinstance(value, list | Mapping)}
    return Structures(like.template, fields, like.convention, like.origins, cut=like.cut, regrouped=True)


def recount(batch: Any, structures: int) -> None:
    """Mend what a copy of the loader's batch object still says about the loader's batch."""
    for holder in (batch, vars(batch).get("_store")) if hasattr(batch, "__dict__") else ():
        notes = getattr(holder, "__dict__", {})
        notes |= {name: structures for name in _GRAPH_COUNTS if name in notes}
        notes |= {name: Withheld(name) for name in _COLLATION if name in notes}
