"""Resizes uint8 images for training, with OpenCV, which is several times as fast as Pillow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import ModuleType

import numpy as np


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes bilinearly. A side is halved while it is over twice too long, against aliasing."""
    cv2 = _opencv()
    while image.shape[:2] != (height, width):
        rows, columns = image.shape[:2]
        size = max(-(-columns // 2), width), max(-(-rows // 2), height)
        image = cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
    return image


def warp_affine(
    image: np.ndarray, matrix: np.ndarray, size: Sequence[int], fill: int
) -> np.ndarray:
    """Maps [height, width, channel] by a matrix whose origin is the image's top left corner."""
    cv2, (height, width), channels = _opencv(), image.shape[:2], image.shape[2]
    linear, shift = np.array(matrix[:2, :2], float), matrix[:2, 2]
    if (scale := np.linalg.norm(linear, axis=0)).min() < 0.5:  # It would alias.
        columns, rows = np.ceil(np.minimum(scale, 1) * (width, height)).astype(int).tolist()
        image, linear = resize(image, rows, columns), linear * (width / columns, height / rows)
    centred = np.column_stack([linear, shift + linear.sum(axis=1) / 2 - 0.5])  # OpenCV's origin
    shape = int(size[1]), int(size[0])
    moved = cv2.warpAffine(
        image, centred, shape, flags=cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    # Filling only where a pixel's centre is outside keeps the fill from bleeding into the edge.
    inside = cv2.warpAffine(
        np.ones(image.shape[:2], np.uint8), centred, shape, flags=cv2.INTER_NEAREST
    )
    return np.where(inside[..., None], moved.reshape(*size, channels), np.uint8(fill))


def warp_labels(labels: np.ndarray, matrix: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Maps class indices likewise, by nearest neighbours. It fills in -1."""
    cv2, linear = _opencv(), matrix[:2, :2]
    centred = np.column_stack([linear, matrix[:2, 2] + linear.sum(axis=1) / 2 - 0.5])
    shape, source = (int(size[1]), int(size[0])), np.ascontiguousarray(labels, np.int16)
    return np.asarray(
        cv2.warpAffine(source, centred, shape, flags=cv2.INTER_NEAREST, borderValue=-1)
    )


def resize_to_labels(logits: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes [y, x, class] bilinearly, one class at a time, and returns each pixel's best."""
    labels, best = (
        np.zeros((height, width), np.int16),
        np.full((height, width), -np.inf, np.float32),
    )
    for label, plane in enumerate(np.ascontiguousarray(np.moveaxis(logits, -1, 0), np.float32)):
        scores = _opencv().resize(plane, (width, height))
        np.putmask(labels, scores > best, label)
        np.maximum(best, scores, out=best)
    return labels


def gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return np.reshape(_opencv().GaussianBlur(image, (0, 0), sigma), image.shape)


def mirror(image: np.ndarray) -> np.ndarray:
    """Flips left and right. NumPy would copy the view `[:, ::-1]` three bytes at a time."""
    return np.reshape(_opencv().flip(image, 1), image.shape)


@cache
def _opencv() -> ModuleType:
    import cv2

    cv2.setNumThreads(0)  # Examples are already prepared in parallel.
    return cv2
