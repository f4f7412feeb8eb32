"""Converts the detections that `muster predict` prints to a COCO results file."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from muster.contracts import DataError, DataSpec
from muster.contracts.errors import truncate_list
from muster.data.discovery.file_index import common_prefix_length, split_path
from muster.data.io import text
from muster.data.io.documents import load_json
from muster.data.io.text import parse_class_name
from muster.data.structures.masks import thing_classes
from muster.runs.storage import to_json


def is_own_results(path: Path) -> bool:
    """Returns whether the file is a list of detections, written exactly as Muster writes it."""
    if not text.peek(path).startswith(('[{"image_id": ', "[]\n")):
        return False
    results, keys = load_json(path), ["image_id", "category_id", "bbox", "score"]
    fit = all(isinstance(x, dict) and list(x) in (keys, [*keys, "segmentation"]) for x in results)
    return fit and to_json(results) == path.read_bytes()


def to_coco_object(detection: Mapping[str, Any]) -> dict[str, Any]:
    x0, y0, x1, y1 = (detection["box"][key] for key in ("xmin", "ymin", "xmax", "ymax"))
    mask = {"segmentation": detection["mask"]} if "mask" in detection else {}
    return {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": detection["score"], **mask}


class CocoResults:
    """Takes image and category ids from the COCO file `annotations`, by file and class name.

    Without that file, an image's id is its file's stem, and a category's id is the run's.
    """

    def __init__(self, spec: DataSpec, annotations: Path | None) -> None:
        self.results: list[dict[str, Any]] = []
        self._annotations = annotations
        ids = spec.class_ids or range(len(spec.classes))
        self._category_ids = dict(zip(thing_classes(spec), ids, strict=False))  # Stuff comes last.
        self._images: dict[str, list[tuple[list[str], Mapping[str, Any]]]] = defaultdict(list)
        self._file_by_id: dict[Any, str] = {}
        if annotations:
            self._read_ids(annotations)

    def add(self, line: Mapping[str, Any]) -> str | None:
        """Adds one image's detections, or returns an error message if it has no unique id."""
        try:
            if (image_id := self._look_up_id(line)) in self._file_by_id:
                raise DataError(f"its id {image_id!r} is also that of {self._file_by_id[image_id]}")
        except DataError as error:
            return f"{line['file']} (left out of the COCO results: {error})"
        self._file_by_id[image_id] = line["file"]
        for detection in line["objects"]:
            ids = {"image_id": image_id, "category_id": self._category_ids[detection["class"]]}
            self.results.append(ids | to_coco_object(detection))
        return None

    def _read_ids(self, path: Path) -> None:
        content = load_json(path)
        try:
            for image in content["images"]:
                parts = split_path(image["file_name"])[::-1]
                self._images[parts[0]].append((parts, {**image, "id": image["id"]}))
            uses = Counter(entry.get("category_id") for entry in content.get("annotations", ()))
            by_use = sorted(content["categories"], key=lambda entry: uses[entry["id"]])
            ids = {parse_class_name(entry["name"]): entry["id"] for entry in by_use}
        except (KeyError, TypeError, ValueError, AttributeError, IndexError):
            raise DataError(
                f"--coco-ids {path}: this needs `images` with `id` and `file_name`, and "
                "`categories` with `id` and `name`."
            ) from None
        if missing := [name for name in self._category_ids if name not in ids]:
            raise DataError(f"--coco-ids {path}: its categories lack {truncate_list(missing)}.")
        self._category_ids = ids

    def _look_up_id(self, line: Mapping[str, Any]) -> Any:
        """If several images have the file's name, picks the one whose parent folders match best."""
        file = Path(line["file"])
        if "frame" in line:
            raise DataError("a video's frame has no id; use --labels")
        if not self._annotations:
            return int(file.stem) if file.stem.isdecimal() else file.stem
        parts = split_path(str(file.absolute()))[::-1]
        depths = [
            (common_prefix_length(parts, listed), image) for listed, image in self._images[parts[0]]
        ]
        best = [image for depth, image in depths if depth == max(depth for depth, _ in depths)]
        if len(best) != 1:
            raise DataError(f"{self._annotations} has {len(best) or 'no'} images of this name")
        size = [str(line[key]) for key in ("width", "height")]
        if size != size[::-1] == [str(best[0].get(key)) for key in ("width", "height")]:
            raise DataError(f"{self._annotations} ignores its EXIF orientation, and has it rotated")
        return best[0]["id"]
