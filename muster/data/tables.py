"""CSV files as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
from collections import Counter
from pathlib import Path

from muster.contracts import DataError
from muster.data.tree import read_text


def rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, each with its line number and its trimmed cells."""
    text = read_text(path)

    def parse(delimiter: str, limit: int | None = None) -> list[tuple[int, list[str]]]:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            numbered = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            return list(itertools.islice((pair for pair in numbered if any(pair[1])), limit))
        except csv.Error as error:
            raise DataError(f"{path}, line {reader.line_num}: {error}.") from None

    def evenness(delimiter: str) -> int:
        """The right delimiter cuts the most rows into equally many cells."""
        widths = Counter(len(row) for _, row in parse(delimiter, 50) if len(row) > 1)
        return max(widths.values(), default=0)

    return parse(max(",;\t|", key=evenness))
