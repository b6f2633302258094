"""A report's file.

Beside the plain summary that other programs read, `"exact"` holds every attribute without loss. There, each value that
JSON has no form for is an object with one key, which names its kind. No code is stored, and none runs on reading.
"""

import base64
import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import version1
from .measure import Measure, StoredMeasure

VERSION = 2


def document(summary: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": VERSION, **summary, "exact": {name: _encoded(value) for name, value in attributes.items()}}


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The attributes in a file. What goes wrong with them inside the block is blamed on the file too."""
    content = Path(path).read_bytes()
    try:
        stored = json.loads(content)
        version = stored.get("version", 1)
        if version == 1:
            yield version1.attributes(stored)
        elif version == VERSION:
            yield {name: _decoded(value) for name, value in stored["exact"].items()}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a report as Report.to_json writes it ({type(error).__name__}: {error})."
        ) from error
    if version not in (1, VERSION):
        raise ValueError(f"{path} has format version {version!r}; expected at most {VERSION}. Upgrade fuseval.")


def _encoded(value: Any) -> Any:
    match value:
        case np.generic():
            return _encoded(value.item())
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | int() | float() | str():
            return value
        case np.ndarray() if not value.dtype.hasobject:
            return {"array": [value.dtype.str, list(value.shape), base64.b64encode(value.tobytes()).decode()]}
        case Measure() | StoredMeasure():
            return {"measure": {name: _encoded(part) for name, part in StoredMeasure.of(value)._asdict().items()}}
        case list():
            return list(map(_encoded, value))
        case tuple():
            return {"tuple": list(map(_encoded, value))}
        case Mapping():
            return {"dict": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
    raise TypeError(f"a report can't store a {type(value).__name__}; expected numbers, text, arrays or containers.")


def _decoded(value: Any) -> Any:
    match value:
        case list():
            return list(map(_decoded, value))
        case {"float": text}:
            return float(text)
        case {"array": [dtype, shape, text]}:
            return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
        case {"measure": parts}:
            return StoredMeasure(**{name: _decoded(part) for name, part in parts.items()})
        case {"tuple": items}:
            return tuple(map(_decoded, items))
        case {"dict": pairs}:
            return {_decoded(key): _decoded(item) for key, item in pairs}
        case dict():
            raise ValueError(f"unknown kind of value {list(value)}")
    return value
