"""Rows of text and numbers as a terminal table, HTML, Markdown, LaTeX or CSV. Users' text stays text in each."""

import csv
import html
import io
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Destination = str | os.PathLike[str] | None
Table = Sequence[Sequence[Any]]  # the first row is the header


_PAPER_DIGITS = 4
# An underscore inside a word is plain text in Markdown.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#@:]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # after a row's end they would be its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "Å": r"\AA{}",
        "²": r"\textsuperscript{2}",
        "³": r"\textsuperscript{3}",
    }
)


def _cell(value: Any, digits: int = 6) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}g}"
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


def as_markdown(table: Table) -> str:
    header, *rows = ([_MARKDOWN.sub(r"\\\g<0>", _cell(value, _PAPER_DIGITS)) for value in row] for row in table)
    rule = [":--"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def as_latex(table: Table) -> str:
    """A `tabular` with the rules of the booktabs package."""

    def cell(value: Any) -> str:
        text = _cell(value, _PAPER_DIGITS)
        if not isinstance(value, float) or not math.isfinite(value):
            return text.translate(_LATEX)
        mantissa, _, exponent = text.partition("e")
        return rf"${mantissa} \times 10^{{{int(exponent)}}}$" if exponent else f"${mantissa}$"

    header, *rows = (" & ".join(map(cell, row)) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


_FORMATS = {"text": as_text, "markdown": as_markdown, "latex": as_latex}


def formatted(tables: Sequence[Table], style: str) -> str:
    return "\n\n".join(map(_FORMATS[style], tables))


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


def saved(text: str, path: Destination) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8", newline="")
    return text


class Tabular:
    """Shows `tables()` in a terminal and in a notebook."""

    def tables(self) -> list[Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return formatted(self.tables(), "text")

    def to_markdown(self, path: str | os.PathLike[str] | None = None) -> str:
        """The tables, to four digits. Also written to `path`, if given."""
        return saved(formatted(self.tables(), "markdown") + "\n", path)

    def to_latex(self, path: str | os.PathLike[str] | None = None) -> str:
        """The same as `tabular` environments, which need the booktabs package."""
        return saved(formatted(self.tables(), "latex") + "\n", path)

    def _repr_html_(self) -> str:
        return "".join(map(as_html, self.tables()))
