"""Places overlapping tiles, or a random one, in a large image."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from PIL import Image

from muster import DataSpec, Example
from muster.data.io import images

Corner = tuple[int, int]
"""A tile's top and left, in the image's pixels."""

PAD_COLOUR = (124, 116, 104)  # ImageNet's mean, which the models normalise to zero


def find_shape(longer_side: int | None, spec: DataSpec) -> list[int]:
    """Returns a tile's height and width, in the proportions of the model's input."""
    sides = spec.input_shape[:2]
    return [max(round(side * (longer_side or 0) / max(sides)), 1) for side in sides]


def list_corners(size: Sequence[int], tile: Sequence[int], overlap: float) -> list[Corner]:
    """Spreads the fewest tiles that overlap by at least this fraction evenly over the image."""
    starts = []
    for side, length in zip(size, tile, strict=True):
        excess = max(side - length, 0)
        count = int(np.ceil(excess / (length * (1 - overlap)) - 1e-9)) + 1
        starts.append(np.linspace(0, excess, count).round().astype(int).tolist())
    return list(itertools.product(starts[0], starts[1]))


def draw_corner(example: Example, tile: Sequence[int], rng: np.random.Generator) -> Corner:
    """Draws a centre anywhere in the image, so that its edges are not seen too rarely."""
    size = np.array(images.size_of(example["image"]))
    corner = (rng.integers(size) - np.array(tile) // 2).clip(0, np.maximum(size - tile, 0))
    return int(corner[0]), int(corner[1])


def cut_image(image: object, corner: Corner, tile: Sequence[int]) -> np.ndarray:
    """Pads an image that is smaller than the tile."""
    canvas = Image.new("RGB", (tile[1], tile[0]), PAD_COLOUR)
    canvas.paste(images.load(image), (-corner[1], -corner[0]))
    return np.asarray(canvas)
