"""Streams the frames of an extended XYZ file, and pairs references with predictions."""

import io
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase.io.extxyz import read_xyz
from ase.io.formats import open_with_compression

from ..atomistic.conventions import MECHANICAL
from .labels import Ambiguous, Names, choose_names, read, values_of

_SAME_POSITION = 1e-3  # in the file's unit of length


def frames(path: str) -> Iterator[Any]:
    """ASE parses each frame. The file is cut up here, because ASE takes a blank line for its end."""
    number = 0
    with io.TextIOWrapper(open_with_compression(path, "rb"), encoding="utf-8-sig") as file:
        try:
            for line in filter(str.strip, file):
                if not line.strip().isdigit():
                    raise ValueError(f"expected the number of atoms, but found {line.strip()!r:.40}")
                lines = list(itertools.islice(file, int(line) + 1))
                if len(lines) <= int(line):
                    raise ValueError(f"the file ends after {max(len(lines) - 1, 0)} of its {int(line)} atoms")
                yield next(read_xyz(io.StringIO(line + "".join(lines)), 0))
                number += 1
        except Exception as error:  # ASE raises many kinds
            cause = error if isinstance(error, ValueError) else f"it can't be parsed ({type(error).__name__}: {error})"
            raise ValueError(f"{path}, frame {number}: {cause}") from error
    if not number:
        raise ValueError(f"{path} holds no frames")


@dataclass
class Pairing:
    """Iterates over `(atoms, labels, predictions)`, from two files or from one that holds both."""

    reference: str
    prediction: str | None
    given: Mapping[str, Names]  # by side: the names that the user chose
    used: dict[tuple[str, str], dict[str, None]] = field(default_factory=dict)  # by side and target, in order
    unpredicted: dict[str, int] = field(default_factory=dict)  # by target: the first frame with only a label
    keys: dict[str, None] = field(default_factory=dict)  # all that the frames have

    def __iter__(self) -> Iterator[tuple[Any, dict[str, np.ndarray], dict[str, np.ndarray]]]:
        first = frames(self.reference)
        pairs = (
            ((atoms, atoms) for atoms in first)
            if self.prediction is None
            else itertools.zip_longest(first, frames(self.prediction))
        )
        known: dict[Any, tuple[Names, Names]] = {}
        for number, (atoms, other) in enumerate(pairs):
            if atoms is None or other is None:
                shorter = self.reference if atoms is None else self.prediction
                raise ValueError(f"{shorter} ends before frame {number}, which the other file has")
            values = values_of(atoms), values_of(other)
            try:
                if other is not atoms:
                    _require_same(atoms, other)
                if (keys := (tuple(values[0]), tuple(values[1]))) not in known:
                    known[keys] = self._names(*values, number)
                labels, predictions = read(atoms, values[0], known[keys][0]), read(other, values[1], known[keys][1])
            except Ambiguous as error:
                side = "ref" if error.side == "reference" else "pred"
                raise ValueError(f"frame {number}: {error}; choose with --{side}-{error.target}") from None
            except ValueError as error:
                raise ValueError(f"frame {number}: {error}") from None
            yield atoms, {target: value for target, value in labels.items() if target in predictions}, predictions

    def _names(self, first: Mapping[str, Any], second: Mapping[str, Any], number: int) -> tuple[Names, Names]:
        ours, theirs, shared = self.given["reference"], self.given["prediction"], self.prediction is None
        labels = choose_names(first, "reference", ours, theirs.values() if shared else ())
        predictions = choose_names(second, "prediction", theirs, labels.values() if shared else ())
        self.keys |= dict.fromkeys([*first, *second])
        for target in labels:
            if target not in predictions:
                self.unpredicted.setdefault(target, number)
                continue
            for side, names in (("reference", labels), ("prediction", predictions)):
                self.used.setdefault((side, target), {})[names[target]] = None
        return labels, predictions

    def targets(self) -> list[str]:
        """After the last frame: the targets that have both labels and predictions."""
        found = ", ".join(key for key in self.keys if key not in ("numbers", "positions")) or "nothing but atoms"
        for side, names in self.given.items():
            for target, key in names.items():
                if (side, target) not in self.used:
                    raise ValueError(
                        f"no frame pairs the {side} {target} {key!r} with a counterpart; the frames have {found}"
                    )
        targets = [target for target in MECHANICAL if ("reference", target) in self.used]
        if not targets:
            raise ValueError(f"no quantity has both a reference and a prediction; the frames have {found}")
        for target in targets:
            if target in self.unpredicted:
                raise ValueError(
                    f"frame {self.unpredicted[target]} has a reference {target} but no prediction, unlike other frames"
                )
        return targets


def _require_same(atoms: Any, other: Any) -> None:
    a, b = atoms.arrays, other.arrays
    if len(a["numbers"]) != len(b["numbers"]):
        raise ValueError(f"the files have {len(atoms)} and {len(other)} atoms")
    if a["numbers"].tobytes() != b["numbers"].tobytes():
        atom = np.flatnonzero(a["numbers"] != b["numbers"])[0]
        raise ValueError(f"the elements differ: atom {atom} is {atoms[atom].symbol} and {other[atom].symbol}")
    if (
        a["positions"].tobytes() == b["positions"].tobytes()
        or abs(gaps := a["positions"] - b["positions"]).max() <= _SAME_POSITION
    ):
        return
    if atoms.pbc.any():  # one file may have wrapped its atoms into the cell
        cell = atoms.cell.complete().array
        gaps -= (np.linalg.solve(cell.T, gaps.T).T.round() * atoms.pbc) @ cell
    if not (gap := abs(gaps).max()) <= _SAME_POSITION:
        raise ValueError(f"the positions differ, by {gap:.3g} at atom {abs(gaps).max(1).argmax()}")
