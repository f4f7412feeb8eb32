"""Draws images or video frames with their captions, and confusion matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from muster import DataSpec, Example
from muster.data.io.drawing import add_caption
from muster.tasks.common.labels.losses import label_vector

TILE_SIZE = 192
_GAP = 4
_MAX_NAMES = 5
_MAX_CLASSES = 30  # A larger confusion matrix shows the classes with the most mistakes.
_CELL = 36
_BLUE = np.array([20, 70, 160])


def draw_frames(frames: np.ndarray, side: int = TILE_SIZE) -> np.ndarray:
    """Draws the frames side by side."""
    scale = side / max(frames.shape[1:3])
    height, width = (max(round(length * scale), 1) for length in frames.shape[1:3])
    sheet = Image.new("RGB", (len(frames) * (width + _GAP) - _GAP, height), "white")
    for column, frame in enumerate(frames):
        tile = Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR)
        sheet.paste(tile, (column * (width + _GAP), 0))
    return np.asarray(sheet)


def add_prediction(picture: np.ndarray, probabilities: np.ndarray, spec: DataSpec) -> np.ndarray:
    """Writes the top classes above a picture."""
    return add_caption(picture, "\n".join(caption_lines(None, probabilities, spec.classes)))


def write_caption(example: Example, probabilities: np.ndarray, spec: DataSpec) -> str:
    truth = label_vector(example["label"], len(spec.classes))
    return "\n".join(caption_lines(truth, probabilities, spec.classes))


def caption_lines(
    truth: np.ndarray | None, probabilities: np.ndarray, classes: Sequence[str]
) -> list[str]:
    """Returns a line for the true classes, if they are known, and one for the top predictions."""
    names = [" ".join(name.split()) for name in classes]
    true = [] if truth is None else np.argsort(-truth, kind="stable")[: (truth > 0).sum()].tolist()
    top = np.argsort(-probabilities, kind="stable")[: min(max(len(true), 3), _MAX_NAMES)]
    predicted = "predicted: " + ", ".join(f"{names[i]} {probabilities[i]:.2f}" for i in top)
    if truth is None:
        return [predicted]
    listed = ", ".join(names[label] for label in true[:_MAX_NAMES]) or "none"
    return [f"truth: {listed}{', ...' if len(true) > _MAX_NAMES else ''}", predicted]


def draw_confusion_matrix(pairs: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Draws the matrix, shaded per row. `pairs` has each example's true and predicted class."""
    mistakes = np.bincount(pairs[pairs[:, 0] != pairs[:, 1]].ravel(), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MAX_CLASSES])
    font = ImageFont.load_default(13)
    names = [classes[label][:24].replace("\n", " ") for label in shown]
    margin = int(max(map(font.getlength, names))) + 12
    side = len(shown) * _CELL

    legend = Image.new("RGB", (margin, side), "white")
    for row, name in enumerate(names):
        ImageDraw.Draw(legend).text((margin - 6, (row + 0.5) * _CELL), name, "black", font, "rm")
    title = "true class (down) against predicted (across)"
    if len(shown) < len(classes):
        title += f": the {len(shown)} most confused of {len(classes)}"
    width = max(margin + side, int(font.getlength(title))) + 12
    sheet = Image.new("RGB", (width, 26 + side + margin), "white")
    sheet.paste(legend, (0, 26))
    sheet.paste(legend.rotate(90, expand=True), (margin, 26 + side))
    pen = ImageDraw.Draw(sheet)
    pen.text((6, 5), title, "black", font)
    for row, label in enumerate(shown):
        counts = np.bincount(pairs[pairs[:, 0] == label, 1], minlength=len(classes))
        for column, count in enumerate(counts[shown]):
            fraction = count / max(counts.sum(), 1)
            left, top = margin + column * _CELL, 26 + row * _CELL
            fill = tuple(np.round(255 + fraction * (_BLUE - 255)).astype(int).tolist())
            pen.rectangle((left, top, left + _CELL, top + _CELL), fill, outline=(225, 225, 225))
            if count:
                centre = (left + _CELL / 2, top + _CELL / 2)
                pen.text(centre, str(count), "white" if fraction > 0.5 else "black", font, "mm")
    return np.asarray(sheet)
