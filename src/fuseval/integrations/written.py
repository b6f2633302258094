"""Extended XYZ with our own predictions: writes it, and tells its two sides apart."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from ase.io.extxyz import key_val_dict_to_str

from ..atomistic.conventions import TARGETS
from .keys import OUR_TAG, VOIGT
from .labels import Frame

LEFT_OUT = f"{OUR_TAG}_left_out"  # holds the cause, on a frame that has no predictions
_OURS = re.compile(rf"{OUR_TAG}\d*_")  # with a number for each of several models
_COLUMN_TYPES = {"f": "R", "i": "I", "u": "I", "b": "L"}


def without_ours(frame: Frame) -> Frame:
    return frame._replace(values={name: value for name, value in frame.values.items() if not _OURS.match(str(name))})


def has_ours(frame: Frame) -> bool:
    return any(str(name).startswith(f"{OUR_TAG}_") for name in frame.values)


def two_sides(frame: Frame) -> tuple[Frame, Frame]:
    """The frame as it was before our predictions were added, and those predictions."""
    ours = {name: value for name, value in frame.values.items() if str(name).startswith(f"{OUR_TAG}_")}
    return without_ours(frame), frame._replace(values=ours)


def with_outcome(frame: Frame, outcome: Mapping[str, np.ndarray] | str, member: int | str = "") -> Frame:
    """The frame with a model's predictions, or with the reason why there are none."""
    if isinstance(outcome, str):
        return frame._replace(values=frame.values | {LEFT_OUT: outcome})
    values = dict(frame.values)
    columns = set(frame.columns)
    for target, value in outcome.items():
        name = f"{OUR_TAG}{member}_{target}"
        if TARGETS[target].per_atom:
            values[name] = value
            columns.add(name)
        else:
            values[name] = value.item() if value.size == 1 else value.ravel()
    return frame._replace(values=values, columns=columns)


def _text(column: np.ndarray) -> list[str]:
    rows = np.where(column, "T", "F") if column.dtype.kind == "b" else column
    return [" ".join(map(str, row)) for row in rows.tolist()]


def as_xyz(frame: Frame) -> str:
    """Numbers keep all their digits, where ASE's writer would round columns to eight decimals."""
    count = len(frame.numbers)
    columns = {"species": np.array(chemical_symbols)[frame.numbers], "pos": frame.positions}
    info: dict[str, Any] = {"Lattice": frame.cell.ravel()} if frame.cell.any() else {}
    for name, value in frame.values.items():
        (columns if name in frame.columns else info)[str(name)] = value
    if np.shape(info.get("stress", ())) == (6,):  # ASE reads only nine components under this name
        info["stress"] = np.take(info["stress"], VOIGT)
    tables = {
        name: np.reshape(value, (count, np.prod(np.shape(value)[1:], dtype=int))) for name, value in columns.items()
    }
    info["Properties"] = ":".join(
        f"{name}:{_COLUMN_TYPES.get(table.dtype.kind, 'S')}:{table.shape[1]}" for name, table in tables.items()
    )
    comment = key_val_dict_to_str(info | {"pbc": frame.pbc}).replace("\n", " ")
    rows = map(" ".join, zip(*map(_text, tables.values()), strict=True))
    return "\n".join([str(count), comment, *rows, ""])
