"""Pairs the labels with the predictions of one file or two."""

import itertools
import pickle
import sys
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from torch import Tensor
from tqdm import tqdm

from ..atomistic.conventions import MECHANICAL
from .files import side_by_side
from .keys import Key
from .labels import group_of, stacked
from .sides import Keys, Sides
from .survey import Named, Record, Survey, first_of

OPTIONS = "ref", "pred"  # how the command line starts the options of each side
_FRAMES = 256  # in memory at a time


class Chunk(NamedTuple):
    numbers: list[np.ndarray]
    groups: list[str | None]
    labels: dict[str, Tensor]
    predictions: dict[str, Tensor]


class Pairing:
    """Iterates over chunks of frames, any number of times.

    The names are known only after the last frame. Parsing is nearly all the work, and a pipe can be read just once,
    so the numbers wait in `spool`, a temporary file, until then.
    """

    def __init__(self, paths: Sequence[str], named: Sequence[Named], by: str, spool: IO[bytes]) -> None:
        self.paths = paths
        self.survey = Survey(named)
        self.grouped = False
        self._spool = spool
        self._chunks = 0
        records = self._records(by)
        while chunk := list(itertools.islice(records, _FRAMES)):
            pickle.dump(chunk, spool, pickle.HIGHEST_PROTOCOL)
            self._chunks += 1

        self.sides = Sides(self.survey)
        self.targets = [target for target in MECHANICAL if target in self.sides.labels.keys() & self.sides.predictions]
        self._require_targets()
        self.labels = self._settled(0)
        self.predictions = self._settled(1)

    def __iter__(self) -> Iterator[Chunk]:
        self._spool.seek(0)
        for index in range(self._chunks):
            records, groups = zip(*pickle.load(self._spool), strict=True)
            numbers = [record.numbers for record in records]
            labels = [first_of(record.labels, self.labels) for record in records]
            predictions = [first_of(record.values, self.predictions) for record in records]
            for number, (own, predicted) in enumerate(zip(labels, predictions, strict=True), index * _FRAMES):
                for target in own:
                    if target not in predicted and not np.isnan(own[target]).all():
                        raise ValueError(
                            f"frame {number} has a reference {target} but no prediction, unlike other frames"
                        )
            names = [sys.intern(group) or None for group in groups]
            yield Chunk(numbers, names, stacked(numbers, labels), stacked(numbers, predictions))

    def found(self) -> str:
        """All names of the frames, for a message."""
        return ", ".join(dict.fromkeys(str(name) for _, name in self.survey.names)) or "nothing but atoms"

    def unscored(self, targets: Sequence[str]) -> list[str]:
        """The names that look like a label or a prediction, and serve none of `targets`."""
        keys = [key for side in (self.labels, self.predictions) for target in targets for key in side[target]]
        used = {(key.file, key.name) for key in keys}
        likely = self.survey.numeric | {(key.file, key.name) for key in self.survey.broken if key.known}
        return [
            f"{name} in {self.paths[file]}" if len(self.paths) > 1 else name
            for file, name in self.survey.names
            if (file, name) in likely - used
        ]

    def _records(self, by: str) -> Iterator[tuple[Record, str]]:
        frames = side_by_side(self.paths, by)
        for group in tqdm(frames, "reading", unit=" frames", delay=1, leave=False, disable=None):
            value = group_of(group[0].values, by)
            name = "" if value is None or isinstance(value, np.ndarray) else str(value)
            self.grouped |= bool(name)
            yield self.survey.add(group), name

    def _require_targets(self) -> None:
        for side, named in zip(("reference", "prediction"), self.survey.named, strict=True):
            for target, names in named.items():
                if target not in self.targets:
                    raise ValueError(
                        f"no frame pairs the {side} {target} {','.join(names)!r} with a counterpart; "
                        f"the frames have {self.found()}"
                    )
        if not self.targets:
            raise ValueError(
                f"no quantity has both a reference and a prediction; the frames have {self.found()}. "
                "Name the two sides with --ref-energy, --pred-energy and so on, or give each a file"
            )

    def _settled(self, side: int) -> Keys:
        return {target: self.sides.settled(side, target, f"--{OPTIONS[side]}-{target}") for target in self.targets}


def listed(keys: Sequence[Key]) -> str:
    return ", ".join(key.name for key in keys)
