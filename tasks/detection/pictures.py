"""Draws an image twice: with its true boxes, and with the predicted ones."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from muster.contracts import Example
from muster.data import images
from muster.tasks.detection.examples import Truth

LOWEST_SCORE = 0.3

_SIDE = 512
_TITLE = 20
_GAP = 6


def side_by_side(
    example: Example, prediction: Mapping[str, np.ndarray], classes: Sequence[str]
) -> np.ndarray:
    """The truth on the left, and the confident predictions on the right."""
    size = np.array(images.size_of(example["image"]))
    scale = _SIDE / size.max()
    height, width = np.maximum(np.round(size * scale), 1).astype(int).tolist()
    photo = images.load(example["image"], scale).resize((width, height), Image.Resampling.BILINEAR)

    truth = Truth.of(example)
    marks = np.where(truth.crowd, " (crowd)", np.where(truth.difficult, " (difficult)", ""))
    shown = np.flatnonzero(prediction["scores"] >= LOWEST_SCORE)[::-1]  # the best on top
    scores = [f": {score:.2f}" for score in prediction["scores"][shown]]
    panels = {
        "truth": (truth.boxes, truth.labels, marks.tolist()),
        f"predicted, score {LOWEST_SCORE} or more": (
            prediction["boxes"][shown],
            prediction["labels"][shown],
            scores,
        ),
    }
    sheet = Image.new("RGB", (2 * width + _GAP, height + _TITLE), "white")
    for column, (title, (boxes, labels, notes)) in enumerate(panels.items()):
        captions = [classes[label] + note for label, note in zip(labels, notes, strict=True)]
        left = column * (width + _GAP)
        sheet.paste(_with_boxes(photo, boxes * scale, labels, captions), (left, _TITLE))
        ImageDraw.Draw(sheet).text((left + 2, 2), title, "black", ImageFont.load_default(13))
    return np.asarray(sheet)


def _with_boxes(
    photo: Image.Image, boxes: np.ndarray, labels: np.ndarray, captions: Sequence[str]
) -> Image.Image:
    panel = photo.copy()
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(14)
    for (top, left, bottom, right), label, caption in zip(boxes, labels, captions, strict=True):
        hue = label * 0.618 % 1  # The golden ratio keeps neighbouring classes' colours apart.
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1.0))
        draw.rectangle((left, top, right, bottom), outline=colour, width=2)
        corner = (left + 1, max(top - 16, 0))
        draw.rectangle(draw.textbbox(corner, caption, font), fill=colour)
        draw.text(corner, caption, "black", font)
    return panel
