"""Label maps, which give each pixel a class index, or -1 where it is ignored."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

from muster import DataError, DataSpec, Example, tf
from muster.data.formats.masks.encoding import to_image
from muster.data.io import drawing, images
from muster.data.io.images import size_of as size_of
from muster.data.io.resample import resize_to_labels as resize_to_labels
from muster.data.structures.masks import encode_rle as encode_rle
from muster.tasks.common import tiles

_PANEL_SIZE, _GAP = 384, 6


def read(example: Example, spec: DataSpec) -> np.ndarray:
    """Returns an example's `mask`. It validates it too, since users write data sources."""
    mask = np.asarray(example["mask"])
    if mask.ndim != 2 or mask.dtype.kind not in "biu" or mask.max() >= len(spec.classes):
        raise DataError(
            f"A mask must be [height, width] of class indices up to {len(spec.classes) - 1}, with "
            f"-1 to ignore. This one is {mask.dtype} of {list(mask.shape)}, up to {mask.max()}."
        )
    return np.maximum(mask.astype(np.int16), -1)


def cut(example: Example, corner: tiles.Corner, tile: Sequence[int]) -> Example:
    """Returns a tile of the image and the mask. A smaller image is padded."""
    mask = np.full(tile, -1, np.int16)
    part = example["mask"][corner[0] :, corner[1] :][: tile[0], : tile[1]]
    mask[: part.shape[0], : part.shape[1]] = part
    return {"image": tiles.cut_image(example["image"], corner, tile), "mask": mask}


def resize(example: Example, size: Sequence[int]) -> Example:
    """Stretches the image and the mask to a height and width."""
    shape, scale = (size[1], size[0]), np.divide(size[:2], size_of(example["image"])).max()
    image = images.load(example["image"], scale).resize(shape, Image.Resampling.BILINEAR)
    mask = Image.fromarray(example["mask"].astype(np.int32)).resize(shape, Image.Resampling.NEAREST)
    return {"image": np.asarray(image), "mask": np.asarray(mask, np.int16)}


def draw(example: Example, masks: Sequence[np.ndarray], spec: DataSpec) -> np.ndarray:
    """Draws each mask over the image, side by side."""
    size = size_of(image := example["image"])
    scale = drawing.choose_scale(example, size, _PANEL_SIZE)
    height, width = (max(round(side * scale), 1) for side in size)
    photo = images.load(image, scale).resize((width, height), Image.Resampling.BILINEAR)
    panels = [np.asarray(drawing.draw_label_map(photo, mask, spec)) for mask in masks]
    gap = np.full((height, _GAP, 3), 255, np.uint8)
    return np.hstack([part for panel in panels for part in (gap, panel)][1:])


def to_png(mask: np.ndarray, spec: DataSpec) -> bytes:
    """Encodes a mask as the run's training data was."""
    return images.to_png(to_image(mask, spec))


def count_pairs(truth: np.ndarray, predicted: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns the confusion matrix of two maps, with a row for each true label."""
    pairs = truth.astype(np.int64) * shape[1] + predicted
    return np.bincount(pairs.ravel(), minlength=shape[0] * shape[1]).reshape(shape)


def upsample(logits: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Resizes [image, y, x, channel] bilinearly with matmuls, whose gradients XLA can compile."""
    logits = tf.cast(logits, tf.float32)
    for axis, equation in enumerate(("nyxc,ty->ntxc", "nyxc,tx->nytc")):
        cells = logits.shape[axis + 1]
        points = ((np.arange(size[axis]) + 0.5) * cells / size[axis] - 0.5).clip(0, cells - 1)
        logits = tf.einsum(equation, logits, bilinear_weights(points, cells))
    return logits


def bilinear_weights(points: np.ndarray, cells: int) -> np.ndarray:
    """Returns the matrix [point, cell] that interpolates along one axis."""
    return np.asarray((1 - np.abs(points[:, None] - np.arange(cells))).clip(0), np.float32)
