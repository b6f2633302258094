"""Rows of text and numbers as a terminal table, HTML or CSV. Users' text stays text in each."""

import csv
import html
import io
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Table = Sequence[Sequence[Any]]  # the first row is the header


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = "" if value is None else str(value)
    return text if text.isprintable() else repr(text)


def as_text(table: Table) -> str:
    cells = [[_cell(value) for value in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *(c.rjust(w) for c, w in zip(row[1:], widths[1:], strict=True))]).rstrip()
        for row in cells
    ]
    return "\n".join([lines[0], "  ".join("-" * width for width in widths), *lines[1:]])


def as_html(table: Table) -> str:
    rows = [
        "".join(f"<{tag}>{html.escape(_cell(value))}</{tag}>" for value in row)
        for tag, row in zip(["th"] + ["td"] * len(table), table, strict=False)
    ]
    # The classes keep notebooks from typesetting a label between dollar signs.
    return '<table class="tex2jax_ignore mathjax_ignore">' + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def as_csv(table: Table) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    out = io.StringIO()
    csv.writer(out).writerows([inert(value) for value in row] for row in table)
    return out.getvalue()


def as_json(value: Any) -> str:
    def finite(item: Any) -> Any:
        """JSON has no NaN or infinity."""
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2, allow_nan=False)


def saved(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8", newline="")
    return text


class Tabular:
    """Shows `tables()` in a terminal and in a notebook."""

    def tables(self) -> list[Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(map(as_text, self.tables()))

    def _repr_html_(self) -> str:
        return "".join(map(as_html, self.tables()))
