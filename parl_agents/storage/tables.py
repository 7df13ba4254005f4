"""Reads the cells of a CSV file, a Parquet file or a data frame as numbers, through DuckDB.

No query holds anything that a user wrote: the path is a variable, and columns go by their numbers.
"""

from __future__ import annotations

import contextlib
import glob
import importlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _install
from parl_agents.errors import InputError

_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq"}
_CONNECTION = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,  # Further threads read ahead, and hold what they have read.
}
_CSV = (
    "read_csv(getvariable('path'), header=false, all_varchar=true, comment='', hive_partitioning=false, "
    "encoding=getvariable('encoding'), null_padding=true, nullstr=chr(0), parallel=false, "
    "buffer_size=4000000)"
)
"""An empty cell is read as empty text, and only one that a short row lacks is NULL."""
_ROWS_IN_A_BATCH, _FIRST_ROWS, _MOST_NAMES = 16_384, 100, 1000
_COMMA = r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*"
_GROUPED = r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*"
"""In such a number the comma may mark the decimals or the thousands."""


def imported(module: str, extra: str = "datasets") -> Any:
    """Import a module of an extra, or raise with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{error.name} is missing. Run: {_install.command(extra)}") from error


def is_table(source: Any) -> bool:
    """Tell whether `source` is a data frame, or a path with the suffix of a table."""
    if isinstance(source, Path):
        return bool(_SUFFIXES & {suffix.lower() for suffix in source.suffixes[-2:]})
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "iloc")


def folded(name: str) -> str:
    """Return a column's name without what people spell in different ways: case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


class Field(NamedTuple):
    """A column, and how its cells are read."""

    column: int
    kind: str = "number"
    """One of the keys of `_EXPECTED`."""
    width: int | None = None
    """The length of the list in each cell, if cells hold lists."""


_EXPECTED = {
    "number": "a finite number",
    "flag": "0, 1, true or false",
    "id": "an episode's id",
    "time": "a number, or a time like 2024-12-31 23:59:00",
}


class DecimalCommas(Exception):
    """The table turned out to have decimal commas, so reading has to begin again."""


@contextlib.contextmanager
def opened(source: Any, name: str, fit: Callable[[list[str]], int]) -> Iterator[Table]:
    """Yield the table of a path or a frame. A text's header is the first of its rows with the best `fit`."""
    duckdb, arrow = imported("duckdb", "tables"), imported("pyarrow", "tables")
    try:
        with duckdb.connect(config=_CONNECTION) as connection:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield Table(connection, source, name, fit)
    except (duckdb.Error, arrow.ArrowException, OSError) as error:
        cause = " ".join(re.split(r"Possible |The search space|\n\n", str(error))[0].split())[:400]
        cure = (
            " A text file has to be in UTF-8, with one kind of line end and equally many cells in each row."
        )
        raise InputError(f"Cannot read {name}: {cause.rstrip('.')}.{cure * ('CSV' in cause)}") from None


class Table:
    """A table's header, and its rows below that as a stream."""

    def __init__(self, connection: Any, source: Any, name: str, fit: Callable[[list[str]], int]) -> None:
        self._connection, self.name = connection, name
        self._has_commas = self._is_text = False
        self._skipped = 0
        if not isinstance(source, Path):
            is_pandas = hasattr(source, "iloc")
            frame = source if is_pandas else imported("pyarrow", "tables").table(source)
            self.header = list(map(str, frame.columns if is_pandas else frame.column_names))
            connection.register("frame", frame)
            self._describe("frame")
            return
        self._set(path=glob.escape(str(source.absolute())))
        matches = connection.sql("FROM glob(getvariable('path'))").fetchall()
        if [Path(one) for (one,) in matches] != [source.absolute()]:
            raise InputError(f"DuckDB takes the name {source} for a pattern. Rename the file.")
        with source.open("rb") as file:
            if (start := file.read(4)) == b"PAR1":  # DuckDB would rename columns that differ only in case.
                self.header = imported("pyarrow.parquet", "tables").read_schema(file).names
                self._describe("read_parquet(getvariable('path'), hive_partitioning=false)")
                return
        self._is_text = True
        self._set(encoding=json.detect_encoding(start).removesuffix("-sig"))
        self._find_header(fit)
        # DuckDB keeps the text that it has read until it reaches this limit.
        connection.execute(f"SET memory_limit = '{48 + len(self._types) // 2}MB'")

    def field(self, column: int, kind: str) -> Field:
        """Return how to read a column. Its first cell tells whether it holds lists, or true and false."""
        if kind in ("id", "time"):
            return Field(column, kind)
        text = f"lower(trim(c{column}::VARCHAR))"
        width, word = self._row(f"len(TRY_CAST({text} AS VARCHAR[])), {text}", 0) or (None, None)
        return Field(column, "flag" if word in ("true", "false") else kind, width or None)

    def count(self) -> int:
        """Return the number of rows below the header that are not empty. All must be equally long."""
        if not self._is_text:
            return self._run("count(*)").fetchall()[0][0]
        cells = " + ".join(f"(c{i} IS NOT NULL)::INT" for i in range(len(self._types)))
        rows = self._run(f"row_number() OVER () - {self._skipped + 1} AS n, {cells} AS cells")
        odd = f"FILTER (n >= 0 AND cells <> {len(self.header)})"
        [(last, row, found)] = rows.aggregate(f"max(n), min(n) {odd}, arg_min(cells, n) {odd}").fetchall()
        if row is not None:
            lacking = (
                f", so the column {self.header[found]!r} has no value" if found < len(self.header) else ""
            )
            raise InputError(
                f"{self.name}: {self.place(row)} has {found} cells in place of {len(self.header)}{lacking}. "
                "Correct or remove it."
            )
        return last + 1

    def check_spelling(self, field: Field) -> None:
        """Refuse ids that may be one name in two spellings, which would split its episode.

        Numbers and very many ids come from a program, and are taken as they are.
        """
        text = f"trim(c{field.column}::VARCHAR)"
        [is_name] = self._row(f"TRY_CAST({text} AS DOUBLE) IS NULL", 0)
        ids = self._run(f"{text} AS id", f"OFFSET {self._skipped}").filter("id IS NOT NULL")
        if not is_name or ids.aggregate("approx_count_distinct(id)").fetchall()[0][0] > _MOST_NAMES:
            return
        spellings: dict[str, str] = {}
        for (name,) in sorted(ids.distinct().fetchall()):
            if (other := spellings.setdefault(folded(name).rstrip("."), name)) != name:
                raise InputError(
                    f"{self.name}: the column {self.header[field.column]!r} has {other!a} and {name!a}, "
                    "which may be one id or two. Spell them alike, or rename one."
                )

    def batches(self, fields: Sequence[Field]) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Yield some rows at a time, with an array for each field. A bad cell is refused."""
        query = self._run(", ".join(map(self._expression, fields)), f"OFFSET {self._skipped}")
        start, reader = 0, query.to_arrow_reader(_ROWS_IN_A_BATCH)
        for batch in reader:
            arrays = []
            for field, cells in zip(fields, batch.columns, strict=True):
                x = (cells.values if field.width else cells).to_numpy(zero_copy_only=False)
                x = x.reshape(len(cells), field.width or 1)
                good = ((x == 0) | (x == 1) if field.kind == "flag" else np.isfinite(x)).all(1)
                if cells.null_count or not good.all():
                    good &= cells.is_valid().to_numpy(zero_copy_only=False)
                    reader.close()
                    del reader, query  # The connection serves one query at a time.
                    raise self._bad_cell(field, start + int(good.argmin()))
                arrays.append(x)
            yield slice(start, start := start + len(batch)), arrays

    def place(self, row: int) -> str:
        """Name a row as its user would count it."""
        return f"row {row + 1} below the header" if self._is_text else f"row {row}"

    def _set(self, **variables: Any) -> None:
        for name, value in variables.items():
            self._connection.execute(f"SET VARIABLE {name} = ?", [value]).fetchall()

    def _describe(self, source: str) -> None:
        self._types = found = list(map(str, self._connection.sql(f"FROM {source}").types))
        names = ", ".join(f"c{i}" for i in range(len(found)))
        self._from = f"{source} AS t({names})"
        if self._is_text:
            self._from += " WHERE " + " OR ".join(f"trim(c{i}) <> ''" for i in range(len(found)))

    def _find_header(self, fit: Callable[[list[str]], int]) -> None:
        self._describe(_CSV)
        first = self._run("*", f"LIMIT {_FIRST_ROWS}").fetchall()
        rows = [[cell.strip() for cell in row if cell is not None] for row in first] or [[]]
        self.header = max(rows, key=fit)
        self._skipped = rows.index(self.header) + 1

    def _run(self, selected: str, rest: str = "") -> Any:
        return self._connection.sql(f"SELECT {selected} FROM {self._from} {rest}")

    def _row(self, selected: str, row: int) -> Any:
        return next(iter(self._run(selected, f"LIMIT 1 OFFSET {self._skipped + row}").fetchall()), None)

    def _expression(self, field: Field) -> str:
        """Return the SQL that gives a cell's value, or NULL if it has none."""
        cell, kind = f"c{field.column}", self._types[field.column]
        text = f"trim({cell}::VARCHAR)"
        if field.width:
            return f"TRY_CAST({cell} AS FLOAT[{field.width}])"
        if field.kind == "id":  # Whole numbers keep their order. A hash of any other is the same everywhere.
            return (
                rf"CASE WHEN regexp_full_match({text}, '-?(0|[1-9]\d{{0,17}})(\.0+)?') THEN {text}::BIGINT "
                f"WHEN lower({text}) NOT IN ('', 'nan') THEN (md5_number_lower({text}) >> 1)::BIGINT END"
            )
        number = f"TRY_CAST({cell} AS DOUBLE)"
        if self._has_commas and kind == "VARCHAR":
            number = f"TRY_CAST(translate({cell}, ',.', '.,') AS DOUBLE)"
        if field.kind == "time":
            if kind.startswith(("TIMESTAMP", "DATE", "INTERVAL")):
                return f"epoch({cell})"
            date = rf"CASE WHEN regexp_matches({text}, '^\d{{4}}\D') THEN TRY_CAST({text} AS TIMESTAMPTZ) END"
            return f"coalesce({number}, epoch({date}))"
        if field.kind == "flag":
            number = f"coalesce({number}, TRY_CAST({text} AS BOOLEAN)::DOUBLE)"
        return f"TRY_CAST({number} AS FLOAT)"

    def _bad_cell(self, field: Field, row: int) -> Exception:
        [text] = self._row(f"c{field.column}::VARCHAR", row)
        found = repr(text[:60]) if text and text.strip() else "no value"
        where = f"{self.name}: the column {self.header[field.column]!r} has {found} in {self.place(row)}"
        if not self._has_commas and re.fullmatch(_COMMA, text or ""):
            cells = ", ".join(f"c{i}" for i, kind in enumerate(self._types) if kind == "VARCHAR")
            test = f"regexp_full_match(x, '{_COMMA}') AND NOT regexp_full_match(x, '{_GROUPED}')"
            clear = f"SELECT 1 FROM (SELECT unnest([{cells}]) AS x FROM {self._from}) WHERE {test} LIMIT 1"
            if self._connection.sql(clear).fetchall():
                self._has_commas, self._first_comma = True, f"{found} in {self.place(row)}"
                return DecimalCommas()
            return InputError(
                f"{where}, whose comma may mark decimals or thousands. Save numbers with a decimal point, "
                "and without a separator of thousands."
            )
        if self._has_commas and re.fullmatch(r"[-+\d\s,]*\.[-+\d\s.,eE]*", text or ""):
            return InputError(
                f"{where}, and there is a decimal comma in {self._first_comma}. Save all numbers with one "
                "decimal mark, and without a separator of thousands."
            )
        expected = f"a list of {field.width}, each " * bool(field.width) + _EXPECTED[field.kind]
        return InputError(f"{where}, where {expected} is expected. Correct it, or remove its episode.")
