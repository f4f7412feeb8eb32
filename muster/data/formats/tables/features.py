"""Reads a table of numbers and categories, with one or more columns to predict."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from muster.contracts import ConfigError, Data, DataError, DataSpec, Problem
from muster.contracts.errors import truncate_list
from muster.contracts.facts import Facts
from muster.data import read_options
from muster.data.formats.label_maps import UNKNOWN_CLASS, sort_classes
from muster.data.formats.tables import cells, files, suspects
from muster.data.formats.tables.files import Table, to_class_name
from muster.data.io.csv_table import normalize_title
from muster.data.splits import ArrayDataset

FACT = "table_columns"
NUMBERS, CATEGORIES = "input/numbers", "input/categories"

_MAX_GUESSED_CLASSES = 20
_LOCATIONS = "/locations"


@dataclass(frozen=True)
class Columns:
    """The columns of each kind, by title. The features are sorted, so a file's order is free."""

    numbers: Sequence[str]
    categories: Sequence[str]
    targets: Sequence[str]

    def parse(self, table: Table, on_error: Callable[[int, str], None]) -> dict[str, np.ndarray]:
        """Returns the features, each as [row, column]."""
        numbers = np.zeros((len(table.lines), len(self.numbers)))
        categories = np.zeros((len(table.lines), len(self.categories)), object)
        for column, name in enumerate(self.numbers):
            numbers[:, column] = cells.parse_numbers(
                table, table.require(name, "a feature"), on_error
            )
        for column, name in enumerate(self.categories):
            categories[:, column] = cells.parse_categories(table, table.require(name, "a feature"))
        return {NUMBERS: numbers, CATEGORIES: categories}


def read(
    path: Path,
    targets: Sequence[str],
    ignored: Sequence[str],
    categorical: Sequence[str],
    trained: DataSpec | None,
) -> Data:
    problems: list[Problem] = []
    splits = files.read_splits(path, targets, problems)
    return from_tables(path.name, splits, targets, ignored, categorical, trained, problems)


def from_tables(
    name: str,
    splits: Mapping[str, Sequence[Table]],
    targets: Sequence[str],
    ignored: Sequence[str],
    categorical: Sequence[str],
    trained: DataSpec | None,
    problems: list[Problem],
) -> Data:
    """A trained run's columns and classes apply, if there is one."""
    if not splits or not (first := next(iter(splits.values()))[0]).lines:
        raise DataError(f"{name} has no rows.")
    if not targets:
        raise ConfigError(
            f"data.target is required: the column of {name} to predict.\n"
            f"  Columns: {truncate_list(first.columns, 20)}"
        )
    if trained and FACT in trained.facts:
        columns = Columns(**trained.facts[FACT])
    else:
        columns = _sort_columns(first, targets, ignored, categorical)
    are_classes = _are_classes(first, targets)
    parts = {
        split: [_parse(x, columns, targets, are_classes, problems) for x in own]
        for split, own in splits.items()
    }
    arrays = {
        split: {key: np.concatenate([x[key] for x in kept]) for key in kept[0]}
        for split, own in parts.items()
        if (kept := [x for x in own if x])
    }
    if not arrays:
        raise DataError(f"{name}: no row has a value for {targets[0]}.")
    classes = _number_classes(arrays, trained, problems) if are_classes else ()
    if trained is None:
        problems += suspects.find(columns.numbers, columns.categories, *_stack(arrays))
    digest = hashlib.sha256(repr(classes).encode())
    for split, own in arrays.items():
        digest.update(repr([split, own[CATEGORIES].tolist()]).encode())
        digest.update(own[NUMBERS].tobytes() + own["label"].tobytes())
    facts = {
        FACT: asdict(columns),
        **Facts(label_shape=None if classes else [len(targets)]).to_dict(),
    }
    locations = {split: own.pop(_LOCATIONS).tolist() for split, own in arrays.items()}
    is_guess = read_options.current().label_type == "auto"
    return Data(
        DataSpec((), classes, facts=facts),
        {k: ArrayDataset(own, locations[k]) for k, own in arrays.items() if locations[k]},
        name,
        digest.hexdigest(),
        problems,
        {"data.label_type": "classes" if classes else "values"} if is_guess else {},
    )


def _sort_columns(
    table: Table, targets: Sequence[str], ignored: Sequence[str], categorical: Sequence[str]
) -> Columns:
    group = read_options.current().group
    settings = {"target": targets, "ignore": ignored, "categorical": categorical}
    named = {
        key: [table.require(name, f"data.{key}") for name in names]
        for key, names in (settings | {"group": [group] if group else []}).items()
    }
    unused = {*named["target"], *named["ignore"], *named["group"]}
    if both := unused & {*named["categorical"]}:
        raise ConfigError(f"data.categorical: {min(both)} is no feature.")
    if not (
        features := sorted(table.columns.keys() - unused, key=lambda x: (normalize_title(x), x))
    ):
        raise DataError(f"{table.path} has no column to predict {targets[0]} from.")
    numbers = [
        x
        for x in features
        if x not in named["categorical"] and cells.looks_numeric(table.columns[x])
    ]
    return Columns(numbers, [x for x in features if x not in numbers], named["target"])


def _are_classes(table: Table, targets: Sequence[str]) -> bool:
    options, title = read_options.current(), table.require(targets[0], "data.target")
    read_options.mark_used("label_type")
    is_numeric = cells.looks_numeric(table.columns[title])
    kind = options.label_type
    if kind == "values" and not is_numeric:
        raise DataError(f"data.label_type=values: {title} holds text, and no numbers.")
    names = np.unique(cells.parse_categories(table, title)[:1000])
    if kind == "auto" and not is_numeric and suspects.has_units(names):
        raise DataError(
            f"data.target: {title} holds numbers with units, as in {names[-1]!r}. Remove the "
            "units, or set data.label_type=classes."
        )
    if kind == "auto":
        kind = options.implied_label_type if is_numeric else "classes"
    if kind == "auto":
        values = cells.parse_numbers(table, title, lambda *_: None)
        distinct = np.unique(values[~np.isnan(values)])
        are_few = len(distinct) <= min(_MAX_GUESSED_CLASSES, len(values) / 2)
        return not targets[1:] and are_few and bool((distinct % 1 == 0).all())
    if kind == "classes" and targets[1:]:
        raise ConfigError("data.target: several columns are for regression, and must be numbers.")
    return kind == "classes"


def _parse(
    table: Table,
    columns: Columns,
    targets: Sequence[str],
    are_classes: bool,
    problems: list[Problem],
) -> dict[str, np.ndarray]:
    """Returns the rows that have a target, or nothing if the table has none."""

    def report(row: int, detail: str) -> None:
        if "thousands separator" in detail:  # The whole column would be misread.
            raise DataError(f"{table.locate(row)}: {detail}.")
        problems.append(
            Problem("cell that is no number, taken as missing", table.locate(row), detail)
        )

    titles = [table.find(name) or "" for name in targets]
    if not all(titles) or not any(table.columns[titles[0]]):
        problems.append(Problem("table left out", table.path.name, "it has no targets", bad=False))
        return {}
    if are_classes:
        names = cells.parse_categories(table, titles[0])
        labels, is_kept = np.array([x and to_class_name(x) for x in names], object), names != ""
    else:
        labels = np.column_stack([cells.parse_numbers(table, title, report) for title in titles])
        is_kept = ~np.isnan(labels).any(axis=1)
    for row in np.flatnonzero(~is_kept).tolist():
        problems.append(Problem("row without a target, left out", table.locate(row), titles[0]))
    fields = columns.parse(table, report) | {"label": labels}
    fields[_LOCATIONS] = np.array(list(map(table.locate, range(len(labels)))), object)
    if (group := read_options.current().group) and table.find(group):
        fields[group] = cells.parse_categories(table, table.require(group, "data.group"))
    return {name: array[is_kept] for name, array in fields.items()}


def _number_classes(
    splits: dict[str, dict[str, Any]], trained: DataSpec | None, problems: list[Problem]
) -> tuple[str, ...]:
    """Replaces the names by indices, in place."""
    found = {name for arrays in splits.values() for name in arrays["label"]}
    classes = trained.classes if trained else sort_classes(found)
    if len(classes) < 2:
        raise DataError(f"data.target has only the value {truncate_list(classes)}.")
    for name in sorted(found - {*classes}):
        problems.append(Problem(f"rows {UNKNOWN_CLASS}", "data.target", name))
    indices = {name: index for index, name in enumerate(classes)}
    for split, arrays in splits.items():
        labels = np.array([indices.get(name, -1) for name in arrays["label"]], np.int32)
        splits[split] = {k: x[labels >= 0] for k, x in (arrays | {"label": labels}).items()}
    return classes


def _stack(splits: Mapping[str, Mapping[str, np.ndarray]]) -> list[np.ndarray]:
    """Returns the features and the labels of the training split, or else of the first."""
    return [next(iter(splits.values()))[name] for name in (NUMBERS, CATEGORIES, "label")]
