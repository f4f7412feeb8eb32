"""Anchor boxes, as (ymin, xmin, ymax, xmax) in pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np


def anchor_boxes(
    image_size: Sequence[int], levels: range, scale: float, octaves: int, ratios: Sequence[float]
) -> np.ndarray:
    """All anchors, ordered by level, row, column, octave and ratio.

    Args:
        image_size: Height and width.
        levels: Of the pyramid.
        scale: The smallest anchor's side, in strides of its level.
        octaves: Sizes between one level's and the next's.
        ratios: Widths over heights.
    """
    shapes = np.array(
        [
            [2 ** (octave / octaves) * ratio**power for power in (-0.5, 0.5)]
            for octave in range(octaves)
            for ratio in ratios
        ]
    )
    boxes = []
    for level in levels:
        cells = [math.ceil(side / 2**level) for side in image_size]
        axes = [(np.arange(n) + 0.5) * side / n for n, side in zip(cells, image_size, strict=True)]
        centres = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 1, 2)
        half = shapes * scale * 2**level / 2
        boxes.append(np.concatenate([centres - half, centres + half], -1).reshape(-1, 4))
    return np.concatenate(boxes).astype(np.float32)
