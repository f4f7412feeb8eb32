"""Reads YOLO text: a file for each image and a line for each object, in fractions of the image."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from muster.contracts import DataError, Problem, limits
from muster.data import class_lists, per_image, text
from muster.data.boxes import MISSING, Annotated, Box, Reading
from muster.data.splits import SPLIT_WORDS
from muster.data.tree import Tree, parts_of

_LINE = re.compile(r"^[ \t]*\d[\d.eE+]*([ \t,;]+[-+]?[\d.][\d.eE+-]*){4}", re.MULTILINE)
_LARGEST_FRACTION = 1.5

log = logging.getLogger("muster")


def find(tree: Tree) -> list[Path]:
    """The label files, if the folder is in this format, or the one file that describes it."""
    if len(tree.files) == 1 and _describes(tree.files[0]):
        return tree.files
    return _label_files(tree)


def read(tree: Tree, files: list[Path]) -> Reading:
    """Splits come from the YAML file, from lists of images, or from the names of folders."""
    chosen = files[0] if _describes(files[0]) else None
    if chosen and not (files := _label_files(tree)):
        raise DataError(f"{chosen}: found no label files in {tree.root}.")
    described = _description(tree, chosen)
    settings = _settings(described) if described else {}
    listed = class_lists.for_yolo(tree, chosen)
    reading = Reading()
    if listed:
        reading.declare(listed[0])
    else:
        log.warning("Found no data.yaml, classes.txt or obj.names, so classes go by their numbers.")

    paired = {
        path: per_image.image_for(tree, path, "", tree.split or tree.split_of(path))
        for path in files
    }
    claims = ((path, image) for path, image in paired.items() if image)
    labels = per_image.owners_of(tree, claims, reading.problems)
    reading.problems += [Problem(MISSING, tree.name(p), p.stem) for p in files if not paired[p]]

    def parse(path: Path, split: str) -> Annotated:
        boxes = []
        for number, line in text.lines(path, limits.OBJECTS):
            try:
                if not line.startswith("#"):
                    boxes.append(_box(line, listed, "kpt_shape" in settings))
            except ValueError as error:
                raise DataError(f"{path}, line {number}: {error}.") from None
        return Annotated(tree.name(path), paired[path] or path, boxes, relative=True)

    for split, members in _splits(tree, described, settings, labels, reading.problems).items():
        if members and not any(image in labels for image in members):
            if split != "test":
                raise DataError(
                    f"{tree.root}: no image of the {split} split has a label file, starting with "
                    f"{tree.name(members[0])}."
                )
            continue
        items = reading.splits[split] = []
        for image in members:
            if image not in labels:
                items.append(Annotated(tree.name(image), image, [], presumed=True))
            elif isinstance(one := per_image.attempt(tree, labels[image], split, parse), Problem):
                reading.problems.append(one)
            else:
                items.append(one)
    if not listed:
        used = {box.name for own in reading.splits.values() for item in own for box in item.boxes}
        reading.declare({int(name): name for name in used})
    return reading


def _label_files(tree: Tree) -> list[Path]:
    """Text files that are named after images, and those beside them that look like labels."""
    files = [path for path in tree.with_suffix(".txt") if not class_lists.is_list(path)]
    named = {path for path in files if tree.has_image(path.stem)}
    if not any(_LINE.search(text.sample(path)) for path in named or files):
        return []
    return [path for path in files if path in named or _LINE.match(text.sample(path))]


def _describes(path: Path) -> bool:
    """Ultralytics has a YAML file for that, and Darknet `obj.data`."""
    if path.suffix.lower() == ".data":
        return bool(re.search(r"^\s*train\s*=", text.sample(path), re.MULTILINE))
    return class_lists.is_yaml(path)


def _settings(path: Path) -> dict[str, Any]:
    if path.suffix.lower() != ".data":
        return class_lists.yaml_settings(path)
    pairs = (line.partition("=") for _, line in text.lines(path))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _places(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = {SPLIT_WORDS[key]: value for key, value in settings.items() if key in SPLIT_WORDS}
    return {split: value for split, value in given.items() if value not in ("", "null", "~", [])}


def _description(tree: Tree, chosen: Path | None) -> Path | None:
    found = [chosen] if chosen else list(filter(_describes, tree.with_suffix(".yaml", ".yml")))
    found = found or list(filter(_describes, tree.with_suffix(".data")))
    found = sorted(found, key=lambda path: not _places(_settings(path)))
    for other in found[1:]:
        if _places(_settings(other)) not in ({}, _places(_settings(found[0]))):
            raise DataError(
                f"{tree.name(found[0])} and {tree.name(other)} in {tree.root} give different "
                "splits. Point data.path at one of them."
            )
    return found[0] if found else None


def _splits(
    tree: Tree,
    described: Path | None,
    settings: Mapping[str, Any],
    labels: Mapping[Any, Path],
    problems: list[Problem],
) -> dict[str, list[Path]]:
    """The images of each split."""
    folders = {image.parent for image in labels}
    among = [image for image in tree.images if image.parent in folders]
    if described and (places := _places(settings)) and tree.media is tree.files:
        splits = {
            split: members
            for split, given in places.items()
            if (members := _members(tree, described, split, given, problems))
        }
        used = {image for members in splits.values() for image in members}
        kind = "file in no split, left out"
        problems += [
            Problem(kind, tree.name(path), f"not in {described.name}", bad=False)
            for image, path in labels.items()
            if image not in used
        ]
        return splits
    if splits := per_image.listed(tree, per_image.lists_in(tree), among, problems, MISSING):
        return splits
    # Either of an image and its label file may lie in a split's folder.
    image_of = {labels.get(i, i) if tree.split_of(labels.get(i, i)) else i: i for i in among}
    bare = [image for image in among if image not in labels and not tree.split_of(image)]
    if not tree.split and any(
        map(tree.split_of, image_of)
    ):  # Nothing says which split these belong to.
        for image in bare:
            del image_of[image]
        kind = "image in no split and without a label file, left out"
        problems += [Problem(kind, tree.name(image), "no labels", bad=False) for image in bare]
    return {split: [image_of[key] for key in own] for split, own in tree.by_split(image_of).items()}


def _members(
    tree: Tree, described: Path, split: str, given: Any, problems: list[Problem]
) -> list[Path]:
    members: dict[Path, None] = {}
    for written in given if isinstance(given, list) else [given]:
        place = _located(tree, described, str(written))
        if place is None and split == "train":
            raise DataError(
                f"{described}: train is {text.shown(written)}, and nothing in {tree.root} has that "
                "name. Mend it, or name the folders with data.images and data.annotations."
            )
        if place is None:
            kind = "split that is not there, left out"
            problems.append(Problem(kind, tree.name(described), str(written), bad=split != "test"))
        elif place.is_dir():
            inside = f"{place}/"
            members |= {image: None for image in tree.images if str(image).startswith(inside)}
        else:
            own: list[Problem] = []
            found = per_image.listed(tree, [(split, place)], tree.images, own, MISSING)
            if not found and text.lines(place):
                raise DataError(f"{place}: none of the images in this list is in {tree.root}.")
            members |= dict.fromkeys(image for images in found.values() for image in images)
            problems += [problem for problem in own if problem.bad]
    return list(members)


def _located(tree: Tree, described: Path, written: str) -> Path | None:
    """A folder or a list, by the longest ending of its path. The rest may be another machine's."""
    wanted = parts_of(written)
    if not wanted:
        return described.parent
    folders = {
        folder for own in {image.parent for image in tree.images} for folder in (own, *own.parents)
    }
    by_ending = defaultdict(list)
    for place in sorted([*folders, *tree.with_suffix(".txt")]):
        if place.is_relative_to(tree.root):
            own = parts_of(str(place))
            for length in range(1, len(wanted) + 1):
                if own[-length:] == wanted[-length:]:
                    by_ending[length].append(place)
    if not by_ending:
        return None
    # In `../valid/images`, the word `images` alone is no match.
    if any(part in SPLIT_WORDS for part in wanted[: -max(by_ending)]) and not any(
        part.partition(".")[0] in SPLIT_WORDS for part in wanted[-max(by_ending) :]
    ):
        return None
    first, *others = sorted(by_ending[max(by_ending)], key=lambda place: len(place.parts))
    if others and len(others[0].parts) == len(first.parts):
        raise DataError(
            f"{described}: {text.shown(written)} could be {tree.name(first)} or "
            f"{tree.name(others[0])}."
        )
    return first


def _box(line: str, listed: tuple[Mapping[int, str], Path] | None, with_joints: bool) -> Box:
    cells: Sequence[str] = re.split(r"[\s;]+|,\s+", line.strip(";, "))
    cells = line.strip(",").split(",") if len(cells) == 1 else cells
    key, *values = map(text.number, cells[:5] if with_joints else cells)
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise ValueError(
            f"it has {len(cells)} values, but needs a class and x, y, width and height, or a class "
            "and a polygon's points"
        )
    if not key.is_integer() or not 0 <= key < 2**31:
        raise ValueError(f"{text.shown(cells[0])} is not a class's number")
    if listed and int(key) not in listed[0]:
        raise ValueError(f"{listed[1].name} has no class {key:g}")
    if (largest := max(values)) > _LARGEST_FRACTION:
        raise ValueError(f"{largest:g} is no fraction of the image. YOLO's values run from 0 to 1")
    name = listed[0][int(key)] if listed else str(int(key))
    if len(values) > 4:
        return Box.around(name, values[::2], values[1::2])
    x, y, width, height = values
    return Box(name, (y - height / 2, x - width / 2, y + height / 2, x + width / 2))
