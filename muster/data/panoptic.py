"""Reads COCO's panoptic format: a JSON file for each split, and a folder of PNG maps."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from muster.contracts import DataError
from muster.data import coco
from muster.data.boxes import Reading
from muster.data.segments import Segment
from muster.data.tree import Tree, class_name, flag, number, read_text


class CocoPanoptic:
    """Each segment becomes an object with a mask.

    Attributes:
        stuff: After `read`, the classes without instances. They come last in the class map.
    """

    def __init__(self) -> None:
        self.stuff: list[str] = []
        self._is_thing: dict[str, bool] = {}

    def find(self, tree: Tree) -> list[Path]:
        files = [
            file for file in tree.with_suffix(".json") if not file.name.startswith("instances")
        ]
        if found := [file for file in files if '"segments_info"' in read_text(file)]:
            return found
        raise DataError(
            f"data.path={tree.root}: found no COCO panoptic JSON (one with `segments_info`). For "
            "objects with masks and no stuff, use data=instances."
        )

    def read(self, tree: Tree, files: list[Path]) -> Reading:
        as_objects = functools.partial(self._as_objects, tree)
        reading = coco.read(tree, files, masks=True, convert=as_objects)
        self.stuff = [name for name in reading.class_ids if not self._is_thing[name]]
        for name in self.stuff:
            reading.class_ids[name] = reading.class_ids.pop(name)
        return reading

    def _as_objects(self, tree: Tree, path: Path, content: dict[str, Any]) -> list[Any]:
        """The file's annotations, as COCO's instance format has them."""
        for position, category in enumerate(content["categories"]):
            with coco.located(path, "categories", position):
                name, thing = class_name(category["name"]), flag(category["isthing"])
                if self._is_thing.setdefault(name, thing) != thing:
                    raise ValueError(f"{name!r} is both a thing and stuff")
        folder = _folder(tree, path)
        objects = []
        for position, entry in enumerate(content["annotations"]):
            with coco.located(path, "annotations", position):
                png = folder / str(entry["file_name"]).replace("\\", "/")
                if not png.is_file():
                    raise ValueError(f"there is no map {png}")
                objects += [
                    {**segment, "image_id": entry["image_id"]}
                    | {"segmentation": Segment(png, int(number(segment["id"])))}
                    for segment in entry["segments_info"]
                ]
        return objects


def _folder(tree: Tree, path: Path) -> Path:
    """The maps are in the folder that is named as the file is, beside it or elsewhere."""
    if (beside := path.with_suffix("")).is_dir():
        return beside
    named = {p for png in tree.with_suffix(".png") for p in png.parents if p.name == path.stem}
    if len(named) != 1:
        raise DataError(f"{path}: its PNG maps must be in one folder named {path.stem}.")
    return named.pop()
