"""Extended XYZ as other programs write it.

ASE does the parsing. By itself it stops at a blank line, knows `Lattice` and `Properties` in one spelling, refuses a
`stress` of six values, and reads `config_type=1.10` as a number. So it gets one frame at a time, slightly respelled.
"""

import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ase.io.extxyz import key_val_str_to_dict, read_xyz

from .labels import Frame

_MARK = "@"  # in front of a name, ASE sees nothing special in it; in front of a value, no number
_GEOMETRY_KEYS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_GEOMETRY_COLUMNS = {"species": "species", "pos": "pos", "positions": "pos", "z": "Z", "numbers": "Z"}


def xyz_frames(file: TextIO, text_key: str) -> Iterator[Frame]:
    """The frames of an open file. The value of `text_key` stays as it is written."""
    for line in filter(str.strip, file):
        if not line.strip().isdigit():
            raise ValueError(f"expected the number of atoms, but found {line.strip()!r:.40}")
        count = int(line)
        lines = list(itertools.islice(file, count + 1))
        if len(lines) <= count:
            raise ValueError(f"the file ends after {max(len(lines) - 1, 0)} of its {count} atoms")
        yield _frame(line + "".join(lines), _info(lines[0], text_key))


def _frame(text: str, info: dict[str, Any]) -> Frame:
    geometry = {key: info.pop(key) for key in _GEOMETRY_KEYS.values() if key in info}
    if "Properties" in geometry:
        geometry["Properties"] = _columns(str(geometry["Properties"]))
    if isinstance(geometry.get("pbc"), str):
        geometry |= key_val_str_to_dict(f'pbc="{geometry["pbc"].upper()}"')
    atoms = next(read_xyz(io.StringIO(text), 0, properties_parser=lambda _: geometry))
    columns = {name[1:]: column for name, column in atoms.arrays.items() if name.startswith(_MARK)}
    return Frame(
        atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, columns | info, columns.keys() - info.keys()
    )


def _info(comment: str, text_key: str) -> dict[str, Any]:
    """The keys and values of a frame's second line."""

    def respelled(match: re.Match[str]) -> str:
        if (key := match["key"]) is None:
            return match[0]
        if key.lower() in _GEOMETRY_KEYS:
            return f"{_GEOMETRY_KEYS[key.lower()]}="
        return f"{key}={_MARK}" if key.lower() == text_key.lower() else f"{_MARK}{key}="

    if not comment.strip():
        return {}
    info = {}
    for key, value in key_val_str_to_dict(_special_keys(text_key).sub(respelled, comment)).items():
        is_text = isinstance(value, str) and key.lower() == text_key.lower()
        info[key.removeprefix(_MARK)] = value.removeprefix(_MARK) if is_text else value
    return info


@functools.cache
def _special_keys(text_key: str) -> re.Pattern[str]:
    """Matches `key=` for the keys that need respelling, and quoted text so as to pass over it."""
    keys = "|".join([*_GEOMETRY_KEYS, "stress", "virial", re.escape(text_key)])
    return re.compile(rf'(?<!\S)(?P<quote>"?)(?P<key>{keys})(?P=quote)\s*=\s*|"[^"\\]*(?:\\.[^"\\]*)*"', re.IGNORECASE)


@functools.lru_cache(maxsize=64)
def _columns(properties: str) -> str:
    """`name:type:width:...` with ASE's spelling of the geometry, and a mark on the other names."""
    fields = properties.split(":")
    fields[::3] = [_GEOMETRY_COLUMNS.get(name.lower(), _MARK + name) for name in fields[::3]]
    fields[1::3] = [kind.upper() for kind in fields[1::3]]
    if "pos" not in fields or not {"species", "Z"} & set(fields):
        raise ValueError(f"Properties is {properties!r:.80}; expected the columns species and pos in it")
    return ":".join(fields)
