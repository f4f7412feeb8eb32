"""Draws an image's ground truth beside its detections."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from muster import DataSpec, Example, Facts
from muster.data.io import images
from muster.data.io.drawing import choose_scale, draw_boxes, draw_outlined_mask
from muster.data.structures.boxes import GroundTruth
from muster.data.structures.masks import decode_rle, stuff_classes
from muster.tasks.detection.metrics import Detections

_MIN_SCORE = 0.3
_PANEL_SIZE, _GAP = 512, 6


def side_by_side(
    example: Example,
    detections: Detections,
    spec: DataSpec,
    true_masks: Sequence[Any] = (),
) -> np.ndarray:
    """Draws the ground truth on the left, and the confident detections on the right."""
    size = np.array(images.size_of(example["image"]))
    scale = choose_scale(example, size.tolist(), _PANEL_SIZE)
    height, width = np.maximum(np.round(size * scale), 1).astype(int).tolist()
    photo = images.load(example["image"], scale).resize((width, height), Image.Resampling.BILINEAR)

    truth = GroundTruth.of(example)
    flags = np.where(truth.crowd, " (crowd)", np.where(truth.difficult, " (difficult)", ""))
    is_confident = detections["scores"] >= _find_thresholds(spec)[detections["labels"]]
    order = np.flatnonzero(is_confident)[::-1]  # The best is drawn last.
    scores = [f": {score:.2f}" if score < 1 else "" for score in detections["scores"][order]]
    masks = [detections["masks"][i] for i in order] if "masks" in detections else []
    panels = [
        (truth.boxes, truth.labels, flags.tolist(), true_masks),
        (detections["boxes"][order], detections["labels"][order], scores, masks),
    ]
    sheet = Image.new("RGB", (2 * width + _GAP, height), "white")
    for column, (boxes, labels, notes, rles) in enumerate(panels):
        panel, boxes = photo.copy(), boxes.astype(float)
        for i, (label, rle) in enumerate(zip(labels, rles, strict=False)):
            if rle is not None:
                draw_outlined_mask(panel, mask := decode_rle(rle), label)
                if spec.classes[label] in stuff_classes(spec):  # Stuff gets a caption, but no box.
                    pixels = np.argwhere(mask)
                    central = pixels[np.square(pixels - pixels.mean(axis=0)).sum(axis=1).argmin()]
                    boxes[i] = np.tile(central, 2)
        captions = [spec.classes[label] + note for label, note in zip(labels, notes, strict=True)]
        draw_boxes(panel, boxes * scale, labels, captions)
        sheet.paste(panel, (column * (width + _GAP), 0))
    return np.asarray(sheet)


def write_caption(spec: DataSpec) -> str:
    low, high = (f"{bound(_find_thresholds(spec)):.2f}" for bound in (min, max))
    scores = low if low == high else f"{low} to {high}, by class,"
    return f"truth on the left, and the detections that score {scores} or more"


def _find_thresholds(spec: DataSpec) -> np.ndarray:
    return np.array(Facts.of(spec).thresholds or [_MIN_SCORE] * len(spec.classes), np.float32)
