"""Detection examples on the host: their fields, and their way onto the model's canvas."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from muster.contracts import DataError, Example
from muster.data import images

_PADDING = (124, 116, 104)  # ImageNet's mean colour, which models standardise to zero


@dataclass(frozen=True)
class Truth:
    """An example's objects, with the optional fields filled in."""

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    area: np.ndarray

    @classmethod
    def of(cls, example: Example) -> Truth:
        if missing := {"image", "boxes", "labels"} - example.keys():
            raise DataError(f"A detection example needs {min(missing)!r}, but has {list(example)}.")
        labels = np.asarray(example["labels"], np.int32).reshape(-1)
        boxes = np.asarray(example["boxes"], np.float64)
        if boxes.size != 4 * len(labels):
            raise DataError(
                f"An example has {len(labels)} labels, but boxes of shape {boxes.shape}."
            )
        boxes, none = boxes.reshape(-1, 4), np.zeros(len(labels), bool)
        return cls(
            boxes,
            labels,
            np.asarray(example.get("crowd", none), bool),
            np.asarray(example.get("difficult", none), bool),
            np.asarray(example.get("area", np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))),
        )


def on_canvas(
    example: Example,
    canvas: tuple[int, ...],
    slots: int,
    rng: np.random.Generator | None,
    jitter: tuple[float, float],
    flip: bool,
) -> Example:
    """Scales the image to fit the canvas, from its top left corner, and moves the boxes with it.

    In training the scale is jittered, what overhangs is cropped at random, and half of the
    images are mirrored.

    Returns:
        `input`; `boxes` and `labels` padded to `slots` with label -1, without crowds; the
        original `size`; and the `scale` from it, in y and x.
    """
    truth = Truth.of(example)
    size, room = np.array(images.size_of(example["image"])), np.array(canvas)
    fit = (room / size).min()
    zoom = np.exp(rng.uniform(*np.log(jitter))) if rng else 1.0
    scaled = np.maximum(np.round(size * fit * zoom), 1).astype(int)
    shown = np.minimum(scaled, room)
    offset = rng.integers(scaled - shown + 1) if rng else np.zeros(2, int)

    source = images.load(example["image"], fit * (max(jitter[1], 1.0) if rng else 1.0))
    (top, left), (bottom, right) = np.array([offset, offset + shown]) / scaled * source.size[::-1]
    picture = source.resize(
        (int(shown[1]), int(shown[0])), Image.Resampling.BILINEAR, (left, top, right, bottom)
    )
    scale = scaled / size
    boxes = np.clip(truth.boxes * np.tile(scale, 2) - np.tile(offset, 2), 0, np.tile(shown, 2))
    if flip and rng and rng.random() < 0.5:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes[:, [1, 3]] = shown[1] - boxes[:, [3, 1]]
    pixels = Image.new("RGB", (canvas[1], canvas[0]), _PADDING)
    pixels.paste(picture)

    keep = ~truth.crowd & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    padded_boxes, padded_labels = np.zeros((slots, 4), np.float32), np.full(slots, -1, np.int32)
    padded_boxes[: keep.sum()], padded_labels[: keep.sum()] = boxes[keep], truth.labels[keep]
    return {
        "input": np.asarray(pixels),
        "boxes": padded_boxes,
        "labels": padded_labels,
        "size": size.astype(np.float32),
        "scale": scale.astype(np.float32),
    }
