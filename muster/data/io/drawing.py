"""Draws boxes and masks on images."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from muster.contracts import DataSpec, Example
from muster.data.structures.masks import SEMANTIC_OFFSET

_MASK_OPACITY = 0.45
_LINE_HEIGHT, _MAX_CAPTION_WIDTH = 20, 2000


def draw_targets(tile: Image.Image, prepared: Example, spec: DataSpec) -> None:
    """Draws a prepared example's stuff, masks and boxes on a scaled copy of its input."""
    semantic, whole = np.asarray(prepared.get("semantic", 0)), (0, 0, tile.height, tile.width)
    for label in np.unique(semantic[semantic >= SEMANTIC_OFFSET]).tolist():
        _draw_mask_in_box(tile, (semantic == label) * 255, len(spec.classes) + label, whole)
    valid = np.asarray(prepared["labels"]) >= 0  # Padding has the label -1.
    labels, scale = prepared["labels"][valid], tile.width / prepared["input"].shape[1]
    boxes = prepared["boxes"][valid] * scale
    for mask, label, box in zip(prepared.get("masks", ()), labels, boxes, strict=False):
        _draw_mask_in_box(tile, mask, label, box)
    draw_boxes(tile, boxes, labels, [spec.classes[label] for label in labels])


def draw_boxes(image: Image.Image, boxes: np.ndarray, labels: Any, captions: list[str]) -> None:
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    for (top, left, bottom, right), label, caption in zip(boxes, labels, captions, strict=True):
        draw.rectangle((left, top, right, bottom), outline=_class_colour(label), width=2)
        corner = (left + 1, max(top - 16, 0))
        draw.rectangle(draw.textbbox(corner, caption, font), fill=_class_colour(label))
        draw.text(corner, caption, "black", font)


def _draw_mask_in_box(image: Image.Image, mask: np.ndarray, label: int, box: Any) -> None:
    """Stretches a mask with values from 0 to 255 over `box`, and tints the image with it."""
    top, left, bottom, right = np.round(box).astype(int).tolist()
    alpha = Image.fromarray((mask * _MASK_OPACITY).astype(np.uint8))
    alpha = alpha.resize((max(right - left, 1), max(bottom - top, 1)))
    image.paste(_class_colour(label), (left, top), alpha)


def draw_outlined_mask(image: Image.Image, mask: np.ndarray, label: int) -> None:
    alpha = Image.fromarray(mask * np.uint8(255)).resize(image.size, Image.Resampling.NEAREST)
    image.paste(_class_colour(label), mask=alpha.point(lambda value: value * _MASK_OPACITY))
    image.paste("white", mask=alpha.filter(ImageFilter.FIND_EDGES))


def draw_label_map(image: Image.Image, mask: np.ndarray, spec: DataSpec) -> Image.Image:
    """Returns the image tinted by each pixel's class. Ignored pixels are darkened."""
    colours = np.array([*list_class_colours(spec), (0, 0, 0)], np.uint8)
    tint = Image.fromarray(colours[np.maximum(mask, -1)])
    return Image.blend(image, tint.resize(image.size, Image.Resampling.NEAREST), 0.6)


def list_class_colours(spec: DataSpec) -> list[Any]:
    """Returns the colours of the data's own masks, if they have any."""
    own = spec.facts.get("mask_encoding", {}).get("colours")
    return list(own or map(_class_colour, range(len(spec.classes))))


def add_caption(pixels: np.ndarray, caption: str) -> np.ndarray:
    """Writes lines above a picture, for viewers that show no text beside it."""
    if not (lines := caption.splitlines()):
        return pixels
    font, top = ImageFont.load_default(14), _LINE_HEIGHT * len(lines)
    width = max(pixels.shape[1], min(int(max(map(font.getlength, lines))) + 4, _MAX_CAPTION_WIDTH))
    sheet = Image.new("RGB", (width, top + len(pixels)), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(sheet).text((2, row * _LINE_HEIGHT + 2), line, "black", font)
    sheet.paste(Image.fromarray(pixels), (0, top))
    return np.asarray(sheet)


def _class_colour(label: int) -> tuple[int, ...]:
    hue = label * 0.618 % 1  # The golden ratio keeps neighbouring classes' colours apart.
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.6, 1.0))


def choose_scale(example: Example, size: Sequence[int], side: int) -> float:
    """Returns the scale that gives a picture's longer `side`. A video's frames may stay larger."""
    return float(min(max(*size, side), example.get("picture_side", side)) / max(size))
