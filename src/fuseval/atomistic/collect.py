"""All of a potential's predictions beside their labels."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine.engine import Engine
from .conventions import Convention, target_list
from .e0 import e0_table
from .job import Prediction
from .pairs import scored
from .tally import Tally
from .traversal import traverse

_PATIENCE = 1.0  # seconds that a model's first pass runs before it is worth planning for

# Each model's plans. They hold no weights, and go when the model does.
_ENGINES: dict[int, Engine] = {}


def collect_predictions(
    model: Any,
    loader: Iterable[Any],
    device: torch.device | str | None,
    targets: Sequence[str],
    atomic_energies: Any = None,
    energy_per_atom: bool = True,
    *,
    convention: Convention | str | None = None,
    tune: bool = True,
    compile: bool = False,
    precision: str = "full",
    graphs: bool | None = None,
    process_group: Any = None,
    progress: bool | None = None,
) -> dict[str, tuple[Tensor, Tensor]]:
    """Run `model` over `loader`, and return each target's `(prediction, label)` as flat CPU tensors.

    Labels that are masked, NaN or of zero weight are left out, and so is a target with no data.
    Energies come in float64. The other arguments are those of `AtomisticEvaluator`.
    """
    targets = target_list(targets)
    engine = Engine(tune, compile, precision, graphs, process_group, progress)
    if hasattr(model, "__weakref__"):
        if id(model) not in _ENGINES:
            _ENGINES[id(model)] = Engine()
            weakref.finalize(model, _ENGINES.pop, id(model))
        engine.share(_ENGINES[id(model)])
    table = e0_table(atomic_energies, loader)
    tally = Tally(targets, table, energy_per_atom, sums=False, pairs=targets)
    totals = traverse(
        engine, Prediction(model, device, targets, recurring=False), loader, convention, tally, patience=_PATIENCE
    )
    return {target: scored(*pairs) for target in targets if (pairs := totals.pairs(target))}
