"""Reads labelled texts from tables, or from a folder for each class."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from muster.contracts import ConfigError, Data, DataError, DataSpec, Problem
from muster.contracts.errors import truncate_list
from muster.contracts.facts import Facts
from muster.data import leaks, read_options
from muster.data.discovery.file_index import FileIndex
from muster.data.formats.label_maps import UNKNOWN_CLASS, sort_classes
from muster.data.formats.tables import files
from muster.data.formats.tables.files import ListCell, Table, to_class_name
from muster.data.io import csv_table, text
from muster.data.splits import SPLIT_WORDS, LocatedRows, split_or_train

FIELDS = ("text", "text_pair")
DOCUMENT_SUFFIXES = (".txt", ".md", "")

_TEXTS = (
    *("text", "sentence", "review", "content", "comment", "commenttext", "message", "body"),
    *("tweet", "question", "utterance", "document"),
)
_PAIRS = (
    *(("text", "textpair"), ("text1", "text2"), ("texta", "textb"), ("sentence1", "sentence2")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
)
_LABELS = (*csv_table.LABEL_COLUMNS, "goldlabel", "intent", "sentiment", "topic")
_IDS = ("id", "idx", "index")
TITLES = (*_TEXTS, *(title for pair in _PAIRS for title in pair), *_LABELS)


class _Item(NamedTuple):
    where: str
    fields: dict[str, Any]
    classes: list[str]


def read(
    path: Path, columns: Sequence[str], targets: Sequence[str], trained: DataSpec | None
) -> Data:
    """`columns` and `targets` are the titles of the texts and the labels, or empty to find them."""
    problems: list[Problem] = []
    guesses: dict[str, object] = {}
    tree = FileIndex(path) if path.is_dir() else None
    if tree and not tree.with_suffix(*files.SUFFIXES):
        if columns or targets:
            raise ConfigError(f"data.{'text' if columns else 'target'}: {path} holds no table.")
        return _to_data(path, _read_folders(tree, problems), trained, problems, guesses)
    splits: dict[str, list[_Item]] = defaultdict(list)
    for split, tables in files.read_splits(path, [*columns, *targets] or TITLES, problems).items():
        for table in tables:
            if not splits:
                columns = columns or guesses.setdefault("data.text", find_texts(table, targets))  # type: ignore[assignment]
                targets = targets or guesses.setdefault(
                    "data.target", _find_targets(table, columns)
                )  # type: ignore[assignment]
            title = table.find(targets[0])
            if splits and (title is None or {*table.columns[title]} <= {"", "-1"}):
                problems.append(
                    Problem("table left out", table.path.name, "it has no labels", bad=False)
                )
            else:
                splits[split] += _read_rows(table, columns, targets, problems)
    return _to_data(path, splits, trained, problems, guesses, has_class_columns=len(targets) > 1)


def find_texts(table: Table, targets: Sequence[str] = ()) -> list[str]:
    """Returns the title of the texts, or those of a pair."""
    for names in (*_PAIRS, *zip(_TEXTS)):
        if all(titles := [table.find(name) or "" for name in names]):
            return titles
    others = [x for x in table.columns if x not in map(table.find, (*targets, *_LABELS, *_IDS))]
    if len(others) != 1:
        raise DataError(_ask_for(table, "data.text", "texts"))
    return others


def _find_targets(table: Table, texts: Sequence[str]) -> list[str]:
    if title := table.find(*_LABELS):
        return [title]
    group = read_options.current().group or "id"
    others = [x for x in table.columns if x not in map(table.find, (*texts, *_IDS, group))]
    if len(others) == 1 or (others and all({*table.columns[x]} <= {"0", "1"} for x in others)):
        return others
    raise DataError(_ask_for(table, "data.target", "labels"))


def _ask_for(table: Table, key: str, content: str) -> str:
    return (
        f"{table.path}: name the column of {content} with {key}=COLUMN.\n"
        f"  Columns: {truncate_list(map(text.short_repr, table.columns), 20)}\n"
        "  If the file has no header, name its columns, as in 'data.columns=[text,label]'."
    )


def _read_rows(
    table: Table, columns: Sequence[str], targets: Sequence[str], problems: list[Problem]
) -> list[_Item]:
    titles = {k: table.require(x, "data.text") for k, x in zip(FIELDS, columns, strict=False)}
    if group := read_options.current().group:
        titles.setdefault(group, table.require(group, "data.group"))
    labels = {name: table.columns[table.require(name, "data.target")] for name in targets}
    kind = csv_table.normalize_title(targets[0])
    separator, items = "" if targets[1:] else csv_table.find_label_separator(kind), []
    for row in range(len(table.lines)):
        fields = {name: table.columns[title][row] for name, title in titles.items()}
        where, cell = table.locate(row), labels[targets[0]][row]
        with text.errors_at(where):
            if targets[1:]:
                names = [name for name, cells in labels.items() if text.parse_flag(cells[row])]
            else:
                names = cell.items if isinstance(cell, ListCell) else re.split(separator, cell)
            classes = [to_class_name(name) for name in names if name.strip()]
        may_have_none = (
            targets[1:] or isinstance(cell, ListCell) or kind in csv_table.MULTI_LABEL_COLUMNS
        )
        if not fields["text"]:
            problems.append(Problem("row without a text, left out", where, titles["text"]))
        elif not (classes or may_have_none):
            problems.append(Problem("row without a label, left out", where, targets[0]))
        else:
            items.append(_Item(where, {k: to_plain_text(x) for k, x in fields.items()}, classes))
    return items


def to_plain_text(content: str) -> str:
    """A file's line endings must not change a text's tokens."""
    return re.sub(r"\r+\n?", "\n", content).strip()


def _read_folders(tree: FileIndex, problems: list[Problem]) -> dict[str, list[_Item]]:
    splits = defaultdict(list)
    for file in tree.files:
        parts = (name := tree.relpath(file)).split("/")[:-1]
        split = SPLIT_WORDS.get(parts[0].lower()) if parts else None
        if not (classes := parts[bool(split) :][:1]) or classes == ["unsup"]:  # as in IMDB's
            continue
        if file.suffix.lower() not in DOCUMENT_SUFFIXES:
            problems.append(Problem("file that is no text, left out", name, file.suffix, bad=False))
        elif content := to_plain_text(text.read_text(file)):
            fields = {"text": content, "file": name}
            splits[split_or_train(split)].append(_Item(name, fields, [to_class_name(classes[0])]))
        else:
            problems.append(Problem("empty text, left out", name, "no characters"))
    if not splits:
        raise DataError(
            f"data.path={tree.root}: found no {', '.join(files.SUFFIXES)} file, and no folder of "
            ".txt files for each class."
        )
    return splits


def _to_data(
    path: Path,
    splits: Mapping[str, Sequence[_Item]],
    trained: DataSpec | None,
    problems: list[Problem],
    guesses: Mapping[str, Any],
    *,
    has_class_columns: bool = False,
) -> Data:
    items = [item for split in splits.values() for item in split]
    if not items:
        raise DataError(f"data.path={path}: no row has both a text and a label.")
    classes = (
        trained.classes if trained else sort_classes({x for item in items for x in item.classes})
    )
    is_multi = has_class_columns or any(len(item.classes) != 1 for item in items)
    if trained and is_multi and Facts.of(trained).labels != "multi":
        raise DataError(f"data.path={path} has several labels for a text, and the run has one.")
    is_multi = Facts.of(trained).labels == "multi" if trained else is_multi
    indices, digest = {name: i for i, name in enumerate(classes)}, hashlib.sha256()
    examples: dict[str, LocatedRows] = {}
    for split, own in splits.items():
        for item in own:
            if unknown := [name for name in item.classes if name not in indices]:
                problems.append(Problem(f"text {UNKNOWN_CLASS}", item.where, unknown[0]))
                continue
            labels = [indices[name] for name in item.classes]
            label = np.isin(range(len(classes)), labels) if is_multi else np.int32(labels[0])
            examples.setdefault(split, LocatedRows()).append({**item.fields, "label": label})
            examples[split].locations.append(item.where)
            digest.update(repr([split, *map(item.fields.get, FIELDS), item.classes]).encode())
    if not examples:
        raise DataError(
            f"data.path={path} has none of the run's classes: {truncate_list(classes)}."
        )
    facts = Facts(labels="multi" if is_multi else "single").to_dict()
    named = {key: titles if titles[1:] else titles[0] for key, titles in guesses.items()}
    facts["text_columns"] = guesses.get("data.text", [])
    problems += _find_leaks(splits)
    return Data(
        DataSpec((), classes, facts=facts), examples, path.name, digest.hexdigest(), problems, named
    )


def _find_leaks(splits: Mapping[str, Sequence[_Item]]) -> list[Problem]:
    def key(item: _Item) -> tuple[str | None, ...]:
        return tuple(map(item.fields.get, FIELDS))

    trained_on = {key(item): item.where for item in splits.get("train", ())}
    return [
        Problem(f"{name} text {leaks.LEAK_KIND}", x.where, f"as {trained_on[key(x)]}", bad=False)
        for name in ("validation", "test")
        for x in splits.get(name, ())
        if key(x) in trained_on
    ]
