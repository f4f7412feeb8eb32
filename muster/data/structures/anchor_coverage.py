"""Measures how many ground-truth boxes a detector's anchors can match."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from muster.contracts import DataSpec, Example, Task
from muster.data.io import images
from muster.data.structures.boxes import GroundTruth, box_areas


def measure(task: Task, model: Any, spec: DataSpec, examples: Iterable[Example]) -> dict[str, Any]:
    """Counts the boxes, scaled as in evaluation, that reach the positive IoU with some anchor."""
    iou = getattr(task, "positive_iou", getattr(task, "anchor_positive_iou", 0.5))
    per_image, labels = [], []
    for example in examples:
        truth, size = GroundTruth.of(example), np.array(images.size_of(example["image"]))
        tile = getattr(task, "tile_size", None)
        scale = max(spec.input_shape[:2]) / tile if tile else (spec.input_shape[:2] / size).min()
        scaled = np.maximum(np.round(size * scale), 1)
        per_image.append((truth.boxes * np.tile(scaled / size, 2))[truth.is_instance(spec)])
        labels.append(truth.labels[truth.is_instance(spec)])
    boxes, anchors = np.concatenate(per_image), np.asarray(model.anchors, float)
    is_missed, classes = best_ious(boxes, anchors) < iou, np.concatenate(labels)
    missed = np.sqrt(box_areas(boxes[is_missed]))
    sizes = np.sqrt(box_areas(anchors))
    return {
        "anchors": len(anchors),
        "smallest": round(sizes.min(), 1),
        "largest": round(sizes.max(), 1),
        "iou": iou,
        "objects": len(boxes),
        "matched": len(boxes) - len(missed),
        "too_small": int((missed < sizes.min()).sum()),
        "too_large": int((missed > sizes.max()).sum()),
        "unmatched_classes": [spec.classes[c] for c in np.setdiff1d(classes, classes[~is_missed])],
    }


def describe(coverage: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Returns a heading for the result of `measure`, and a line for each cause of misses."""
    total, matched, iou = coverage["objects"], coverage["matched"], coverage["iou"]
    small, large = coverage["too_small"], coverage["too_large"]
    other = total - matched - small - large
    causes = {
        "smaller than the smallest anchor ({smallest:g} pixels of the input): raise "
        "data.image_size, or lower model.anchor_scale or model.min_level": small,
        "larger than the largest anchor ({largest:g} pixels): raise model.max_level": large,
        "of another shape, or between anchors: see model.anchor_ratios": other,
    }
    share = f" ({matched / total:.1%})" if total else ""
    heading = f"Anchors match {matched:,} of {total:,} training objects{share} at IoU {iou:g}"
    return heading, [f"{n:,} {cause.format(**coverage)}" for cause, n in causes.items() if n]


def best_ious(boxes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Returns each box's highest IoU with any anchor.

    Among anchors of one shape on a grid, the best is the nearest along each axis, so a million
    boxes need not each be compared with every anchor.
    """
    best, areas = np.zeros(len(boxes)), box_areas(boxes)
    for shape, grid in _split_into_grids(anchors):
        intersection = np.ones(len(boxes))
        for axis, (side, centres) in enumerate(zip(shape, grid, strict=True)):
            low, high = boxes[:, axis], boxes[:, axis + 2]
            nearest = centres[np.searchsorted((centres[1:] + centres[:-1]) / 2, (low + high) / 2)]
            overlap = np.minimum(high, nearest + side / 2) - np.maximum(low, nearest - side / 2)
            intersection *= overlap.clip(0)
        best = np.maximum(best, intersection / (areas + shape.prod() - intersection))
    return best


def _split_into_grids(anchors: np.ndarray) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yields each anchor shape with its centres' ys and xs, row by row if they form no grid."""
    shapes, centres = anchors[:, 2:] - anchors[:, :2], (anchors[:, 2:] + anchors[:, :2]) / 2
    while len(shapes):
        same_shape = (abs(shapes - shapes[0]) < 1e-3).all(axis=1)
        points = np.unique(centres[same_shape].round(3), axis=0)
        ys, xs = np.unique(points[:, 0]), np.unique(points[:, 1])
        if len(ys) * len(xs) == len(points):
            yield shapes[0], [ys, xs]
        else:
            yield from ((shapes[0], [np.array([y]), points[points[:, 0] == y, 1]]) for y in ys)
        shapes, centres = shapes[~same_shape], centres[~same_shape]
