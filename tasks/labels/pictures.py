"""Captions an image with its true and predicted classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SIDE = 256
_LINE = 18


def captioned(
    image: Image.Image, label: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]
) -> np.ndarray:
    """The image, above its true classes and the three likeliest."""
    truth = [int(label)] if np.ndim(label) == 0 else np.flatnonzero(label > 0).tolist()
    lines = [(f"truth: {', '.join(classes[i] for i in truth) or 'none'}", "black")]
    for index in np.argsort(-probabilities)[:3]:
        colour = "green" if index in truth else "firebrick"
        lines.append((f"{classes[index]}: {probabilities[index]:.2f}", colour))
    scale = _SIDE / max(image.size)
    width, height = (max(round(side * scale), 1) for side in image.size)
    sheet = Image.new("RGB", (_SIDE, height + _LINE * len(lines) + 6), "white")
    sheet.paste(image.resize((width, height), Image.Resampling.BILINEAR))
    for row, (text, colour) in enumerate(lines):
        ImageDraw.Draw(sheet).text(
            (3, height + 3 + row * _LINE), text, colour, ImageFont.load_default(14)
        )
    return np.asarray(sheet)
