"""Parses a table's cells as numbers or categories."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from muster.data.formats.tables.files import Table
from muster.data.io import text

SPELLINGS = {
    **dict.fromkeys(("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"), ""),
    **dict.fromkeys(("TRUE", "True"), "true"),
    **dict.fromkeys(("FALSE", "False"), "false"),
}
"""The other ways to write a category. The empty one is a missing cell."""

_MISSING_NUMBERS = ("", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "null", "none")


def is_missing_number(cell: str) -> bool:
    return cell.lower() in _MISSING_NUMBERS


def looks_numeric(cells: Sequence[str]) -> bool:
    """Returns whether nine in ten of the cells that are filled hold a number."""
    filled = [cell for cell in cells[:: len(cells) // 2000 + 1] if not is_missing_number(cell)]
    return sum(map(_is_number, filled)) >= 0.9 * len(filled) > 0


def parse_numbers(table: Table, title: str, on_error: Callable[[int, str], None]) -> np.ndarray:
    """Returns NaN for a missing cell, and for a wrong one, whose row `on_error` gets."""
    cells, values = table.columns[title], np.full(len(table.lines), np.nan)
    decimal_comma = any(map(text.has_decimal_comma, cells))
    for row, cell in enumerate(cells):
        if not is_missing_number(cell):
            try:
                values[row] = text.parse_number(cell, decimal_comma=decimal_comma)
            except ValueError as error:
                on_error(row, f"{title}: {error}")
    return values


def parse_categories(table: Table, title: str) -> np.ndarray:
    cells = (sys.intern(SPELLINGS.get(cell, str(cell))) for cell in table.columns[title])
    return np.fromiter(cells, object, len(table.lines))


def _is_number(cell: str) -> bool:
    for decimal_comma in (False, True):
        with suppress(ValueError):
            text.parse_number(cell.replace(",", "", cell.count(",") * decimal_comma))
            return True
    return False
