"""Files with class labels: a folder for each class, or a table of files and labels."""

from __future__ import annotations

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from muster.contracts import DataError, DataSpec, Problem
from muster.contracts.errors import some
from muster.data import tables
from muster.data.splits import split_named
from muster.data.tree import Tree, class_name, number

Kind = Literal["single", "multi", "soft"]
Weights = Mapping[str, float]
"""An item's classes, each with 1 or with its share."""

_FILE = (
    "file",
    "filename",
    "filepath",
    "path",
    "image",
    "imagepath",
    "imageid",
    "video",
    "name",
    "id",
)
_MANY = ("labels", "classes", "tags", "categories")
_LABEL = ("label", "class", "classname", "category", "target", *_MANY)
_SPLIT = ("split", "set", "subset")

log = logging.getLogger("muster")


@dataclass(frozen=True)
class Labelled:
    """Items with their labels.

    Attributes:
        splits: Each item with its label: a class's index if `kind` is single, and otherwise
            float32 with a value for each class.
        description: The form that the labels were found in.
    """

    splits: dict[str, list[tuple[Path, np.ndarray]]]
    classes: tuple[str, ...]
    kind: Kind
    description: str
    problems: list[Problem] = field(default_factory=list)


def read(
    tree: Tree, items: Sequence[Path], table: Path | None, trained: DataSpec | None
) -> Labelled:
    """Labels the items from tables if there are any, and otherwise by their folders.

    Args:
        tree: The data set's folder.
        items: The files or folders in it that are examples.
        table: The one table to read, if the user has named it.
        trained: The spec of a finished run, whose classes then apply, by name.
    """
    problems: list[Problem] = []
    found = (
        [table]
        if table
        else [p for p in tree.with_suffix(".csv", ".tsv") if _lists_files(p, items)]
    )
    if found:
        splits, declared = _from_tables(tree, items, found, problems)
    else:
        splits, declared = _from_folders(tree, items, problems), set()
    weights = [w for split in splits.values() for w in split.values()]
    names = declared | {name for w in weights for name in w}
    classes = trained.classes if trained else class_order(names)
    if not names & set(classes) or len(classes) < 2:
        wanted = f"the run's classes are {some(classes)}" if trained else "two or more are needed"
        raise DataError(
            f"{tree.root} has the classes: {some(sorted(names)) or 'none'}, but {wanted}. Give a "
            "folder for each class, or a CSV file with the columns file and label."
        )
    kind = _kind(weights)
    if trained and kind == "single":
        kind = trained.facts.get("labels", kind)
    index = {name: position for position, name in enumerate(classes)}
    encoded = defaultdict(list)
    for split, labels in splits.items():
        for item, own in labels.items():
            if unknown := own.keys() - index.keys():
                fault = "example of a class that the run lacks, left out"
                problems.append(Problem(fault, tree.name(item), min(unknown)))
            else:
                encoded[split].append((item, _encode(own, index, kind)))
    return Labelled(dict(encoded), classes, kind, "CSV" if found else "class folders", problems)


def class_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorted, with 2 before 10."""

    def key(name: str) -> tuple[list[str], str]:
        return [
            part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)
        ], name

    ordered = tuple(sorted(names, key=key))
    warn_of_lookalikes(ordered)
    return ordered


def warn_of_lookalikes(names: Iterable[str]) -> None:
    """Class names that differ only by case or spaces are most likely a slip."""
    alike = defaultdict(list)
    for name in names:
        alike["".join(name.casefold().split())].append(name)
    for group in alike.values():
        if len(group) > 1:
            log.warning(
                "These classes differ only by case or spaces, and are kept apart: %s", group
            )


def _kind(weights: Sequence[Weights]) -> Kind:
    if any(value != 1 for own in weights for value in own.values()):
        return "soft" if all(abs(sum(own.values()) - 1) < 0.02 for own in weights) else "multi"
    return "single" if all(len(own) == 1 for own in weights) else "multi"


def _encode(own: Weights, index: Mapping[str, int], kind: Kind) -> np.ndarray:
    if kind == "single":
        return np.array(index[next(iter(own))], np.int32)
    dense = np.zeros(len(index), np.float32)
    dense[[index[name] for name in own]] = list(own.values())
    return dense


def _split(name: str | None) -> str:
    return "train" if name in (None, "trainval") else str(name)


def _from_folders(
    tree: Tree, items: Sequence[Path], problems: list[Problem]
) -> dict[str, dict[Path, Weights]]:
    folders = {item: Path(tree.name(item)).parts[:-1] for item in items}
    # An archive often unpacks into one more folder than was meant.
    while len(tops := {parts[:1] for parts in folders.values()} - {()}) == 1:
        if max(map(len, folders.values())) < 2 or _is_bare_split(min(tops)[0]):
            break
        folders = {item: parts[1:] for item, parts in folders.items()}
    # "train" and "training dog" may also be classes. A split has folders of its own, and either
    # a bare name or only other splits beside it.
    above = {parts[0] for parts in folders.values() if len(parts) > 1}
    only_splits = all(_is_split(parts[0]) for parts in folders.values() if parts)
    by_split = bool(above and only_splits) or any(map(_is_bare_split, above))
    if only_splits and not above and any(folders.values()):
        raise DataError(f"{tree.root} has split folders, but no class folders in them and no CSV.")
    splits: dict[str, dict[Path, Weights]] = defaultdict(dict)
    for item, parts in folders.items():
        if len(parts) < 1 + by_split or (by_split and not _is_split(parts[0])):
            problems.append(
                Problem("file in no class folder, left out", tree.name(item), "no label")
            )
        else:
            split = _split(split_named(parts[0]) if by_split else None)
            splits[split][item] = {class_name(parts[by_split]): 1.0}
    return splits


def _is_split(folder: str) -> bool:
    return split_named(folder) is not None


def _is_bare_split(folder: str) -> bool:
    """As `train` and `val2017` are, and `lab_test` is not."""
    return _is_split(folder) and len(re.findall("[a-z]+", folder.lower())) == 1


def _keys(written: str) -> list[str]:
    """A path's endings, longest first, with and then without its extension."""
    parts = [part for part in re.split(r"[\\/]+", class_name(written)) if part not in ("", ".")]
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    return endings + [os.path.splitext(ending)[0] for ending in endings]


def _lists_files(path: Path, items: Sequence[Path]) -> bool:
    """Whether a table is about the items at all, and not a stray."""
    names = {key for item in items for key in _keys(item.name)}
    cells = (cell for _, row in tables.rows(path)[:50] for cell in row if cell)
    return any(names.intersection(_keys(cell)[-1:]) for cell in cells)


def _from_tables(
    tree: Tree, items: Sequence[Path], files: Sequence[Path], problems: list[Problem]
) -> tuple[dict[str, dict[Path, Weights]], set[str]]:
    by_key = defaultdict(list)
    for known in items:
        for key in dict.fromkeys(_keys(tree.name(known))):
            by_key[key].append(known)
    splits: dict[str, dict[Path, Weights]] = defaultdict(dict)
    declared: set[str] = set()
    listed: set[Path] = set()
    for path in files:
        table = _Table(path, by_key)
        declared |= set(table.class_columns.values())
        for line, row in table.body:
            where = f"{tree.name(path)}, line {line}"
            try:
                split = table.split(row) or split_named(path.stem) or tree.split_of(path)
                item = _find(row[table.file], by_key, tree, path, split)
                own = table.weights(row)
            except ValueError as error:
                raise DataError(f"{path}, line {line}: {error}.") from None
            listed |= {item} if item else set()
            if item is None:
                problems.append(Problem("missing file, left out", where, row[table.file]))
            elif not own and not (table.many or table.class_columns):
                problems.append(Problem("file without a label, left out", where, row[table.file]))
            else:  # A file may have one row for each of its labels.
                members = splits[_split(split or tree.split_of(item, own))]
                members[item] = {**members.get(item, {}), **own}
    folders = {item.parent for item in listed}
    for stray in (item for item in items if item not in listed and item.parent in folders):
        problems.append(Problem("file without a label, left out", tree.name(stray), "in no table"))
    return splits, declared


def _find(
    written: str, by_key: Mapping[str, list[Path]], tree: Tree, table: Path, split: str | None
) -> Path | None:
    if not written:
        raise ValueError("it names no file")
    found = next((by_key[key] for key in _keys(written) if key in by_key), [])
    if len(found) > 1:
        found = [item for item in found if item.parent == table.parent] or found
        found = [item for item in found if split and tree.split_of(item) == split] or found
    if len(found) > 1:
        raise ValueError(f"{written!r} could be {tree.name(found[0])} or {tree.name(found[1])}")
    return found[0] if found else None


class _Table:
    """A table's columns: a file, and either its labels or one number for each class."""

    def __init__(self, path: Path, by_key: Mapping[str, list[Path]]) -> None:
        rows = tables.rows(path)
        heads = [[re.sub(r"[\W_]+", "", cell.lower()) for cell in row] for _, row in rows[:10]]
        top = next(
            (i for i, row in enumerate(heads) if len(row) > 1 and set(row) & set(_FILE)), None
        )
        if top is not None:
            header, titles, body = heads[top], rows[top][1], rows[top + 1 :]
        elif rows and len(rows[0][1]) == 2 and set(_keys(rows[0][1][0] or "?")) & by_key.keys():
            header, titles, body = ["file", "label"], [], rows
        else:
            raise DataError(f"{path}: found no header with the columns file and label.")

        def column(names: Sequence[str]) -> int | None:
            return next((header.index(name) for name in names if name in header), None)

        self.file, self._label, self._split = column(_FILE) or 0, column(_LABEL), column(_SPLIT)
        self.many = self._label is not None and header[self._label] in _MANY
        self.class_columns = {
            position: class_name(title)
            for position, title in enumerate(titles)
            if self._label is None and title and header[position] not in (*_FILE, *_SPLIT)
        }
        if self._label is None and len(self.class_columns) < 2:
            raise DataError(f"{path}: it needs a column `label`, or one column for each class.")
        for line, row in body:
            if any(row[len(header) :]):
                raise DataError(f"{path}, line {line}: it has more cells than the header.")
        self.body = [(line, row + [""] * (len(header) - len(row))) for line, row in body]

    def split(self, row: Sequence[str]) -> str | None:
        if self._split is None:
            return None
        if (name := split_named(row[self._split])) is None:
            raise ValueError(f"the split {row[self._split]!r} is not train, val or test")
        return name

    def weights(self, row: Sequence[str]) -> Weights:
        if self._label is not None:
            names = re.split("[;|,]" if self.many else "[;|]", row[self._label])
            return {class_name(name): 1.0 for name in names if name.strip()}
        values = {name: number(row[i] or 0) for i, name in self.class_columns.items()}
        if odd := [name for name, value in values.items() if not 0 <= value <= 1]:
            raise ValueError(f"{odd[0]} is {values[odd[0]]:g}, but a class's column holds 0 to 1")
        return {name: value for name, value in values.items() if value}
