"""Reads the names of a data set's classes, with any ids and colours, from a file or a setting."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from muster.contracts import ConfigError, DataError
from muster.data.discovery.file_index import FileIndex
from muster.data.formats.masks.pixels import pack
from muster.data.io import csv_table, text
from muster.data.io.documents import load_json, load_yaml

_FILE = re.compile(
    r"_?(class(es|_?(names|dict|map))|label(s|_?(map|names|colou?rs))|names|id2label|colou?r_?map)"
    r"\.(txt|csv|tsv|json|ya?ml)",
    re.IGNORECASE,
)
_HEX = re.compile(r"#[0-9a-fA-F]{6}")
_VOC = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


class Entry(NamedTuple):
    name: str
    id: int | None = None
    colour: int | None = None


def voc_colour(index: int) -> int:
    """Pascal VOC's palette deals an index's bits out to red, green and blue, from the top down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


def parse_colour(value: Any) -> int | None:
    if isinstance(value, str) and _HEX.fullmatch(value):
        return int(value[1:], 16)
    return (
        int(pack(np.array(value, int)))
        if isinstance(value, list | tuple) and len(value) == 3
        else None
    )


def find(setting: Any, tree: FileIndex) -> list[Entry]:
    """Returns what `data.classes` says, or else a file of the data set, or nothing."""
    if isinstance(setting, Path):
        return _read(setting)
    if setting:
        try:
            return _from_document(setting)
        except (ValueError, TypeError) as error:
            raise ConfigError(f"data.classes: {error}.") from None
    lists = {file: _read(file) for file in tree.files if _FILE.fullmatch(file.name)}
    if len({tuple(x.name for x in entries) for entries in lists.values()}) > 1:
        first, second, *_ = map(tree.relpath, lists)
        raise DataError(
            f"{first} and {second} name the classes differently. Set data.classes=FILE."
        )
    is_voc = any(re.search(r"VOC20\d\d/SegmentationClass/", str(file)) for file in tree.files)
    return max(
        lists.values(),
        key=lambda x: x[0].colour is not None,
        default=list(map(Entry, _VOC)) if is_voc else [],
    )


def _read(path: Path) -> list[Entry]:
    suffix = path.suffix.lower()
    with text.errors_at(path):
        if suffix in (".json", ".yaml", ".yml"):
            content = load_json(path) if suffix == ".json" else load_yaml(path)
            entries = _from_document(
                content.get("names", content) if isinstance(content, dict) else content
            )
        elif suffix in (".csv", ".tsv"):
            entries = _from_rows([cells for _, cells in csv_table.read_rows(path)])
        else:
            entries = _from_lines(
                [line for _, line in text.read_lines(path) if not re.match(r"#(\s|$)", line)]
            )
        if not entries:
            raise ValueError("it names no class")
    return entries[entries[0].name == "__ignore__" :]  # labelme gives that one no id.


def _from_document(content: Any) -> list[Entry]:
    """Takes a list of names, a mapping of names to ids or colours, or one of ids to names."""
    if not isinstance(content, Mapping | list | tuple):
        raise ValueError("expected a list of names, or a mapping")
    if not isinstance(content, Mapping):
        return [Entry(text.parse_class_name(name)) for name in content]
    entries = []
    for key, value in content.items():
        if (colour := parse_colour(value)) is not None:
            entries.append(Entry(text.parse_class_name(key), None, colour))
        elif str(value).isdecimal() or str(key).isdecimal():
            name, number = (key, value) if str(value).isdecimal() else (value, key)
            entries.append(Entry(text.parse_class_name(name), int(number)))
        else:
            raise ValueError(f"{key} is {text.short_repr(value)}, and neither an id nor a colour")
    return entries


def _from_lines(lines: Sequence[str]) -> list[Entry]:
    """A name may end in a number, so lines are split only if that leaves distinct names."""
    rows = [re.split(r"[\s,;:()\[\]]+", line) for line in lines]
    if len({tuple(x for x in row if not x.isdecimal()) for row in rows}) > 1 and all(
        any(x.isdecimal() or _HEX.fullmatch(x) for x in row) for row in rows[1:]
    ):
        return _from_rows(rows)
    return [Entry(text.parse_class_name(line)) for line in lines]


def _from_rows(rows: Sequence[Sequence[str]]) -> list[Entry]:
    """Each row has a name, and in any place an id, a colour as three numbers or in hex, or both."""
    entries = []
    for row in rows:
        cells = [
            re.sub(r"^(\d+)[.,]0+$", r"\1", x) for cell in row for x in _split_colour(cell) if x
        ]
        numbers, colours = (
            [int(x) for x in cells if x.isdecimal()],
            [x for x in cells if _HEX.fullmatch(x)],
        )
        name = " ".join(x for x in cells if not x.isdecimal() and x not in colours)
        if len(numbers) not in (0, 1, 3, 4) or max(numbers[1:], default=0) > 255:
            raise ValueError(f"{' '.join(row)!r} is not a name with an id or a colour")
        colour = parse_colour(colours[0] if colours else numbers[-3:])
        entries.append(
            Entry(
                text.parse_class_name(name), numbers[0] if len(numbers) in (1, 4) else None, colour
            )
        )
    described = [entry for entry in entries if entry[1:] != (None, None)]  # The rest is a header.
    has_header = entries and csv_table.normalize_title(entries[0].name) in (
        "name",
        *csv_table.LABEL_COLUMNS,
    )
    return described or entries[bool(has_header) :]


def _split_colour(cell: str) -> list[str]:
    return re.findall(r"\d+", cell) if re.fullmatch(r"\W*\d+\W+\d+\W+\d+\W*", cell) else [cell]
