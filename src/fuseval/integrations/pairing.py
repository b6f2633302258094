"""Pairs the labels with the predictions of one file or two."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from tqdm import tqdm

from ..atomistic.conventions import MECHANICAL, TARGETS
from .keys import Key
from .labels import Frame, group_of, merged
from .sides import Sides, sides_by_target
from .spool import Spool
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


def option(side: int, target: str) -> str:
    """How the command line names a key."""
    return f"--{OPTIONS[side]}-{target}" if target in MECHANICAL else f"--{OPTIONS[side]} {target}=KEY"


def _settled(survey: Survey, sides: Mapping[str, Sides], target: str) -> list[list[Key]] | None:
    """A target's keys on each side. A further one that the user has not named is passed over where it is in doubt."""
    own = sides[target]
    if not all(target in keys for keys in [own.labels, own.predictions][: len(survey.named)]):
        return None
    optional = target not in MECHANICAL and not any(target in named for named in survey.named)
    try:
        keys = [own.settled(side, target, option(side, target)) for side in range(len(survey.named))]
    except ValueError:
        if optional:
            return None
        raise
    return None if optional and len(keys) == 2 and survey.copies(keys[1][0], keys[0]) else keys


def labelled_targets(survey: Survey) -> list[str]:
    """Of a survey of labels alone."""
    sides = sides_by_target(survey)
    targets = [target for target in sides if _settled(survey, sides, target)]
    for target, names in survey.named[0].items():
        if target not in targets:
            raise ValueError(f"no frame has the reference {target} {','.join(names)!r}; they have {survey.found()}")
    return targets


class Pairing:
    """Iterates over chunks of frames, any number of times. `frames` has each structure's frame on one side or on two.

    The names are known only after the last frame. Parsing is nearly all the work, and a pipe can be read just once,
    so the numbers wait in `spool` until then. Where the predictions are `ours`, a frame without any was left out on
    purpose, and its labels are skipped.
    """

    def __init__(
        self,
        paths: Sequence[str],
        frames: Iterable[Sequence[Frame]],
        named: Sequence[Named],
        by: str,
        spool: Spool[Any],
        ours: bool,
    ) -> None:
        self.paths = paths
        self.survey = Survey(named)
        self.grouped = False
        self.ours = ours
        self._spool = spool
        records = self._records(frames, by)
        while chunk := list(itertools.islice(records, _FRAMES)):
            spool.append(_stack(*zip(*chunk, strict=True)))

        self.sides = sides_by_target(self.survey)
        paired = [t for t, sides in self.sides.items() if t in sides.labels.keys() & sides.predictions]
        self._require_targets(paired)
        keys = {target: found for target in paired if (found := _settled(self.survey, self.sides, target))}
        self.targets = list(keys)
        self._require_targets(self.targets)
        self.labels = {target: labels for target, (labels, _) in keys.items()}
        self.predictions = {target: predictions for target, (_, predictions) in keys.items()}

    def __iter__(self) -> Iterator[Chunk]:
        for index, stack in enumerate(self._spool):
            labels = merged(stack.labels, self.labels)
            for target, label in labels.items():
                self._require_predictions(stack, target, label.numpy(), index * _FRAMES)
            groups = [sys.intern(group) or None for group in stack.groups]
            yield Chunk(stack.numbers, stack.counts, groups, labels, merged(stack.values, self.predictions))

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

    def _records(self, frames: Iterable[Sequence[Frame]], by: str) -> Iterator[tuple[Record, str]]:
        for group in tqdm(frames, "reading", unit=" frames", delay=1, leave=False, disable=None):
            value = group_of(group[0].values, by)
            name = "" if value is None or isinstance(value, np.ndarray) else str(value)
            self.grouped |= bool(name)
            yield self.survey.add(group), name

    def _require_targets(self, targets: Sequence[str]) -> None:
        for side, named in zip(("reference", "prediction"), self.survey.named, strict=True):
            for target, names in named.items():
                if target not in targets:
                    raise ValueError(
                        f"no frame pairs the {side} {target} {','.join(names)!r} with a counterpart; "
                        f"the frames have {self.survey.found()}"
                    )
        if not targets:
            raise ValueError(
                f"no quantity has both a reference and a prediction; the frames have {self.survey.found()}. "
                "Name the two sides with --ref-energy, --pred-energy and so on, or give each a file"
            )

    def _require_predictions(self, stack: _Stack, target: str, label: np.ndarray, start: int) -> None:
        predicted = np.zeros(len(stack.counts), bool)
        for key in self.predictions[target]:
            predicted |= stack.present.get(key, False)
        frame_of_row = np.arange(len(predicted)).repeat(stack.counts if TARGETS[target].per_atom else 1)
        if self.ours:
            label[~predicted[frame_of_row]] = np.nan
        missing = frame_of_row[~predicted[frame_of_row] & ~np.isnan(label).all(1)]
        if len(missing):
            raise ValueError(
                f"frame {start + missing[0]} has a reference {target} but no prediction, unlike other frames"
            )


def listed(keys: Sequence[Key]) -> str:
    return ", ".join(key.name for key in keys)
