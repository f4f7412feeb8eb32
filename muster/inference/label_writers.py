"""Writes detections as a data set, with copies of the images, to be corrected and trained on."""

from __future__ import annotations

import abc
import logging
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from muster.contracts import ConfigError, DataSpec
from muster.data.io import images
from muster.data.structures.masks import area, thing_classes
from muster.inference.coco_results import to_coco_object
from muster.inference.image_writers import explain_write_errors, number_repeats
from muster.inference.predictor import Item
from muster.runs import storage
from muster.runs.safety.outputs import check_output

Line = Mapping[str, Any]
"""What `muster predict` prints for an image."""

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class LabelWriter(abc.ABC):
    """Its folder must be empty, since labels in it may have been corrected since."""

    image_folder = "images"

    def __init__(self, folder: str, spec: DataSpec, force: bool) -> None:
        self._folder, self._spec = Path(os.path.abspath(os.path.expanduser(folder))), spec
        self._classes, self._used = list(thing_classes(spec)), Counter[str]()
        self._objects = 0
        if self._folder.is_file():
            raise ConfigError(f"--labels {folder}: this is a file. Name a folder.")
        check_output(self._folder, f"--labels {folder}", lambda _: False, force=force)

    def write(self, item: Item, line: Line) -> None:
        """A frame is saved as a JPEG."""
        file, frame = Path(line["file"]), line.get("frame")
        stem = number_repeats(
            file.stem if frame is None else f"{file.stem}-{frame:06d}", self._used
        )
        target = (
            self._folder / self.image_folder / (stem + (file.suffix if frame is None else ".jpg"))
        )
        with explain_write_errors("--labels", str(self._folder)):
            target.parent.mkdir(parents=True, exist_ok=True)
            if frame is not None:
                images.load(item.example["image"]).save(target, quality=95)
            elif not (target.exists() and target.samefile(file)):
                shutil.copyfile(file, target)
            boxes = (x for x in line["objects"] if min(to_coco_object(x)["bbox"][2:]) >= 1)
            self._add(target, line := {**line, "objects": list(boxes)})
        self._objects += len(line["objects"])

    def close(self) -> None:
        with explain_write_errors("--labels", str(self._folder)):
            if self._used:
                self._finish()
        counts = f"{self._used.total():,} images with {self._objects:,} objects"
        logging.getLogger("muster").info("Wrote %s to %s.", counts, self._folder)

    @abc.abstractmethod
    def _add(self, image: Path, line: Line) -> None: ...

    def _finish(self) -> None:
        """Writes the files that are about all images."""


class CocoWriter(LabelWriter):
    """annotations.json, with masks and scores."""

    def __init__(self, folder: str, spec: DataSpec, force: bool) -> None:
        super().__init__(folder, spec, force)
        self._ids = dict(zip(self._classes, spec.class_ids or count(1), strict=False))
        self._images: list[Line] = []
        self._annotations: list[Line] = []

    def _add(self, image: Path, line: Line) -> None:
        number, size = len(self._images) + 1, {key: line[key] for key in ("width", "height")}
        self._images.append(
            {"id": number, "file_name": f"{self.image_folder}/{image.name}", **size}
        )
        for detection in line["objects"]:
            shape, category = to_coco_object(detection), self._ids[detection["class"]]
            pixels = (
                area(detection["mask"]) if "mask" in detection else math.prod(shape["bbox"][2:])
            )
            ids = {"id": len(self._annotations) + 1, "image_id": number, "category_id": category}
            if pixels:
                self._annotations.append({**ids, **shape, "area": pixels, "iscrowd": 0})

    def _finish(self) -> None:
        categories = [{"id": number, "name": name} for name, number in self._ids.items()]
        content = {
            "images": self._images,
            "annotations": self._annotations,
            "categories": categories,
        }
        storage.write_atomic(self._folder / "annotations.json", storage.to_json(content))


class YoloWriter(LabelWriter):
    """A text file of boxes for each image, and data.yaml."""

    def _add(self, image: Path, line: Line) -> None:
        rows, sides = [], (line["width"], line["height"]) * 2
        for detection in line["objects"]:
            x, y, width, height = to_coco_object(detection)["bbox"]
            box = (x + width / 2, y + height / 2, width, height)
            numbers = (f"{value / side:.6f}" for value, side in zip(box, sides, strict=True))
            rows.append(f"{self._classes.index(detection['class'])} {' '.join(numbers)}\n")
        storage.write_atomic(self._folder / "labels" / f"{image.stem}.txt", "".join(rows).encode())

    def _finish(self) -> None:
        content = {"train": self.image_folder, "names": dict(enumerate(self._classes))}
        text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
        storage.write_atomic(self._folder / "data.yaml", text.encode())


class VocWriter(LabelWriter):
    """An XML file of boxes for each image, in whole pixels."""

    image_folder = "JPEGImages"

    def _add(self, image: Path, line: Line) -> None:
        root = ElementTree.Element("annotation")
        size = {"width": line["width"], "height": line["height"], "depth": 3}
        _add_elements(root, {"filename": image.name, "size": size})
        for detection in line["objects"]:
            box = {key: round(detection["box"][key]) for key in _CORNERS}
            _add_elements(
                root, {"object": {"name": detection["class"], "difficult": 0, "bndbox": box}}
            )
        ElementTree.indent(root)
        content = ElementTree.tostring(root, "utf-8")
        storage.write_atomic(self._folder / "Annotations" / f"{image.stem}.xml", content)


WRITERS: Mapping[str, Callable[..., LabelWriter]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "voc": VocWriter,
}


def _add_elements(parent: ElementTree.Element, fields: Mapping[str, Any]) -> None:
    for tag, value in fields.items():
        element = ElementTree.SubElement(parent, tag)
        if isinstance(value, Mapping):
            _add_elements(element, value)
        else:
            element.text = str(value)
