"""Moves an example's image, boxes, masks and keypoints by one affine map."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from muster.contracts import Example
from muster.data.io import resample
from muster.data.structures.masks import bounds

OBJECT_FIELDS = (
    "boxes",
    "labels",
    "crowd",
    "difficult",
    "masks",
    "has_mask",
    "keypoints",
    "visible",
)
"""In an example with `boxes`, the fields that have a row for each object."""

GREY = 128


def warp(example: Example, matrix: np.ndarray, size: Sequence[int] | None = None) -> Example:
    """Returns the example under an affine map. Grey fills what the image no longer covers.

    Args:
        example: With a decoded `image`.
        matrix: [2, 3], from (x, y, 1) in the image to (x, y) in the result. The origin is the top
            left corner of the first pixel.
        size: The result's height and width. By default, the image's.
    """
    size = size or example["image"].shape[:2]
    image = resample.warp_affine(example["image"], matrix, size, GREY)
    return {**move_annotations(example, matrix, size), "image": image}


def move_annotations(example: Example, matrix: np.ndarray, size: Sequence[int]) -> Example:
    """Does what `warp` does to all but the image, for a transform that makes the image itself.

    An object that has a mask gets that mask's bounding box, and any other the box around its moved
    corners. An object that leaves the image is dropped, and a keypoint that does becomes invisible.
    In a semantic `mask`, what the image no longer covers becomes -1, which is ignored.
    """
    moved, matrix = dict(example), np.asarray(matrix, float)[:2]
    if "keypoints" in example:
        moved["keypoints"] = points = _move_points(example["keypoints"], matrix)
        inside = ((points >= 0) & (points <= (size[1], size[0]))).all(axis=-1)
        moved["visible"] = inside & (np.asarray(example.get("visible", True)) > 0)
    if "masks" in example:
        moved["masks"] = _move_masks(example["masks"], matrix, size)
    if "mask" in example and "image" in example:
        moved["mask"] = resample.warp_labels(example["mask"], matrix, size)
    if "boxes" not in example:
        return moved
    corners = np.reshape(example["boxes"], (-1, 4))[:, [[1, 0], [3, 0], [1, 2], [3, 2]]]
    corners = _move_points(corners, matrix)[..., ::-1]
    boxes = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1).clip(
        0, [*size, *size]
    )
    for index, mask in enumerate(moved.get("masks", ())):
        if "has_mask" not in example or example["has_mask"][index]:
            boxes[index] = bounds(mask) if mask.any() else 0
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    moved["boxes"] = boxes
    return moved | {name: np.asarray(moved[name])[kept] for name in OBJECT_FIELDS if name in moved}


def window_matrix(window: Iterable[float], size: Sequence[int]) -> np.ndarray:
    """Returns the map that stretches a window (top, left, bottom, right) to a height and width."""
    top, left, bottom, right = window
    x, y = size[1] / (right - left), size[0] / (bottom - top)
    return np.array([[x, 0, -left * x], [0, y, -top * y]])


def _move_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.asarray(np.asarray(points, float) @ matrix[:, :2].T + matrix[:, 2])


def _move_masks(masks: np.ndarray, matrix: np.ndarray, size: Sequence[int]) -> np.ndarray:
    moved = np.zeros((len(masks), *size), bool)
    for target, mask in zip(moved, masks, strict=True):
        pixels = np.asarray(mask, bool)[..., None] * np.uint8(255)
        target[:] = resample.warp_affine(pixels, matrix, size, 0)[..., 0] > 127
    return moved
