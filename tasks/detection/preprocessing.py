"""Host-side preprocessing of detection examples: resize, scale jitter, crop, flip and pad."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from muster import DataSpec, Example, Facts
from muster.data.io import images
from muster.data.structures.boxes import GroundTruth
from muster.tasks.common.tiles import PAD_COLOUR


@dataclass(frozen=True)
class ResizeAndPad:
    """Scales an image to fit the model's input, and pads it at the bottom and on the right.

    Training adds scale jitter, a random crop of any excess, and a random horizontal flip.

    Attributes:
        size: The original image's height and width.
        scaled_size: The same after scaling.
        crop_size: The same after cropping, which is the input without its padding.
        input_size: The same after padding.
        offset: The top left corner of the crop in the scaled image.
        flipped: Whether the crop is flipped.
        max_scale: The largest scale that the jitter can give, at which the image is decoded.
    """

    size: np.ndarray
    scaled_size: np.ndarray
    crop_size: np.ndarray
    input_size: np.ndarray
    offset: np.ndarray
    flipped: bool
    max_scale: float

    @classmethod
    def sample(
        cls,
        image: Any,
        spec: DataSpec,
        rng: np.random.Generator | None = None,
        jitter: tuple[float, float] = (1, 1),
        flip: bool = False,
    ) -> ResizeAndPad:
        """Returns a random transform, or without `rng` the fixed one of evaluation."""
        size, input_size = np.array(images.size_of(image)), np.array(spec.input_shape[:2])
        scale = min(*(input_size / size), spec.facts.get("max_short_side", np.inf) / size.min())
        zoom = np.exp(rng.uniform(*np.log(jitter))) if rng else 1.0
        scaled_size = np.maximum(np.round(size * scale * zoom), 1).astype(int)
        crop_size = np.minimum(scaled_size, input_size)
        offset = rng.integers(scaled_size - crop_size + 1) if rng else np.zeros(2, int)
        flipped = bool(flip and rng and rng.random() < 0.5)
        max_scale = scale * (max(jitter[1], 1.0) if rng else 1)
        return cls(size, scaled_size, crop_size, input_size, offset, flipped, max_scale)

    def apply_to_boxes(self, boxes: np.ndarray) -> np.ndarray:
        boxes = boxes * np.tile(self.scaled_size / self.size, 2) - np.tile(self.offset, 2)
        return self._flip_boxes(np.clip(boxes, 0, np.tile(self.crop_size, 2)))

    def apply_to_image(self, image: Image.Image, method: Image.Resampling, fill: Any) -> np.ndarray:
        padded = Image.new(image.mode, (int(self.input_size[1]), int(self.input_size[0])), fill)
        padded.paste(self.crop(image, (0, 0, *self.crop_size), self.crop_size.tolist(), method))
        return np.asarray(padded)

    def crop(
        self, image: Image.Image, box: Any, size: Sequence[int], method: Image.Resampling
    ) -> Image.Image:
        """Crops `box`, in the input's coordinates, from the original image or one of its masks."""
        corners = self._flip_boxes(np.array([box], float)).reshape(2, 2) + self.offset
        (top, left), (bottom, right) = (corners / self.scaled_size).clip(0, 1) * image.size[::-1]
        crop = image.resize((int(size[1]), int(size[0])), method, (left, top, right, bottom))
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else crop

    def _flip_boxes(self, boxes: np.ndarray) -> np.ndarray:
        if self.flipped:
            boxes[:, [1, 3]] = self.crop_size[1] - boxes[:, [3, 1]]
        return boxes


def preprocess(example: Example, transform: ResizeAndPad, spec: DataSpec) -> tuple[Example, Any]:
    """Returns the model's fields, and the indices of the annotations that remain in the crop.

    `labels` are padded with -1. `size` is the original image's, and `scale` its factor in y and x.
    """
    truth, slots = GroundTruth.of(example), Facts.of(spec).max_objects or 1
    image = images.load(example["image"], transform.max_scale)
    boxes = transform.apply_to_boxes(truth.boxes)
    kept = np.flatnonzero(truth.is_instance(spec) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    padded_boxes, padded_labels = np.zeros((slots, 4), np.float32), np.full(slots, -1, np.int32)
    padded_boxes[: len(kept)], padded_labels[: len(kept)] = boxes[kept], truth.labels[kept]
    return {
        "input": transform.apply_to_image(image, Image.Resampling.BILINEAR, PAD_COLOUR),
        "boxes": padded_boxes,
        "labels": padded_labels,
        "size": transform.size.astype(np.float32),
        "scale": (transform.scaled_size / transform.size).astype(np.float32),
    }, kept
