"""Presents objects with masks, such as COCO's polygons or panoptic segments, as semantic masks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from muster.contracts import ConfigError, Data, DataSpec, Example, Examples
from muster.contracts.errors import suggest
from muster.contracts.facts import Facts
from muster.data.formats.masks.encoding import IGNORED
from muster.data.io import images
from muster.data.structures import masks

BACKGROUND = "background"


@dataclass(frozen=True, eq=False)
class _PaintedMask:
    """The smaller of two objects wins. The box of an object without a mask is ignored."""

    example: Example
    labels: np.ndarray  # The last is that of uncovered pixels.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        size, boxes = (
            images.size_of(self.example["image"]),
            np.round(self.example["boxes"]).astype(int),
        )
        canvas, regions = np.full(size, self.labels[-1], np.int16), []
        shapes = self.example.get("masks", [None] * len(boxes))
        for shape, label, (y0, x0, y1, x1) in zip(
            shapes, self.example["labels"], boxes, strict=True
        ):
            if shape is None:
                canvas[y0:y1, x0:x1] = IGNORED
            else:
                regions.append((masks.as_array(shape, size), self.labels[label]))
        for region, label in sorted(regions, key=lambda pair: -np.count_nonzero(pair[0])):
            canvas[region] = label
        return np.asarray(canvas, dtype)


@dataclass(frozen=True, eq=False)
class _PaintedSplit:
    objects: Examples
    labels: np.ndarray
    is_listed: bool
    is_generated: bool

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: int) -> Example:
        example = self.objects[index]
        present = np.unique(self.labels[[*example["labels"], -1]])
        return {
            "image": example["image"],
            "mask": _PaintedMask(example, self.labels),
            "labels": present[present >= 0],
        }


def convert(data: Data, ignored: Sequence[Any], trained: DataSpec | None) -> Data:
    """Uncovered pixels are ignored in panoptic data, and otherwise a class of their own."""
    own, is_panoptic = data.spec.classes, Facts.of(data.spec).stuff is not None
    names = list(dict.fromkeys([*([] if is_panoptic else [BACKGROUND]), *own]))
    for name in (str(name) for name in ignored if name not in names):
        raise ConfigError(
            f"data.ignore_label={name}: there is no class of this name.{suggest(name, names)}"
        )
    classes = trained.classes if trained else tuple(name for name in names if name not in ignored)
    sources = [*own, None if is_panoptic else BACKGROUND]
    labels = np.array([classes.index(x) if x in classes else IGNORED for x in sources], np.int16)
    splits = {}
    for name, split in data.splits.items():
        is_generated = getattr(split, "is_generated", False)
        splits[name] = _PaintedSplit(cast(Examples, split), labels, not is_generated, is_generated)
    spec = DataSpec(
        data.spec.input_shape, classes, facts=Facts(mirrors=Facts.of(data.spec).mirrors).to_dict()
    )
    return dataclasses.replace(
        data, spec=spec, splits=splits, fingerprint=f"{data.fingerprint}-semantic{len(classes)}"
    )
