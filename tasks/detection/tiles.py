"""Cuts a large image into overlapping tiles, and merges the detections in them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from muster import Example
from muster.data.structures.boxes import GroundTruth, box_areas
from muster.tasks.common.tiles import Corner, cut_image
from muster.tasks.detection.metrics import Detections

_MIN_VISIBLE = 0.25  # Less of an object than this is not trained on.
_BORDER = 0.01  # A box within this fraction of a tile from its side may be cut off there.


def cut(example: Example, corner: Corner, tile: Sequence[int]) -> Example:
    """Returns the tile as an example of its own. A smaller image is padded."""
    truth = GroundTruth.of(example)
    boxes = (truth.boxes - np.tile(corner, 2)).clip(0, np.tile(tile, 2))
    kept = box_areas(boxes) >= _MIN_VISIBLE * box_areas(truth.boxes)
    fields = {name: getattr(truth, name)[kept] for name in ("labels", "crowd", "difficult")}
    return {"image": cut_image(example["image"], corner, tile), "boxes": boxes[kept], **fields}


def merge(
    found: Sequence[Detections],
    corners: Sequence[Corner],
    tile: Sequence[int],
    size: Sequence[int],
    limit: int,
) -> dict[str, np.ndarray]:
    """Returns the image's detections, sorted by score and padded as `multiclass_nms` does.

    Whole boxes come before those that a tile has cut off, and then by score. A box drops the later
    ones of its class from other tiles that overlap it by half: by IoU, or if they are cut off, by
    their own area. It cannot drop one that scores over twice as high.
    """
    boxes, scores, labels = (
        np.concatenate([x[name] for x in found]) for name in ("boxes", "scores", "labels")
    )
    owners = np.repeat(np.arange(len(found)), [len(x["scores"]) for x in found])
    starts, margin = np.array(corners)[owners], _BORDER * np.array(tile)
    is_cut = (boxes[:, :2] <= margin) & (starts > 0)
    is_cut |= (boxes[:, 2:] >= tile - margin) & (starts + tile < size)
    boxes = (boxes + np.tile(starts, 2)).clip(0, np.tile(size, 2))
    areas, is_part = box_areas(boxes), is_cut.any(axis=1)
    order = np.lexsort((-scores, is_part))
    order, kept = order[areas[order] > 0], []
    while len(order):
        top, order = order[0], order[1:]
        kept.append(top)
        sides = np.minimum(boxes[order, 2:], boxes[top, 2:])
        common = np.prod((sides - np.maximum(boxes[order, :2], boxes[top, :2])).clip(0), axis=1)
        whole = np.where(is_part[order], areas[order], areas[order] + areas[top] - common)
        is_same = (common > whole / 2) & (labels[order] == labels[top])
        is_same &= (owners[order] != owners[top]) & (scores[top] >= scores[order] / 2)
        order = order[~is_same]
    best = np.array(sorted(kept, key=lambda index: -scores[index])[:limit], int)
    padding = limit - len(best)
    return {
        "boxes": np.pad(boxes[best], [(0, padding), (0, 0)]).astype(np.float32),
        "scores": np.pad(scores[best], (0, padding)),
        "labels": np.pad(labels[best], (0, padding)),
        "count": np.array(len(best), np.int32),
    }
