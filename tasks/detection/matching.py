"""Matches detections to objects by COCO's rules, and keeps the outcome of each.

hotcoco computes the reported metrics, but its streaming evaluator does not return its matches.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from muster.per_example import AveragePrecision, DetectedObjects, Ratio, Statistic

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREAS = {"": (0, 1e10), "_small": (0, 32**2), "_medium": (32**2, 96**2), "_large": (96**2, 1e10)}


class Image(NamedTuple):
    """One image's detections and objects.

    Attributes:
        pair_detections: With `pair_objects` and `pair_ious`, the pairs that could be a match.
    """

    labels: np.ndarray
    scores: np.ndarray
    areas: np.ndarray
    object_labels: np.ndarray
    object_areas: np.ndarray
    crowd: np.ndarray
    pair_detections: np.ndarray
    pair_objects: np.ndarray
    pair_ious: np.ndarray


def find_pairs(
    ious: np.ndarray, labels: np.ndarray, object_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the last three fields of an `Image`. `ious` is [detection, object]."""
    detections, objects = np.nonzero((ious >= 0.5) & (labels[:, None] == object_labels))
    return detections, objects, ious[detections, objects]


def to_statistics(
    images: Sequence[Image], classes: Sequence[str], limits: Sequence[int], prefix: str
) -> list[Statistic]:
    """Returns the AP and the AR of each object size. `limits` are COCO's `maxDets`."""
    rows, object_rows, split = _concatenate(images)
    ranks = _rank(rows, split)
    order = np.lexsort((rows, -split.scores, split.labels))
    statistics: list[Statistic] = []
    for size, (low, high) in AREAS.items():
        is_counted = ~split.crowd & (split.object_areas >= low) & (split.object_areas <= high)
        hits, ignored, _ = _match(split, ranks, is_counted)
        ignored |= ~hits & ((split.areas < low) | (split.areas > high))
        objects = np.zeros((len(images), len(classes)), np.int32)
        np.add.at(objects, (object_rows[is_counted], split.object_labels[is_counted]), 1)
        kept = order[~ignored[:, order].all(axis=0) & (ranks[order] < limits[-1])]
        statistics.append(
            AveragePrecision(
                examples=len(images),
                metrics={prefix + k: v for k, v in _name_cells(classes, size).items()},
                rows=rows[kept],
                classes=split.labels[kept],
                hits=hits[:, kept],
                ignored=ignored[:, kept],
                objects=objects,
            )
        )
        recalls = {f"AR{size}": limits[-1]} if size else {f"AR{n}": n for n in limits}
        for name, limit in recalls.items():
            found, top = np.zeros(objects.shape, np.int32), kept[ranks[kept] < limit]
            np.add.at(found, (rows[top], split.labels[top]), hits[:, top].sum(axis=0))
            metrics = {prefix + name: range(len(classes))}
            statistics.append(Ratio.of_tables(metrics, found, objects * len(IOU_THRESHOLDS)))
    return statistics


def describe_overlaps(
    image: Image, ious: np.ndarray, boxes: np.ndarray, object_boxes: np.ndarray, compared: str
) -> DetectedObjects:
    """Returns one image's detections and objects, which `to_predictions` then matches."""
    is_counted = _is_counted(image)
    same = image.labels[:, None] == image.object_labels[is_counted]
    sides = np.stack([ious[:, is_counted] * same, ious[:, is_counted] * ~same], axis=1)
    sides = np.pad(sides, [(0, 0), (0, 0), (1, 0)])  # The first stands for no object.
    return DetectedObjects(
        examples=1,
        compared=compared,
        rows=np.zeros(len(same), np.int32),
        classes=image.labels,
        scores=image.scores.astype(np.float32),
        boxes=np.asarray(boxes, np.float32).reshape(-1, 4),
        matches=np.zeros(0, int),
        ignored=np.zeros(0, bool),
        nearest=sides.argmax(axis=2).astype(np.int32) - 1,
        ious=sides.max(axis=2).astype(np.float32),
        object_rows=np.zeros(same.shape[1], np.int32),
        object_classes=image.object_labels[is_counted],
        object_boxes=object_boxes[is_counted].astype(np.float32),
        object_areas=image.object_areas[is_counted].astype(np.float32),
    )


def to_predictions(images: Sequence[Image], overlaps: Sequence[DetectedObjects]) -> DetectedObjects:
    rows, _, split = _concatenate(images)
    hits, ignored, taken = _match(split, _rank(rows, split), is_counted := _is_counted(split))
    matches = np.full(len(rows), -1)
    matches[hits[0]] = is_counted.cumsum()[taken[hits[0]]] - 1
    joined = DetectedObjects.concatenate(overlaps)
    return dataclasses.replace(joined, matches=matches, ignored=ignored[0])


def _is_counted(image: Image) -> np.ndarray:
    return np.asarray(~image.crowd & (image.object_areas <= AREAS[""][1]))


def _rank(rows: np.ndarray, split: Image) -> np.ndarray:
    """Numbers the detections by their falling scores, within each image and class."""
    by_image = np.lexsort((-split.scores, split.labels, rows))
    keys = rows * (split.labels.max(initial=0) + 1) + split.labels
    ranks = np.empty(len(rows), np.int64)
    ranks[by_image] = _count_within(keys[by_image])
    return ranks


def _concatenate(images: Sequence[Image]) -> tuple[np.ndarray, np.ndarray, Image]:
    """Returns the image of each detection and of each object, and all images as one."""
    split, numbers = Image(*map(np.concatenate, zip(*images, strict=True))), np.arange(len(images))
    sizes = np.array([(len(x.labels), len(x.crowd), len(x.pair_ious)) for x in images])
    starts = np.repeat(sizes.cumsum(axis=0) - sizes, sizes[:, 2], axis=0)
    split = split._replace(
        pair_detections=split.pair_detections + starts[:, 0],
        pair_objects=split.pair_objects + starts[:, 1],
    )
    return np.repeat(numbers, sizes[:, 0]), np.repeat(numbers, sizes[:, 1]), split


def _count_within(keys: np.ndarray) -> np.ndarray:
    """Numbers the items within each stretch of equal keys. The keys ascend."""
    return np.asarray(np.arange(len(keys)) - np.searchsorted(keys, keys))


def _match(
    split: Image, ranks: np.ndarray, is_counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns [threshold, detection]: whether it has taken a counted object, and an ignored one.

    The third array has the object that each has taken at the lowest threshold.

    Detections choose in the order of their scores. Those of one rank never compete, so they
    choose at once: a counted object if one is free, and the best overlap among those.
    """
    hits, ignored = np.zeros((2, len(IOU_THRESHOLDS), len(ranks)), bool)
    taken = np.full(len(ranks), -1)
    is_free = np.ones((len(IOU_THRESHOLDS), len(is_counted)), bool)
    detections, objects, ious = split.pair_detections, split.pair_objects, split.pair_ious
    order = np.lexsort((objects, ious, is_counted[objects], detections, ranks[detections]))
    turns = np.flatnonzero(np.diff(ranks[detections[order]])) + 1
    for pairs in np.split(order, turns) if len(order) else ():
        is_open = (ious[pairs] >= IOU_THRESHOLDS[:, None]) & is_free[:, objects[pairs]]
        starts = np.flatnonzero(np.diff(detections[pairs], prepend=-1))
        best = np.maximum.reduceat(np.where(is_open, np.arange(len(pairs)), -1), starts, axis=1)
        levels, chosen = np.nonzero(best >= 0)[0], pairs[best[best >= 0]]
        is_free[levels, objects[chosen]] = split.crowd[objects[chosen]]  # A crowd stays free.
        hits[levels, detections[chosen]] = is_counted[objects[chosen]]
        ignored[levels, detections[chosen]] = ~is_counted[objects[chosen]]
        taken[detections[chosen[levels == 0]]] = objects[chosen[levels == 0]]
    return hits, ignored, taken


def _name_cells(classes: Sequence[str], size: str) -> dict[str, Sequence[int]]:
    levels = len(IOU_THRESHOLDS)
    cells = range(len(classes) * levels)
    if size:
        return {f"AP{size}": cells}
    by_class = {f"AP/{x}": cells[i * levels : (i + 1) * levels] for i, x in enumerate(classes)}
    return {"AP": cells, "AP50": cells[::levels], "AP75": cells[5::levels], **by_class}
