"""Recognises The Well's data sets, batches and normalizations. Its package is never imported."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset


def is_well_batch(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "input_fields" in batch and "output_fields" in batch


def is_well_normalization(normalizer: Any) -> bool:
    return hasattr(normalizer, "denormalize_flattened")


def well_dataset(loader: Any) -> Any:
    """The `WellDataset` behind a loader, or None."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    kinds = {kind.__name__ for kind in type(dataset).__mro__}
    if "DeltaWellDataset" in kinds:
        raise ValueError(
            "the targets of a DeltaWellDataset are increments; expected states. Validate on a WellDataset, with "
            "RolloutEvaluator and increments=True."
        )
    return dataset if "WellDataset" in kinds else None


def field_names(dataset: Any) -> list[str]:
    """A name for each channel."""
    return [name for names in dataset.metadata.field_names.values() for name in names]


def affine_map(normalization: Any, increments: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the scale of each channel, or of its increments."""
    suffix = "_delta" if increments else ""
    if hasattr(normalization, "flattened_rmss"):
        scale = getattr(normalization, f"flattened_rmss{suffix}")["variable"]
        return torch.zeros_like(scale), scale
    mean, scale = (getattr(normalization, f"flattened_{name}{suffix}")["variable"] for name in ("means", "stds"))
    return mean, scale


def inputs_of(batch: Any, normalization: Any) -> tuple[Tensor, Tensor | None]:
    """The `(B, T, *grid, C)` history and the `(B, *grid, C)` constant fields, under `normalization` if there is one."""
    history = batch["input_fields"]
    constants = batch.get("constant_fields")
    if normalization is not None:
        history = normalization.normalize_flattened(history, "variable")
        constants = None if constants is None else normalization.normalize_flattened(constants, "constant")
    return history, constants


def stacked(history: Tensor, constants: Tensor | None) -> Tensor:
    """What The Well's models take: `(B, T * C + constants, *grid)`."""
    return torch.cat([part.movedim(-1, 1) for part in (*history.unbind(1), constants) if part is not None], 1)
