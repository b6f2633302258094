"""Streams the frames of any file that ASE reads."""

import bz2
import gzip
import io
import itertools
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import ase.db
import ase.io
import numpy as np
from ase.cell import Cell
from ase.data import chemical_symbols
from ase.io.formats import filetype

from .extxyz import xyz_frames
from .labels import Frame, frame_of

_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_COUNT_OF_ATOMS = re.compile(rb"(?:\xef\xbb\xbf)?\s*\d+[ \t]*[\r\n]")
_EXPECTED = "; the file must be extended XYZ, or in another format that ASE reads, such as .traj or .db"
_SAME_POSITION = 1e-3  # in the file's unit of length


def frames(path: str, text_key: str = "config_type") -> Iterator[Frame]:
    """The frames of a file. In XYZ, the value of `text_key` stays as it is written."""
    if not Path(path).exists():
        raise ValueError(f"{path} does not exist")
    number = 0
    try:
        for frame in _read(Path(path), text_key):
            yield frame
            number += 1
    except Exception as error:  # ASE raises many kinds
        cause = error if isinstance(error, ValueError) else f"it can't be parsed ({error!r:.100})"
        raise ValueError(f"{path}, frame {number}: {cause}{'' if number else _EXPECTED}") from error
    if not number:
        raise ValueError(f"{path} holds no frames{_EXPECTED}")


def _read(path: Path, text_key: str) -> Iterator[Frame]:
    if not path.is_dir():
        with _COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as stream:
            # ASE goes by the name, and takes OUTCAR.xyz for VASP's output and test.out for Quantum ESPRESSO's.
            if path.suffix.lower() in (".xyz", ".extxyz") or _COUNT_OF_ATOMS.match(stream.peek(64)):
                yield from xyz_frames(io.TextIOWrapper(stream, encoding="utf-8-sig"), text_key)
                return
    name = str(path.absolute())  # to ASE, a name that starts with "mysql" is a server
    kind = filetype(name)
    if kind in ("db", "json") and path.suffix.lower() != ".aselmdb":  # iread leaves out a row's own keys
        for row in ase.db.connect(name, type=kind).select():
            frame = frame_of(row.toatoms())
            yield frame._replace(values={**row.data, **row.key_value_pairs, **frame.values})
    else:
        yield from map(frame_of, ase.io.iread(name, format=kind, do_not_split_by_at_sign=True))


def opened_for_writing(path: str) -> TextIO:
    """Compressed if its name says so."""
    return _COMPRESSED.get(Path(path).suffix.lower(), open)(path, "wt", encoding="utf-8")


def side_by_side(paths: Sequence[str], text_key: str) -> Iterator[Sequence[Frame]]:
    """Each structure's frame in each of the files."""
    for number, group in enumerate(itertools.zip_longest(*(frames(path, text_key) for path in paths))):
        for path, frame in zip(paths, group, strict=True):
            if frame is None:
                raise ValueError(f"{path} ends before frame {number}, which the other file has")
        if len(group) > 1 and (difference := _difference(*group)):
            raise ValueError(f"frame {number}: {difference}")
        yield group


def _difference(first: Frame, second: Frame) -> str | None:
    """Why two frames are not the same structure."""
    if len(first.numbers) != len(second.numbers):
        return f"the files have {len(first.numbers)} and {len(second.numbers)} atoms"
    if first.numbers.tobytes() != second.numbers.tobytes():
        atom = np.flatnonzero(first.numbers != second.numbers)[0]
        symbols = [chemical_symbols[frame.numbers[atom]] for frame in (first, second)]
        return f"the elements differ: atom {atom} is {' and '.join(symbols)}"
    if first.positions.tobytes() == second.positions.tobytes():
        return None
    gaps = first.positions - second.positions
    if abs(gaps).max() > _SAME_POSITION and first.pbc.any():  # one file may have wrapped its atoms into the cell
        cell = Cell(first.cell).complete().array
        gaps -= (np.linalg.solve(cell.T, gaps.T).T.round() * first.pbc) @ cell
    if abs(gaps).max() <= _SAME_POSITION:
        return None
    return f"the positions differ, by {abs(gaps).max():.3g} at atom {abs(gaps).max(1).argmax()}"
