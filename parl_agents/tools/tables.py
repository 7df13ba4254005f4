"""Tables as CSV, Markdown, LaTeX and plain text. In each form, users' text stays text."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from parl_agents.tools.figures import printable

_MARKDOWN = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_HTML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX = str.maketrans(
    {one: f"\\{one}" for one in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


class Table(NamedTuple):
    """A table for reading, whose first row is its header."""

    caption: str
    rows: list[list[str]]
    names: int = 1
    """So many columns hold names, and are aligned left. The others hold numbers."""

    def text(self) -> str:
        """Format the rows for a terminal."""
        rows = [list(map(printable, row)) for row in self.rows]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        aligned = list(zip(self._by_column("<", ">"), widths, strict=True))
        return "\n".join(
            "  ".join(f"{cell:{side}{width}}" for cell, (side, width) in zip(row, aligned, strict=True))
            for row in rows
        )

    def markdown(self) -> str:
        """Format the caption and the rows as GitHub's Markdown."""
        header, *body = [list(map(as_markdown, row)) for row in self.rows]
        lines = [f"| {' | '.join(row)} |\n" for row in (header, self._by_column("---", "---:"), *body)]
        return f"{as_markdown(self.caption)}\n\n{''.join(lines)}"

    def latex(self) -> str:
        """Format the rows as a `tabular` that needs no package, below the caption as a comment."""
        header, *body = [" & ".join(map(_as_latex, row)) + r" \\" for row in self.rows]
        begin = rf"\begin{{tabular}}{{{''.join(self._by_column('l', 'r'))}}}"
        lines = [f"% {_as_latex(self.caption)}", begin, r"\hline", header, r"\hline", *body, r"\hline"]
        return "\n".join([*lines, r"\end{tabular}", ""])

    def _by_column(self, for_names: str, for_numbers: str) -> list[str]:
        return [for_names] * self.names + [for_numbers] * (len(self.rows[0]) - self.names)


def as_csv(header: str, rows: Iterable[Sequence[Any]]) -> str:
    """Format rows with all their digits. Spaces separate the names in `header`, and NaN is an empty cell."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):  # A spreadsheet would run such a text as a formula.
            return re.sub(r"^(?=\s*[-=+@])", "'", printable(value))
        return None if value is None or math.isnan(value) else value

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [header.split(), *(map(cell, row) for row in rows)]
    )
    return text.getvalue()


def as_markdown(text: str) -> str:
    """Escape what Markdown would read as markup, a link or HTML."""
    return _MARKDOWN.sub(r"\\\g<0>", printable(text)).translate(_HTML)


def _as_latex(text: str) -> str:
    """Escape `text`. Empty braces prevent ligatures, and keep `[` or `*` from continuing the row above."""
    return re.sub(r"^(?=\s*[\[*])|(?<=-)(?=-)|(?=`)", "{}", printable(text).translate(_LATEX))
