"""Instance masks on the host: cropping them for training, pasting them back, and mask mAP."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from muster import DataError, DataSpec, Example, Examples
from muster.data.io import images
from muster.data.structures.boxes import GroundTruth
from muster.data.structures.masks import Rle, area, as_array, as_rle, thing_classes
from muster.per_example import Predictions, Statistic
from muster.tasks.common.label_maps import bilinear_weights
from muster.tasks.detection.metrics import BoxAP, CocoEvaluator, Detections
from muster.tasks.detection.preprocessing import ResizeAndPad


def get_masks(example: Example) -> Sequence[Any]:
    """Returns each object's mask, or None where it has only a box."""
    count = np.size(example["labels"])
    if len(masks := example.get("masks", [None] * count)) != count:
        raise DataError(f"An example has {count} labels, but {len(masks)} masks.")
    return list(masks)


def get_rles(example: Example) -> list[Rle | None]:
    """Returns the result of `get_masks` in COCO's run-length encoding (RLE)."""
    size = images.size_of(example["image"])
    return [None if mask is None else as_rle(mask, size) for mask in get_masks(example)]


def crop_to_boxes(
    masks: Sequence[Any], boxes: np.ndarray, transform: ResizeAndPad, size: int
) -> dict[str, np.ndarray]:
    """Crops each mask to its transformed box and resizes it to a square. Pads as `boxes` is."""
    crops, has_mask = np.zeros((len(boxes), size, size), np.uint8), np.zeros(len(boxes), bool)
    for i, mask in enumerate(masks):
        if mask is not None:
            image = Image.fromarray(as_array(mask, tuple(transform.size)) * np.uint8(255))
            crop = transform.crop(image, boxes[i], (size, size), Image.Resampling.BILINEAR)
            crops[i], has_mask[i] = np.asarray(crop), True
    return {"masks": crops, "has_mask": has_mask}


def paste_mask(probabilities: np.ndarray, box: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resizes the mask head's output to its box, and returns a binary mask of the whole image."""
    spans, weights = [], []
    for low, high, cells, limit in zip(box[:2], box[2:], probabilities.shape, size, strict=True):
        spans.append(slice(max(int(low), 0), min(int(np.ceil(high)), limit)))
        centres = np.arange(spans[-1].start, spans[-1].stop) + 0.5
        points = (centres - low) / max(high - low, 1e-6) * cells - 0.5
        weights.append(bilinear_weights(points, cells))
    mask = np.zeros(size, bool, order="F")
    mask[tuple(spans)] = weights[0] @ probabilities @ weights[1].T > 0.5
    return mask


class MaskAP(BoxAP):
    """Box mAP and mask mAP. The names of the mask metrics start with `mask_`."""

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        super().reset(spec, examples)
        self._masks = CocoEvaluator(thing_classes(spec), self._max_detections, "segm")

    def add_image(self, index: int, example: Example, detections: Detections) -> None:
        super().add_image(index, example, detections)
        truth, masks = GroundTruth.of(example), get_rles(example)
        size = images.size_of(example["image"])
        # An object without a mask is ignored, by treating it as a crowd that fills its box.
        crowd = truth.crowd | np.array([mask is None for mask in masks], bool)
        filled = [
            mask or as_rle([[left, top, right, top, right, bottom, left, bottom]], size)
            for mask, (top, left, bottom, right) in zip(masks, truth.boxes, strict=True)
        ]
        areas = example["area"] if "area" in example else list(map(area, filled))
        truth = dataclasses.replace(truth, crowd=crowd, area=np.asarray(areas))
        self._masks.add_image(index, truth, detections, filled, size)

    def result(self) -> dict[str, float | None]:
        return {f"mask_{k}": value for k, value in self._masks.result().items()} | super().result()

    def per_example_statistics(self) -> list[Statistic]:
        return self._masks.to_statistics("mask_") + super().per_example_statistics()

    def per_example_predictions(self) -> list[Predictions]:
        return self._masks.to_predictions() + super().per_example_predictions()
