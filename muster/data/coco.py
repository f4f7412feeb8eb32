"""Reads COCO JSON: one file for each split."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from muster.contracts import DataError, Problem
from muster.data.boxes import Annotated, Box, Reading
from muster.data.splits import or_train, split_named
from muster.data.tree import Tree, class_name, flag, number, read_text

_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|stuff|image_info)_")

Convert = Callable[[Path, dict[str, Any]], list[Any]]

log = logging.getLogger("muster")


def find(tree: Tree) -> list[Path]:
    """The annotation files, if the folder is in this format."""
    files = [path for path in tree.with_suffix(".json") if not _OTHER_TASKS.match(path.name)]
    return [path for path in files if path.name.startswith("instances") or _is_coco(path)]


def read(
    tree: Tree, files: list[Path], *, masks: bool = False, convert: Convert | None = None
) -> Reading:
    """A file's split is in its own name or its folder's. A lone file is for training.

    With `masks`, each box keeps its `segmentation`. `convert` gives the annotations of a file
    in a related format, from its path and its content.
    """
    by_split: dict[str, Path] = {}
    for path in files:
        split = or_train(split_named(path.stem) or tree.split_of(path))
        if split in by_split:
            raise DataError(
                f"{tree.name(by_split[split])} and {tree.name(path)} in {tree.root} could both be "
                f"the {split} split. Put train, val or test in their names, or point data.path at "
                "one of them."
            )
        by_split[split] = path
    reading = Reading()
    for split in sorted(by_split, key=("train", "validation", "test").index):
        items = _read_file(tree, by_split[split], split, reading, masks, convert)
        if split != "test" or any(item.boxes for item in items):
            reading.splits[split] = items
    return reading


def _is_coco(path: Path) -> bool:
    text = read_text(path)
    return sum(f'"{key}"' in text for key in ("images", "annotations", "categories")) >= 2


def _read_file(
    tree: Tree, path: Path, split: str, reading: Reading, masks: bool, convert: Convert | None
) -> list[Annotated]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}."
        ) from None
    except (RecursionError, ValueError):
        raise DataError(f"{path}: this JSON is nested too deeply, or has a huge number.") from None
    if split == "test" and isinstance(content, dict):
        content.setdefault("annotations", [])
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise DataError(f"{path} is not COCO JSON: it has no list {key!r}.")
    if convert:
        content["annotations"] = convert(path, content)
    names = _categories(path, content["categories"], reading.class_ids)
    boxes: dict[Any, list[Box]] = {}
    items = []
    for position, image in enumerate(content["images"]):
        with located(path, "images", position):
            if _id(image["id"]) in boxes:
                raise ValueError(f"the id {image['id']} is used twice")
            objects = boxes[_id(image["id"])] = []
            written = str(image["file_name"])
            source = f"{tree.name(path)}, {written}"
            size = number(image.get("height") or 0), number(image.get("width") or 0)
            if file := tree.image(written, path, split):
                items.append(Annotated(source, file, objects, size if all(size) else None))
            else:
                reading.problems.append(Problem("missing image, left out", source, "not found"))
    for position, annotation in enumerate(content["annotations"]):
        with located(path, "annotations", position):
            box = _box(annotation, names, masks)
            if (image_id := _id(annotation["image_id"])) in boxes:
                boxes[image_id].append(box)
            else:
                source = f"{tree.name(path)}, annotations[{position}]"
                kind = "object of an unlisted image, left out"
                reading.problems.append(Problem(kind, source, f"image_id {image_id}"))
    return items


def _categories(path: Path, categories: list[Any], class_ids: dict[str, int]) -> dict[int, str]:
    """This file's names by id. Adds new names to `class_ids`, which all splits share."""
    names: dict[int, str] = {}
    for position, category in enumerate(categories):
        with located(path, "categories", position):
            key, name = _id(category["id"]), class_name(category["name"])
            if not isinstance(key, int):
                raise ValueError(f"the id {key!r} is not a whole number")
            if names.get(key, name) != name:
                raise ValueError(f"the id {key} is both {names[key]!r} and {name!r}")
            if key not in names and name in names.values():
                log.warning("%s gives the class %r several ids. They count as one.", path, name)
            names[key] = name
    for key, name in sorted(names.items()):
        if name not in class_ids:
            class_ids[name] = max(class_ids.values()) + 1 if key in class_ids.values() else key
    return names


def _box(annotation: Any, names: dict[int, str], masks: bool) -> Box:
    if (category := _id(annotation["category_id"])) not in names:
        raise ValueError(f"category_id {category} is not among the categories")
    if not isinstance(annotation["bbox"], list) or len(annotation["bbox"]) != 4:
        raise ValueError(f"bbox is {annotation['bbox']!r}, not [x, y, width, height]")
    x, y, width, height = map(number, annotation["bbox"])
    area = number(annotation.get("area") or 0)
    return Box(
        names[int(category)],
        (y, x, y + height, x + width),
        crowd=flag(annotation.get("iscrowd")),
        area=area if area > 0 else None,
        mask=annotation.get("segmentation") if masks else None,
    )


def _id(value: Any) -> int | str:
    """An id, the same whether it is written 7, 7.0 or "7"."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        raise ValueError(f"{value!r} is not an id")
    return int(value) if re.fullmatch(r"\s*-?[0-9]+\s*", value) else value


@contextmanager
def located(path: Path, section: str, position: int) -> Iterator[None]:
    """Turns the errors of reading one entry into a DataError that names it."""
    try:
        yield
    except KeyError as error:
        raise DataError(f"{path}, {section}[{position}]: it has no {error}.") from None
    except (TypeError, AttributeError):
        raise DataError(f"{path}, {section}[{position}]: this is not a JSON object.") from None
    except ValueError as error:
        raise DataError(f"{path}, {section}[{position}]: {error}.") from None
