"""Hands the loader's own batches, with the model's own outputs, to a trainer's loss."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.workload import Outputs
from .conventions import TARGETS
from .prediction import RAW
from .structures import Origin, Structures

Loss = Callable[[dict[str, Tensor], Any], Any]  # of a batch's outputs and the batch


def as_loaded(structures: Structures, outputs: Outputs) -> Iterator[tuple[Origin, dict[str, Tensor]]]:
    """Undo the merging of batches. The outputs have the model's own keys, shapes and signs."""
    convention = structures.convention
    sizes = [origin.size for origin in structures.origins]
    raw = {name.removeprefix(RAW): value for name, value in outputs.items() if name.startswith(RAW)}
    shape = structures.shape if len(sizes) > 1 else None
    atoms = [] if shape is None else np.add.reduceat(shape.atoms, np.cumsum([0, *sizes[:-1]])).tolist()
    parts = {}
    for target, value in raw.items():
        rows = atoms if TARGETS[target].per_atom else sizes
        split = value.split([len(value) // sum(rows) * some for some in rows]) if atoms else [value]
        parts[convention.outputs.get(target, target)] = split
    for number, origin in enumerate(structures.origins):
        yield origin, {key: split[number].clone() for key, split in parts.items()}


def loss_values(loss: Loss, structures: Structures, outputs: Outputs) -> Iterator[Tensor]:
    """Each batch's loss, once for each of its structures."""
    for origin, own in as_loaded(structures, outputs):
        with torch.no_grad():
            value = loss(own, origin.batch())
        if value is None or isinstance(value, tuple | dict) or torch.as_tensor(value).numel() != 1:
            raise ValueError(f"loss returned {value!r:.80}; expected one number for the batch.")
        tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        yield tensor.reshape(1).repeat(origin.size)
