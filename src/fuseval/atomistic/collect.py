"""All of a potential's predictions beside their labels."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.runtime import Runtime
from .accumulator import Accumulator
from .conventions import Convention, target_list
from .fitting import reference_energies
from .pairs import scored
from .prediction import Prediction
from .traversal import traverse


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
    runtime = Runtime(tune, compile, precision, graphs, process_group, progress)
    table = reference_energies(atomic_energies, model, loader, convention)
    accumulator = Accumulator(targets, table, energy_per_atom, sums=False, pairs=targets)
    totals = traverse(runtime, Prediction(model, device, targets, recurring=False), loader, convention, accumulator)
    return {target: scored(*pairs) for target in targets if (pairs := totals.pairs(target))}
