"""Pairs the labels with the predictions of one file or two."""

import itertools
import pickle
import sys
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from torch import Tensor
from tqdm import tqdm

from ..atomistic.conventions import MECHANICAL, TARGETS
from .files import side_by_side
from .keys import Key
from .labels import group_of, merged
from .sides import Keys, Sides
from .survey import Named, Record, Survey

OPTIONS = "ref", "pred"  # how the command line starts the options of each side
_FRAMES = 256  # in memory at a time


class Chunk(NamedTuple):
    """Frames, ready for scoring."""

    numbers: np.ndarray
    counts: list[int]
    groups: list[str | None]
    labels: dict[str, Tensor]
    predictions: dict[str, Tensor]


class _Stack(NamedTuple):
    """Records end to end, with NaN for a frame that lacks a key."""

    numbers: np.ndarray
    counts: list[int]
    groups: Sequence[str]
    values: dict[Key, np.ndarray]
    labels: dict[Key, np.ndarray]
    present: dict[Key, list[bool]]  # by frame


def _stack(records: Sequence[Record], groups: Sequence[str]) -> _Stack:
    counts = [len(record.numbers) for record in records]
    keys = dict.fromkeys(key for record in records for key in record.values)

    def columns(frames: Sequence[dict[Key, np.ndarray]]) -> dict[Key, np.ndarray]:
        out = {}
        for key in keys:
            per_atom, width, _ = TARGETS[key.target]
            parts = [
                own[key] if key in own else np.full((count if per_atom else 1, width), np.nan)
                for own, count in zip(frames, counts, strict=True)
            ]
            out[key] = np.concatenate(parts)
        return out

    values = columns([record.values for record in records])
    weighted = any(record.labels is not record.values for record in records)
    labels = columns([record.labels for record in records]) if weighted else values
    present = {key: [key in record.values for record in records] for key in keys}
    return _Stack(np.concatenate([record.numbers for record in records]), counts, groups, values, labels, present)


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
            pickle.dump(_stack(*zip(*chunk, strict=True)), spool, pickle.HIGHEST_PROTOCOL)
            self._chunks += 1

        self.sides = Sides(self.survey)
        self.targets = [target for target in MECHANICAL if target in self.sides.labels.keys() & self.sides.predictions]
        self._require_targets()
        self.labels = self._settled(0)
        self.predictions = self._settled(1)

    def __iter__(self) -> Iterator[Chunk]:
        self._spool.seek(0)
        for index in range(self._chunks):
            stack = pickle.load(self._spool)
            labels = merged(stack.labels, self.labels)
            for target, label in labels.items():
                self._require_predictions(stack, target, label.numpy(), index * _FRAMES)
            groups = [sys.intern(group) or None for group in stack.groups]
            yield Chunk(stack.numbers, stack.counts, groups, labels, merged(stack.values, self.predictions))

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

    def _require_predictions(self, stack: _Stack, target: str, label: np.ndarray, start: int) -> None:
        predicted = np.zeros(len(stack.counts), bool)
        for key in self.predictions[target]:
            predicted |= stack.present.get(key, False)
        frame_of_row = np.arange(len(predicted)).repeat(stack.counts if TARGETS[target].per_atom else 1)
        missing = frame_of_row[~predicted[frame_of_row] & ~np.isnan(label).all(1)]
        if len(missing):
            raise ValueError(
                f"frame {start + missing[0]} has a reference {target} but no prediction, unlike other frames"
            )

    def _settled(self, side: int) -> Keys:
        return {target: self.sides.settled(side, target, f"--{OPTIONS[side]}-{target}") for target in self.targets}


def listed(keys: Sequence[Key]) -> str:
    return ", ".join(key.name for key in keys)
