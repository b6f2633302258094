"""Gathers the statistics of a pass, with a row for each sample at each lead."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.devices import fetched
from ..runtime.columns import ColumnBuffer, Columns
from .scorer import Scorer
from .spectrum import added, power_spectra
from .truth import Place, Truth
from .worst import Worst


class Share(NamedTuple):
    """What one rank found."""

    columns: Columns
    worst: Columns
    groups: dict[tuple[int, int], Any]  # each sample's label, by its batch and its position there
    spectra: Tensor | None
    time: bool  # whether the targets have leads


class Accumulator:
    def __init__(self, scorer: Scorer, keep_worst: int, spectra: bool) -> None:
        self.scorer = scorer
        self.columns = ColumnBuffer()
        self.places: list[Place] = []
        self.worst = Worst(scorer, keep_worst)
        self.keeps_spectra = spectra
        self.spectra: Tensor | None = None
        self.time = False
        self.kinds: tuple[torch.Size, set[str]] | None = None

    def add(self, members: Tensor, truth: Truth) -> None:
        columns = self.scorer.measure(members, truth)
        shape, names = self.kinds = self.kinds or (columns["field"].shape[1:], set(columns))
        if columns["field"].shape[1:] != shape:
            raise ValueError(
                f"the target of batch {truth.place.number}, of shape {tuple(truth.target.shape)}, differs from earlier "
                "ones in its channels or its number of axes."
            )
        if changed := names ^ columns.keys():
            raise ValueError(
                f"metric {min(changed).partition('/')[2]!r} came in another form for batch {truth.place.number}; "
                "expected the same keys each time, and always a value per sample or always one number."
            )
        for name, column in columns.items():
            self.columns.add(name, column)
        self.places.append(truth.place)
        self.time = truth.layout.time
        self.worst.add(members, truth)
        if self.keeps_spectra:
            parts = len(self.scorer.channels.parts) or 1
            self.spectra = added(self.spectra, power_spectra(*self.scorer.physical(members, truth), truth.mask, parts))

    def close(self) -> Share:
        """This rank's share of the pass, on the host."""
        if self.places:
            counts = [len(place.indices) for place in self.places]
            columns = {
                "batch": np.repeat([place.number for place in self.places], counts),
                "lead": np.repeat([place.lead for place in self.places], counts),
                "position": np.concatenate([place.first + np.arange(len(place.indices)) for place in self.places]),
                "index": np.concatenate([place.indices for place in self.places]),
            }
            for name, column in columns.items():
                self.columns.add(name, torch.from_numpy(column))
        groups = {
            (place.number, position): label
            for place in self.places
            for position, label in enumerate(place.groups or (), place.first)
        }
        whole = self.worst.kept | ({} if self.spectra is None else {"spectra": self.spectra})
        worst = dict(zip(whole, fetched(list(whole.values())), strict=True))
        spectra = worst.pop("spectra", None)
        return Share(self.columns.close(), worst, groups, spectra, self.time)
