"""Muster's examples as the features of Model Garden's `tf.Example`s, for each kind of Task."""

from __future__ import annotations

import abc
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from muster import ConfigError, DataError, DataSpec, Example, Facts
from muster.data.io import images
from muster.data.structures import masks
from muster.data.structures.boxes import GroundTruth
from muster.tasks.common import label_maps
from muster.tasks.garden.settings.conflicts import find_data_source
from muster.tasks.garden.settings.params import PREFIX, Params
from muster.tasks.instance.masks import get_rles

Features = dict[str, Any]
"""Each is an array of numbers, or a list of bytes."""

_IGNORED = 255


@dataclass(frozen=True)
class Encoder(abc.ABC):
    params: Params
    spec: DataSpec

    @property
    def name(self) -> str:
        """Encoders of one name write the same records."""
        return type(self).__name__.removeprefix("_").lower()

    @abc.abstractmethod
    def encode(self, example: Example, number: int) -> tuple[Features, dict[str, Any]]:
        """Returns the features, and a note for `summarize`."""

    @abc.abstractmethod
    def summarize(self, notes: Sequence[Mapping[str, Any]], folder: Path) -> dict[str, Any]:
        """Returns what the config needs to know of a split. `coco` names a file in the folder."""

    @abc.abstractmethod
    def list_data_changes(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """Returns values for keys below `task.train_data` or `task.validation_data`."""

    def list_task_changes(self) -> dict[str, Any]:
        return {"task.model.num_classes": len(self.spec.classes)}

    def _read(self, example: Example, field: str) -> Any:
        if field not in example:
            raise DataError(
                f"task.experiment={self.params.schema.experiment} needs examples with {field!r}. "
                f"Use data={find_data_source(self.params)}."
            )
        return example[field]

    def _encode_image(self, example: Example, field: str) -> Features:
        source = self._read(example, field)
        height, width = map(np.array, images.size_of(source))
        content = images.to_jpeg_or_png(source)
        return {"image/encoded": [content], "image/height": height, "image/width": width}


class _Labels(Encoder):
    def encode(self, example: Example, number: int) -> tuple[Features, dict[str, Any]]:
        features, label = self._encode_image(example, "input"), self._read(example, "label")
        if Facts.of(self.spec).labels == "soft":
            raise DataError("Model Garden's records hold classes, and these labels are soft.")
        features["image/class/label"] = np.flatnonzero(label) if self._is_multi else np.array(label)
        return features, {"is_jpeg": features["image/encoded"][0].startswith(b"\xff\xd8")}

    def summarize(self, notes: Sequence[Mapping[str, Any]], folder: Path) -> dict[str, Any]:
        return {"are_jpegs": all(note["is_jpeg"] for note in notes)}

    def list_data_changes(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        return {} if summary["are_jpegs"] else {"decode_jpeg_only": False}

    def list_task_changes(self) -> dict[str, Any]:
        own = {"image_field_key": "image/encoded", "label_field_key": "image/class/label"}
        changes = {f"task.train_data.{key}": value for key, value in own.items()}
        if self._is_multi != bool(self.params.get(key := "task.train_data.is_multilabel")):
            kind = "several labels" if self._is_multi else "one label"
            value = str(self._is_multi).lower()
            raise DataError(f"These images have {kind} each. Add {PREFIX}{key}={value}")
        return changes | super().list_task_changes()

    @property
    def _is_multi(self) -> bool:
        return Facts.of(self.spec).labels == "multi"


class _Boxes(Encoder):
    """Class 0 is the background, so all others move up by one."""

    def encode(self, example: Example, number: int) -> tuple[Features, dict[str, Any]]:
        features, truth = self._encode_image(example, "image"), GroundTruth.of(example)
        height, width = images.size_of(example["image"])
        sides = np.clip(truth.boxes / [height, width, height, width], 0, 1).T
        names = (f"image/object/bbox/{name}" for name in ("ymin", "xmin", "ymax", "xmax"))
        features |= dict(zip(names, sides, strict=True))
        features["image/source_id"] = [str(number).encode()]
        features["image/object/class/label"] = truth.labels + 1
        features["image/object/is_crowd"] = truth.crowd.astype(int)
        features["image/object/area"] = truth.area.astype(float)
        objects = [
            {"bbox": [left, top, right - left, bottom - top], "image_id": number}
            | {"category_id": int(label) + 1, "iscrowd": int(crowd), "area": float(area)}
            for (top, left, bottom, right), label, crowd, area in zip(
                truth.boxes.tolist(), truth.labels, truth.crowd, truth.area, strict=True
            )
        ]
        return features, {"id": number, "height": height, "width": width, "objects": objects}

    def summarize(self, notes: Sequence[Mapping[str, Any]], folder: Path) -> dict[str, Any]:
        objects = [x for note in notes for x in note["objects"]]
        content = {
            "info": {},
            "images": [{key: note[key] for key in ("id", "height", "width")} for note in notes],
            "annotations": [x | {"id": number} for number, x in enumerate(objects, 1)],
            "categories": [{"id": i, "name": name} for i, name in enumerate(self.spec.classes, 1)],
        }
        (folder / "coco.json").write_text(json.dumps(content))
        return {"coco": "coco.json", "max_objects": max(len(note["objects"]) for note in notes)}

    def list_data_changes(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        most = max(
            summary["max_objects"], self.params.get("task.train_data.parser.max_num_instances")
        )
        decoder = {"decoder.type": "simple_decoder"}
        decoder |= {"decoder.simple_decoder.regenerate_source_id": False}  # type: ignore[dict-item]
        return {**decoder, "parser.max_num_instances": most}

    def list_task_changes(self) -> dict[str, Any]:
        return {"task.model.num_classes": len(self.spec.classes) + 1}


class _Instances(_Boxes):
    def encode(self, example: Example, number: int) -> tuple[Features, dict[str, Any]]:
        features, note = super().encode(example, number)
        features["image/object/mask"] = []
        for rle, annotation in zip(get_rles(example), note["objects"], strict=True):
            if rle is None:
                raise DataError(
                    f"Some objects have no mask. To train on their boxes, add "
                    f"{PREFIX}task.model.include_mask=false"
                )
            features["image/object/mask"].append(_to_png(masks.decode_rle(rle)))
            counts = rle["counts"].decode() if isinstance(rle["counts"], bytes) else rle["counts"]
            annotation["segmentation"] = {"size": list(map(int, rle["size"])), "counts": counts}
            if "area" not in example:
                annotation["area"] = float(masks.area(rle))
        return features, note


class _Masks(Encoder):
    def encode(self, example: Example, number: int) -> tuple[Features, dict[str, Any]]:
        features = self._encode_image(example, "image")
        self._read(example, "mask")
        if len(self.spec.classes) > _IGNORED:
            raise DataError(f"Model Garden's masks hold at most {_IGNORED} classes.")
        mask = label_maps.read(example, self.spec)
        features["image/segmentation/class/encoded"] = [_to_png(np.where(mask < 0, _IGNORED, mask))]
        return features, {"size": mask.shape}

    def summarize(self, notes: Sequence[Mapping[str, Any]], folder: Path) -> dict[str, Any]:
        return {"largest": np.max([note["size"] for note in notes], axis=0).tolist()}

    def list_data_changes(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        changes = {"image_feature.feature_name": "image/encoded"}
        return changes | {"groundtruth_padded_size": summary["largest"]}

    def list_task_changes(self) -> dict[str, Any]:
        changes: dict[str, Any] = {"task.losses.ignore_label": _IGNORED}
        for key in ("task.train_data.output_size", "task.validation_data.output_size"):
            if not self.params.get(key):  # Some experiments leave it to their YAML files.
                size = (self.params.get("task.model.input_size") or [None])[:2]
                if not all(size):
                    raise ConfigError(f"{PREFIX}{key} is required: [height,width].")
                changes[key] = size
        return changes | super().list_task_changes()


def choose_encoder(params: Params, spec: DataSpec) -> Encoder:
    instances = _Instances if params.get("task.model.include_mask") else _Boxes
    kinds = {"images": _Labels, "boxes": _Boxes, "instances": instances, "masks": _Masks}
    return kinds[find_data_source(params)](params, spec)  # type: ignore[abstract]


def _to_png(mask: np.ndarray) -> bytes:
    return images.to_png(Image.fromarray(mask.astype(np.uint8)))
