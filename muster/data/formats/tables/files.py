"""Finds a data set's tables, and reads each as named columns of text."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster.contracts import DataError, Problem
from muster.contracts.errors import suggest, truncate_list
from muster.data.discovery.file_index import FileIndex
from muster.data.io import csv_table, text
from muster.data.io.csv_table import normalize_title
from muster.data.splits import infer_split, split_or_train

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")


class ListCell(str):
    """A JSON list, as text and as its items."""

    items: list[str]


@dataclass(frozen=True)
class Table:
    """The cells of each column by its title, and the line on which each row ends."""

    path: Path
    columns: Mapping[str, Sequence[str]]
    lines: Sequence[int]

    def find(self, *names: str) -> str | None:
        """Returns the title of the first name that is a column, whatever its case or spacing."""
        loose = {normalize_title(title) or title: title for title in reversed(list(self.columns))}
        found = (x if x in self.columns else loose.get(normalize_title(x)) for x in names)
        return next(filter(None, found), None)

    def require(self, name: str, purpose: str) -> str:
        if (title := self.find(name)) is None:
            raise DataError(
                f"{self.path} has no column {name!r}, for {purpose}.{suggest(name, self.columns)}"
                f"\n  Columns: {truncate_list(self.columns, 20)}"
            )
        return title

    def locate(self, row: int) -> str:
        return f"{self.path.name}, line {self.lines[row]}"

    def take(self, rows: Sequence[int]) -> Table:
        columns = {title: [cells[i] for i in rows] for title, cells in self.columns.items()}
        return Table(self.path, columns, [self.lines[i] for i in rows])


def read_table(path: Path, expected: Iterable[str] = ()) -> Table:
    """`expected` are titles that tell the header from any rows above it."""
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return _read_json_lines(path)
    if not (rows := csv_table.read_table(path, free_text=True)):
        raise DataError(f"{path} is empty.")
    known, headers = set(map(normalize_title, expected)), csv_table.header_candidates(rows)
    width = max(sum(map(bool, row)) for _, row in rows[: len(headers)])
    full = [top for top in range(len(headers)) if 2 * sum(map(bool, rows[top][1])) > width]
    top = next((top for top in full if known & {*headers[top]} - {""}), full[0])
    titles, body = rows[top][1], csv_table.rows_below(path, rows, top, free_text=True)
    if twice := [title for title, count in Counter(titles).items() if title and count > 1]:
        raise DataError(f"{path}, line {rows[top][0]}: two columns are named {twice[0]!r}.")
    columns = {title: [row[i] for _, row in body] for i, title in enumerate(titles) if title}
    return Table(path, columns, [line for line, _ in body])


def from_records(path: Path, records: Sequence[Mapping[Any, Any]], lines: Sequence[int]) -> Table:
    titles = dict.fromkeys(key for record in records for key in record)
    return Table(path, {str(x): [_to_cell(y.get(x)) for y in records] for x in titles}, lines)


def read_source(source: Any, expected: Iterable[str]) -> Table:
    """Reads what a user predicts on: a file, a DataFrame, or one row as a dict."""
    if isinstance(source, Path):
        return read_table(source, expected)
    if not (isinstance(source, Mapping) or hasattr(source, "to_dict")):
        raise DataError(f"expected a file, a dict or a DataFrame, not this {type(source).__name__}")
    records = source.to_dict("records") if hasattr(source, "columns") else [dict(source)]
    return from_records(Path("The input"), records, range(len(records)))


def read_splits(
    path: Path, expected: Sequence[str], problems: list[Problem]
) -> dict[str, list[Table]]:
    """Returns each split's tables. A file's name, its folder or a column gives the split."""
    files = {path: "train"} if not path.is_dir() else _list_files(FileIndex(path), problems)
    splits = defaultdict(list)
    for file, split in files.items():
        table = read_table(file, expected)
        title = table.find(*csv_table.SPLIT_COLUMNS)
        named = [_name_split(cell) for cell in table.columns[title]] if title else []
        if not any(named):  # A column such as `set` may be a feature.
            splits[split].append(table)
            continue
        if None in named:
            raise DataError(
                f"{table.locate(named.index(None))}: {title} is not train, val or test."
            )
        others = Table(file, {k: v for k, v in table.columns.items() if k != title}, table.lines)
        for name in dict.fromkeys(named):
            splits[split_or_train(name)].append(
                others.take([row for row, own in enumerate(named) if own == name])
            )
    return {name: splits[name] for name in ("train", "validation", "test") if name in splits}


def to_class_name(cell: str) -> str:
    """A spreadsheet writes the class 1 as 1.0, and true as TRUE."""
    name = text.parse_class_name(cell)
    return (
        name.lower()
        if name in ("TRUE", "True", "FALSE", "False")
        else re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)
    )


def _list_files(tree: FileIndex, problems: list[Problem]) -> dict[Path, str]:
    if not (files := tree.with_suffix(*SUFFIXES)):
        raise DataError(f"data.path={tree.root}: found no {', '.join(SUFFIXES)} file.")
    named = {file: _name_split(file.stem) or tree.split_of(file) for file in files}
    if not any(named.values()) and files[1:]:
        raise DataError(
            f"data.path={tree.root} holds {truncate_list(map(tree.relpath, files))}. Name one, or "
            "put train, val or test in their names."
        )
    if "train" in named.values():
        for file in (file for file in files if not named[file]):
            problems.append(
                Problem("table left out", tree.relpath(file), "it names no split", bad=False)
            )
            del named[file]
    return {file: split_or_train(split) for file, split in named.items()}


def _name_split(name: str) -> str | None:
    return infer_split(re.sub(r"(?i)(?<![a-z])dev(?![a-z])", "val", name))


def _read_json_lines(path: Path) -> Table:
    records, lines = [], text.read_lines(path)
    for number, line in lines:
        try:
            records.append(record := json.loads(line))
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {number}: this is not valid JSON: {error}.") from None
        if not isinstance(record, dict):
            raise DataError(f"{path}, line {number}: expected an object, in braces.")
    return from_records(path, records, [number for number, _ in lines])


def _to_cell(value: Any) -> str:
    if isinstance(value, list):
        cell = ListCell(json.dumps(value, ensure_ascii=False))
        cell.items = list(map(_to_cell, value))
        return cell
    is_missing = value is None or (str(value) in ("nan", "<NA>", "NaT") and type(value) is not str)
    # JSON can spell half of a surrogate pair, which is no character.
    return "" if is_missing else str(value).strip().encode(errors="replace").decode()
