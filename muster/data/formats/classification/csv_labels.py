"""Reads class labels from CSV files that list the images or videos."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from muster.contracts import DataError, Problem
from muster.contracts.errors import truncate_list
from muster.data import read_options
from muster.data.discovery.file_index import FileIndex
from muster.data.io import csv_table
from muster.data.io.csv_table import LABEL_COLUMNS, MULTI_LABEL_COLUMNS, SPLIT_COLUMNS, find_column
from muster.data.io.text import errors_at, parse_class_name, parse_number
from muster.data.splits import infer_split, parse_split, split_or_train

LabelWeights = Mapping[str, float]
"""An item's class names, each with 1 or with its probability."""

_ItemsByKey = Mapping[str, list[Path]]

UNLISTED = "in no table"

FILE_COLUMNS = (*csv_table.FILE_COLUMNS, "name", "id")

_CLASS_WEIGHT = re.compile(r"([01]([.,]\d*)?)?")


def path_suffixes(reference: str) -> list[str]:
    """Returns a path's suffixes, longest first, with and then without the extension."""
    name = unicodedata.normalize("NFC", reference).strip()
    parts = [part for part in re.split(r"[\\/]+", name) if part not in ("", ".")]
    suffixes = ["/".join(parts[start:]) for start in range(len(parts))]
    return suffixes + [os.path.splitext(suffix)[0] for suffix in suffixes]


def lists_files(path: Path, items: Sequence[Path]) -> bool:
    """Returns whether a table mentions any of the items, and is not an unrelated CSV file."""
    names = {key for item in items for key in path_suffixes(item.name.lower())}
    cells = (cell for _, row in csv_table.read_rows(path)[:50] for cell in row if cell)
    return any(names.intersection(path_suffixes(cell.lower())[-1:]) for cell in cells)


def choose_tables(tree: FileIndex, items: Sequence[Path], problems: list[Problem]) -> list[Path]:
    """Returns the folder's tables of labels, and reports the others that list its files."""
    tables, options = [], read_options.current()
    group = csv_table.normalize_title(options.group or "")
    for path in tree.with_suffix(".csv", ".tsv"):
        if not lists_files(path, items):
            continue
        rows = csv_table.read_rows(path)
        header = csv_table.header_candidates(rows)[0]
        if "submission" in path.name.lower() and not options.as_first_release:
            reason = "a submission's labels are placeholders"
        elif {*header} <= {*FILE_COLUMNS, *SPLIT_COLUMNS, group} or (
            len({item.parent for item in items}) > 1
            and not options.columns
            and _is_metadata(header, rows)
        ):
            reason = "it has no labels"
        else:
            tables.append(path)
            continue
        if not (group and group in header):
            problems.append(Problem("table left out", tree.relpath(path), reason, bad=False))
    return tables


def _is_metadata(header: Sequence[str], rows: csv_table.Rows) -> bool:
    """Returns whether a table has a header, but neither a label nor a column for each class."""
    if not {*header} & {*FILE_COLUMNS} or {*header} & {*LABEL_COLUMNS}:
        return False
    others = [i for i, title in enumerate(header) if title not in (*FILE_COLUMNS, *SPLIT_COLUMNS)]
    columns = ([row[i] for _, row in rows[1:50] if row[i:]] for i in others)
    return len(others) < 2 or not any(all(map(_CLASS_WEIGHT.fullmatch, x)) for x in columns)


def read(
    tree: FileIndex, items: Sequence[Path], files: Sequence[Path], problems: list[Problem]
) -> tuple[dict[str, dict[Path, LabelWeights]], set[str]]:
    """Returns the labels of each split's items, and the classes that the headers declare."""
    by_key = defaultdict(list)
    for file in items:
        for key in dict.fromkeys(path_suffixes(tree.relpath(file))):
            by_key[key].append(file)
    for key in list(by_key):  # Add case-insensitive keys, for tables written on Windows.
        by_key[f"\0{key.lower()}"] += by_key[key]
    splits: dict[str, dict[Path, LabelWeights]] = defaultdict(dict)
    declared: set[str] = set()
    listed: set[Path] = set()
    for path in files:
        table = _Table(path, by_key)
        declared |= set(table.class_columns.values())
        for line, row in table.body:
            where = f"{tree.relpath(path)}, line {line}"
            with errors_at(f"{path}, line {line}"):
                split = table.split(row) or tree.split or infer_split(path.stem)
                split = split or tree.split_of(path)
                item = _find_item(row[table.file], by_key, tree, path, split)
                weights = table.weights(row)
            if item is None:
                problems.append(Problem("missing file, left out", where, row[table.file]))
                continue
            listed.add(item)
            if not weights and not (table.is_multi_label or table.class_columns):
                problems.append(Problem("file without a label, left out", where, row[table.file]))
            else:  # A file may have one row for each of its labels.
                labels = splits[split_or_train(split or tree.split_of(item, weights))]
                labels[item] = {**labels.get(item, {}), **weights}
    problems += _find_joined_names(tree.relpath(files[0]), splits)
    folders = {item.parent for item in listed}
    for unlisted in (item for item in items if item not in listed and item.parent in folders):
        problems.append(Problem("file without a label, left out", tree.relpath(unlisted), UNLISTED))
    return splits, declared


def _find_joined_names(
    table: str, splits: Mapping[str, Mapping[Path, LabelWeights]]
) -> list[Problem]:
    """Returns a note if names such as `dent chip` look like several labels in one cell."""
    names = {name for split in splits.values() for label in split.values() for name in label}
    for separator in () if read_options.current().label_separator else " ,/+&":
        words = {name: {word.strip() for word in name.split(separator)} - {""} for name in names}
        uses = Counter(word for parts in words.values() for word in parts)
        joined = [name for name, parts in words.items() if len(parts) > 1 and parts & names]
        if joined := sorted(name for name in joined if all(uses[x] > 1 for x in words[name])):
            setting = f"'data.label_separator={'space' if separator == ' ' else separator}'"
            detail = f"{truncate_list(map(repr, joined), 3)}. For several labels, set {setting}"
            return [Problem("table with names made of other names, kept", table, detail, bad=False)]
    return []


def _find_item(
    reference: str, by_key: _ItemsByKey, tree: FileIndex, table: Path, split: str | None
) -> Path | None:
    if not reference:
        raise ValueError("it names no file")
    keys = path_suffixes(reference)
    keys += [f"\0{key.lower()}" for key in keys]
    matches = next((by_key[key] for key in keys if key in by_key), [])
    if len(matches) > 1:
        matches = [item for item in matches if item.parent == table.parent] or matches
        matches = [item for item in matches if split and tree.split_of(item) == split] or matches
    if len(matches) > 1:
        raise ValueError(f"{reference!r} could be {' or '.join(map(tree.relpath, matches[:2]))}")
    return matches[0] if matches else None


class _Table:
    """A table with a file column, and either a label column or one numeric column per class."""

    def __init__(self, path: Path, by_key: _ItemsByKey) -> None:
        rows, options = csv_table.read_table(path), read_options.current()
        headers, first = csv_table.header_candidates(rows), rows[0][1] if rows else []
        top = next((i for i, h in enumerate(headers) if h[1:] and {*h} & {*FILE_COLUMNS}), None)
        if top is not None:
            header, titles = headers[top], rows[top][1]
            self.body = csv_table.rows_below(path, rows, top)
        elif len(first) == 2 and by_key.keys() & path_suffixes(first[0] or "?"):
            header, titles = ["file", "label"], []
            self.body = csv_table.rows_below(path, [(0, header), *rows], 0)
        else:
            raise DataError(
                f"{path}: found no header with the columns file and label. If it has none, name "
                "its columns, as in 'data.columns=[file,label,_]'."
            )
        self.file = find_column(header, FILE_COLUMNS) or 0
        self._label = find_column(header, LABEL_COLUMNS)
        self._split = find_column(header, SPLIT_COLUMNS)
        self.is_multi_label = self._label is not None and header[self._label] in MULTI_LABEL_COLUMNS
        if self._label is not None:
            self._separator = csv_table.find_label_separator(header[self._label])
        others = (*FILE_COLUMNS, *SPLIT_COLUMNS, csv_table.normalize_title(options.group or "file"))
        self.class_columns = {
            i: parse_class_name(title)
            for i, title in enumerate(titles)
            if self._label is None and title and header[i] not in others
        }
        if self._label is None and len(self.class_columns) < 2:
            raise DataError(f"{path}: it needs a column `label`, or one column for each class.")

    def split(self, row: Sequence[str]) -> str | None:
        return None if self._split is None else parse_split(row[self._split])

    def weights(self, row: Sequence[str]) -> LabelWeights:
        if self._label is not None:
            names = re.split(self._separator, row[self._label])
            return {parse_class_name(name): 1.0 for name in names if name.strip()}
        values = {name: parse_number(row[i] or 0) for i, name in self.class_columns.items()}
        for name, value in values.items():
            if not 0 <= value <= 1:
                raise ValueError(f"{name} is {value:g}, but a class's column must be from 0 to 1")
        return {name: value for name, value in values.items() if value}
