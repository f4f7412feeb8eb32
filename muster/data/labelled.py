"""Files with class labels: a folder for each class, or a table of files and labels."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from muster.contracts import DataError, DataSpec, Problem
from muster.contracts.errors import some
from muster.data import label_tables
from muster.data.label_tables import Weights
from muster.data.splits import or_train, split_named
from muster.data.tree import Tree, class_name

Kind = Literal["single", "multi", "soft"]

LACKED = "of a class that the run lacks, left out"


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
        else [p for p in tree.with_suffix(".csv", ".tsv") if label_tables.lists_files(p, items)]
    )
    if found:
        splits, declared = label_tables.read(tree, items, found, problems)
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
            split = or_train(split_named(parts[0]) if by_split else None)
            splits[split][item] = {class_name(parts[by_split]): 1.0}
    return splits


def _is_split(folder: str) -> bool:
    return split_named(folder) is not None


def _is_bare_split(folder: str) -> bool:
    """As `train` and `val2017` are, and `lab_test` is not."""
    return _is_split(folder) and len(re.findall("[a-z]+", folder.lower())) == 1
