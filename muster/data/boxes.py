"""From what a box format's reader found to checked examples with one class map."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from muster.contracts import DataError, DataSpec, Example, Problem
from muster.contracts.errors import some
from muster.data import images
from muster.data.images import ImageFile
from muster.data.labelled import warn_of_lookalikes
from muster.data.tree import Tree

# Tools disagree on whether pixels count from 0 or 1, so a box this far outside is no fault.
_SLACK = 1.0


@dataclass(frozen=True, slots=True)
class Box:
    """An object as its file states it. `edges` are ymin, xmin, ymax and xmax, in pixels.

    `mask` is its outline, if the reader was asked for one. It reaches the example unchecked.
    """

    name: str
    edges: tuple[float, float, float, float]
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    mask: Any = None


@dataclass(frozen=True, slots=True)
class Annotated:
    """One image as an annotation file states it.

    Attributes:
        source: Where that is, for messages.
        image: The image's file.
        boxes: Its objects.
        size: The stated height and width, if any.
    """

    source: str
    image: Path
    boxes: Sequence[Box]
    size: tuple[float, float] | None = None


@dataclass
class Reading:
    """What a reader found.

    Attributes:
        splits: The annotated images of each split.
        class_ids: The declared classes in order, with their ids, where the format has them.
        problems: What the reader had to leave out.
    """

    splits: dict[str, list[Annotated]] = field(default_factory=dict)
    class_ids: dict[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


class Format(Protocol):
    """A module or an object that reads one format."""

    def find(self, tree: Tree) -> list[Path]: ...

    def read(self, tree: Tree, files: list[Path]) -> Reading: ...


@dataclass(frozen=True)
class Index:
    """Checked examples, in the form that the detection task reads."""

    splits: dict[str, list[Example]]
    class_ids: dict[str, int]
    problems: list[Problem]
    fingerprint: str


def index(reading: Reading, trained: DataSpec | None) -> Index:
    """Opens every image and checks every box.

    Args:
        reading: What a reader found.
        trained: The spec of a finished run, whose class map then applies, by name.
    """
    class_ids = _class_map(reading, trained)
    labels = {name: label for label, name in enumerate(class_ids)}
    problems = list(reading.problems)
    files = images.probe_all(
        (i.image for items in reading.splits.values() for i in items), problems
    )
    sha = hashlib.sha256(repr(class_ids).encode())
    splits: dict[str, list[Example]] = {}
    for name, items in sorted(reading.splits.items()):
        sha.update(name.encode())
        examples = []
        for item in items:
            if (file := files.get(item.image)) is None:
                continue
            examples.append(_example(item, _as_annotated(file, item, problems), labels, problems))
            sha.update(file.sha256.encode())
            for key in ("boxes", "labels", "crowd", "difficult", "area"):
                sha.update(examples[-1][key].tobytes())
        if examples:
            splits[name] = examples
        elif name != "test":
            reasons = some((f"{p.file} ({p.kind}: {p.detail})" for p in problems), 3)
            raise DataError(f"The {name} split has no readable image. {reasons}")
    problems += images.leaks({name: [e["image"] for e in own] for name, own in splits.items()})
    return Index(splits, class_ids, problems, sha.hexdigest())


def _class_map(reading: Reading, trained: DataSpec | None) -> dict[str, int]:
    used = {box.name for items in reading.splits.values() for item in items for box in item.boxes}
    if trained is not None:
        if not used & set(trained.classes):
            raise DataError(
                f"The data's classes ({some(sorted(used))}) are none of the run's "
                f"({some(trained.classes)})."
            )
        ids = trained.class_ids or range(1, len(trained.classes) + 1)
        return dict(zip(trained.classes, ids, strict=True))
    if not used:
        raise DataError("The annotations hold no objects.")
    class_ids = reading.class_ids or {name: i for i, name in enumerate(sorted(used), 1)}
    warn_of_lookalikes(class_ids)
    return class_ids


def _as_annotated(file: ImageFile, item: Annotated, problems: list[Problem]) -> ImageFile:
    """The image in the orientation in which its boxes were drawn."""
    if item.size is None or item.size == file.size:
        return file
    if file.sideways and item.size == file.size[::-1]:
        return dataclasses.replace(file, size=(file.size[1], file.size[0]), upright=False)
    detail = f"{item.size[1]:g}x{item.size[0]:g} stated, {file.size[1]}x{file.size[0]} found"
    problems.append(Problem("wrong image size, boxes taken as written", item.source, detail))
    return file


def _example(
    item: Annotated, file: ImageFile, labels: Mapping[str, int], problems: list[Problem]
) -> Example:
    kept = []
    for box in item.boxes:
        fault, mended = _check(box, file.size)
        if box.name not in labels:
            fault, mended = "object of a class that the run lacks, left out", None
        if fault:
            y0, x0, y1, x1 = box.edges
            detail = f"{box.name} at x {x0:g} to {x1:g}, y {y0:g} to {y1:g}"
            problems.append(Problem(fault, item.source, detail))
        if mended:
            kept.append(mended)
    edges = np.array([box.edges for box in kept], np.float64).reshape(-1, 4)
    areas = np.prod(edges[:, 2:] - edges[:, :2], axis=1)
    masks = [box.mask for box in kept]
    return ({"masks": masks} if any(mask is not None for mask in masks) else {}) | {
        "image": file,
        "boxes": edges,
        "labels": np.array([labels[box.name] for box in kept], np.int32),
        "crowd": np.array([box.crowd for box in kept], bool),
        "difficult": np.array([box.difficult for box in kept], bool),
        "area": np.array([box.area or area for box, area in zip(kept, areas, strict=True)]),
    }


def _check(box: Box, size: tuple[int, int]) -> tuple[str | None, Box | None]:
    """The box's fault if it has one, and the box to keep if any."""
    (y0, x0, y1, x1), (height, width) = box.edges, size
    if y1 < y0 or x1 < x0:
        return "flipped box, left out", None
    if math.isclose(y0, y1) or math.isclose(x0, x1):
        return "empty box, left out", None
    if y1 <= 0 or x1 <= 0 or y0 >= height or x0 >= width:
        return "box outside its image, left out", None
    if min(y0, x0, height - y1, width - x1) < -_SLACK:
        edges = (max(y0, 0), max(x0, 0), min(y1, height), min(x1, width))
        return "box partly outside its image, clipped", dataclasses.replace(box, edges=edges)
    return None, box
