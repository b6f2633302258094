"""One look at every frame, to learn which keys there are and which of them say the same."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .keys import Key, is_weight, key_of, looks_like_a_label
from .labels import Frame, read, weighted

Named = Mapping[str, Sequence[str]]  # by target: the names that the user chose for one side

_ROUNDING = 1e-6  # between two copies of a value, each printed with six decimals or more
# Between a stress and its virial. 5e-5 eV/Å³ is about the 1 meV per atom that GPUMD allows.
_VIRIAL_ROUNDING = 5e-5
_VIRIAL_RELATIVE = 1e-3


class Record(NamedTuple):
    """What scoring needs of a structure, whichever keys are chosen."""

    numbers: np.ndarray
    values: dict[Key, np.ndarray]
    labels: dict[Key, np.ndarray]  # the same, with NaN where the weight is zero


def _is_numeric(value: Any, kinds: str = "fiu") -> bool:
    return isinstance(value, list | tuple) or np.asarray(value).dtype.kind in kinds


class Survey:
    """The keys of one file, or of a file of labels and a file of predictions.

    Attributes:
        names: every `(file, name)` so far, with its key if it is a target.
        numeric: those that look like a label and have held numbers.
        broken: why a key could not be read, on the first frame where that was so.
    """

    def __init__(self, named: Sequence[Named], unit: str = "frame") -> None:
        """`named` holds the labels' names, then any of the predictions. `unit` is what messages call a structure."""
        self.named = named
        self.unit = unit
        self.files = 1
        self.names: dict[tuple[int, str], Key | None] = {}
        self.numeric: set[tuple[int, str]] = set()
        self.broken: dict[Key, str] = {}
        self._count = 0
        self._weights: set[str] = set()
        self._unsettled: set[tuple[int, str]] = set()  # look like a label, but have held no numbers yet
        self._readable: set[Key] = set()
        self._gaps: dict[tuple[Key, Key], int | None] = {}  # for keys that met: the first frame where they differ

    def add(self, frames: Sequence[Frame]) -> Record:
        """Take in a structure's frame of each file."""
        self.files = len(frames)
        for file, frame in enumerate(frames):
            self._note_names(file, frame)
        own = frames[0].values
        weights = {
            name.lower(): np.atleast_1d(own[name]) for name in self._weights if _is_numeric(own.get(name), "fiub")
        }
        values: dict[Key, np.ndarray] = {}
        for file, frame in enumerate(frames):
            cell = frame.cell if file == 0 or frame.cell.any() else frames[0].cell
            values |= self._values(file, frame, cell, weights)
        labels = {key: weighted(key, value, weights) for key, value in values.items()} if weights else values
        self._compare(labels)
        self._count += 1
        return Record(frames[0].numbers, values, labels)

    def keys(self, file: int) -> list[Key]:
        """A setting such as `cut_energy="650 eV"` is passed over; a broken label is not."""
        keys = [key for key in self.names.values() if key and key.file == file]
        return [key for key in keys if key in self._readable or (key.known and key in self.broken)]

    def found(self) -> str:
        """All names of the frames, for a message."""
        return ", ".join(dict.fromkeys(str(name) for _, name in self.names)) or "nothing but atoms"

    def first_gap(self, first: Key, second: Key) -> int | None:
        """The first frame on which two keys differ."""
        return self._gaps.get((first, second))

    def differs(self, key: Key, others: Iterable[Key]) -> bool:
        return any(self.first_gap(key, other) is not None for other in others)

    def copies(self, key: Key, others: Iterable[Key]) -> bool:
        """Whether `key` stands beside one of `others` on some frames, and equals it on all of those."""
        return any((key, other) in self._gaps and self.first_gap(key, other) is None for other in others)

    def _note_names(self, file: int, frame: Frame) -> None:
        for name, value in frame.values.items():
            if (file, name) not in self.names:
                self._meet(file, name)
            if (file, name) in self._unsettled and _is_numeric(value):
                self._unsettled.remove((file, name))
                self.numeric.add((file, name))

    def _values(
        self, file: int, frame: Frame, cell: np.ndarray, weights: Mapping[str, np.ndarray]
    ) -> dict[Key, np.ndarray]:
        values = {}
        for name, value in frame.values.items():
            key = self.names[file, name]
            if key is None or value is None or value is True:  # ASE writes None as a bare key, and reads that as True
                continue
            try:
                values[key] = read(key, value, len(frame.numbers), cell)
            except ValueError as error:
                if not np.isnan(weighted(key, np.zeros((1, 1)), weights)).all():  # a placeholder may be anything
                    self.broken.setdefault(key, f"{self.unit} {self._count}: {error}")
                continue
            # On a single atom, a column of atomic energies passes for an energy.
            if key.known or key.target != "energy" or len(frame.numbers) > 1 or np.ndim(value) == 0:
                self._readable.add(key)
        return values

    def _meet(self, file: int, name: str) -> None:
        text = str(name)  # Atoms.info takes any key
        sides = self.named if self.files == 1 else self.named[file : file + 1]
        given = {own.lower(): target for side in sides for target, names in side.items() for own in names}
        self.names[file, name] = key_of(file, text, given.get(text.lower()))
        if looks_like_a_label(text):
            self._unsettled.add((file, name))
        if is_weight(text):
            self._weights.add(name)

    @np.errstate(invalid="ignore")
    def _compare(self, values: Mapping[Key, np.ndarray]) -> None:
        for first, second in itertools.combinations(values, 2):
            if first.target != second.target or self.first_gap(first, second) is not None:
                continue
            gap = np.fmax.reduce(abs(values[first] - values[second]), axis=None, initial=-1)
            if gap < 0:  # one of them is all NaN
                continue
            allowed = _ROUNDING
            if first.virial != second.virial:
                allowed = _VIRIAL_ROUNDING + _VIRIAL_RELATIVE * np.nanmax(abs(values[first]))
            self._gaps[first, second] = self._gaps[second, first] = self._count if gap > allowed else None
