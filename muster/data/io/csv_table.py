"""Reads CSV files as spreadsheets save them: with any delimiter, title rows and empty rows."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from muster.contracts import DataError
from muster.data import read_options
from muster.data.io.text import read_text

Rows = list[tuple[int, list[str]]]

FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagepath", "imageid", "video")
MULTI_LABEL_COLUMNS = ("labels", "classes", "tags", "categories")
LABEL_COLUMNS = ("label", "class", "classname", "category", "target", *MULTI_LABEL_COLUMNS)
SPLIT_COLUMNS = ("split", "set", "subset")

_MAX_HEADER_ROW = 20
_QUOTED = re.compile(r'"([^"]|"")*"')
_SEPARATORS = {"space": r"\s", "none": "(?!)"}


def read_rows(path: Path, *, free_text: bool = False) -> Rows:
    """Returns the line number and the trimmed cells of each row that is not empty.

    With `free_text`, a cell may be of any length and hold whole lines, so quotes must be exact.
    """
    text = read_text(path)
    # Excel reads its delimiter from such a line.
    if hint := re.match(r'"?sep=(.)"?(?=[\r\n])', text, re.IGNORECASE):
        text = text[hint.end() :]

    def parse(delimiter: str, limit: int | None = None, **dialect: Any) -> Rows:
        lines, rows = io.StringIO(text, newline=""), Rows()
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)
        try:
            numbered = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            rows.extend(itertools.islice((pair for pair in numbered if any(pair[1])), limit))
        except csv.Error as error:
            if not dialect:
                raise DataError(f"{path}, line {reader.line_num}: {error}.") from None
            raise DataError(
                f"{path}, line {rows[-1][0] + 1 if rows else 1}: a quote is never closed, or text "
                "follows it. Inside a quoted cell, write each quote twice."
            ) from None
        return rows

    def count_equal_rows(delimiter: str) -> int:
        """The right delimiter gives the most rows with the same number of cells."""
        widths = Counter(len(row) for _, row in parse(delimiter, 50) if len(row) > 1)
        return max(widths.values(), default=0)

    if free_text:
        csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    delimiter = hint[1] if hint else max(",;\t|", key=count_equal_rows)
    if not free_text:
        return parse(delimiter)
    if not hint and 2 * count_equal_rows(delimiter) <= len(parse(delimiter, 50)):  # One column.
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    if delimiter == "\t":  # Many TSV files, such as GLUE's, quote nothing.
        literal = parse(delimiter, quoting=csv.QUOTE_NONE)
        cells = (cell for _, row in literal for cell in row if cell.startswith('"'))
        is_even = len({len(row) for _, row in literal}) == 1 and len(literal[0][1]) > 1
        if is_even and not all(map(_QUOTED.fullmatch, cells)):
            return literal
    return parse(delimiter, strict=True)


def read_table(path: Path, *, free_text: bool = False) -> Rows:
    """Returns the rows of `read_rows`, below a header from `data.columns` if that is set."""
    rows = read_rows(path, free_text=free_text)
    if (columns := read_options.current().columns) is None or not rows:
        return rows
    read_options.mark_used("columns")
    if not (named := add_named_header(rows)):
        raise DataError(
            f"{path}, line {rows[0][0]}: it has {len(rows[0][1])} cells, and data.columns names "
            f"{len(columns)}."
        )
    return named


def add_named_header(rows: Rows) -> Rows | None:
    """Returns the rows below `data.columns`, or None unless that fits the first of them."""
    columns = read_options.current().columns
    if not (columns and rows) or len(rows[0][1]) < len(columns) or any(rows[0][1][len(columns) :]):
        return None
    return [(0, ["" if name == "_" else name for name in columns]), *rows]


def normalize_title(title: str) -> str:
    """Returns a column's title in lower case, and without spaces or symbols."""
    return re.sub(r"[\W_]+", "", title.lower())


def header_candidates(rows: Rows) -> list[list[str]]:
    """Returns the rows that could be the header, with normalized titles."""
    return [list(map(normalize_title, row)) for _, row in rows[:_MAX_HEADER_ROW]]


def find_column(header: Sequence[str], names: Sequence[str]) -> int | None:
    """Returns the index of the first of `names` that the header has."""
    return next((header.index(name) for name in names if name in header), None)


def find_label_separator(title: str) -> str:
    """Returns the pattern between several labels in a cell of the column with this title."""
    if separator := read_options.current().label_separator:
        read_options.mark_used("label_separator")
        return _SEPARATORS.get(separator, re.escape(separator))
    return "[;|,]" if title in MULTI_LABEL_COLUMNS else "[;|]"


def rows_below(path: Path, table: Rows, header_row: int, *, free_text: bool = False) -> Rows:
    """Returns the data rows, padded to the header's length. Repeats of the header are dropped."""
    header = table[header_row][1]
    for line, row in table[header_row + 1 :]:
        if any(row[len(header) :]):
            raise DataError(f"{path}, line {line}: it has more cells than the header.")
        has_breaks = not free_text and any("\n" in cell or "\r" in cell for cell in row)
        if has_breaks and _has_unclosed_quote(row, header):
            raise DataError(f"{path}, line {line}: a quote above this line is never closed.")
    below = (pair for pair in table[header_row + 1 :] if pair[1] != header)
    return [(line, row + [""] * (len(header) - len(row))) for line, row in below]


def _has_unclosed_quote(row: Sequence[str], header: Sequence[str]) -> bool:
    """Returns whether a cell contains lines that look like whole rows."""
    later = (line for cell in row for line in cell.splitlines()[1:])
    return any(line.count(delimiter) >= len(header) - 1 for line in later for delimiter in ",;\t|")
