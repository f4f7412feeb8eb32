"""Draws a few poses of a sequence."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from muster import Example
from muster.data.structures.keypoints import Layout
from muster.tasks.keypoint_action.preprocess import visible_joints

_POSES, _CELL, _MARGIN = 6, 140, 12
_BONE, _JOINT = (20, 70, 160), (230, 120, 0)


def draw_sequence(example: Example, layout: Layout) -> np.ndarray:
    """Draws evenly spaced frames side by side at one scale, without the invisible joints."""
    visible = visible_joints(example)
    frames = np.unique(np.linspace(0, len(visible) - 1, _POSES).round().astype(int))
    visible = visible[frames]
    points = np.asarray(example["keypoints"], float)[frames]
    if visible.any():  # Translate and scale, so that the visible joints fill a cell.
        low, high = points[visible].min(axis=0), points[visible].max(axis=0)
        scale = (_CELL - 2 * _MARGIN) / ((high - low).max() or 1.0)
        points = (points - (low + high) / 2) * scale + _CELL / 2

    sheet = Image.new("RGB", (_POSES * _CELL, _CELL), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for column, frame in enumerate(frames):
        left = column * _CELL
        pen.rectangle((left, 0, left + _CELL, _CELL), outline="lightgrey")
        pen.text((left + 4, 2), str(frame), "grey", font)
        pose = points[column] + (left, 0)
        for a, b in layout.bones:
            if visible[column, a] and visible[column, b]:
                pen.line([*pose[a], *pose[b]], _BONE, 2)
        for x, y in pose[visible[column]]:
            pen.ellipse((x - 2, y - 2, x + 2, y + 2), _JOINT)
    return np.asarray(sheet)
