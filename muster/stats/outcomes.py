"""Sorts predictions into the cells of a confusion matrix, for every threshold at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from muster.contracts.predictions import ClassScores, DetectedObjects, PixelConfusions, Predictions

NONE = -1
"""The truth of a false alarm, and the prediction of a miss. It indexes a matrix's last row."""

MATCH_IOU = 0.5


class Outcomes(NamedTuple):
    """Each entry counts `weights` times in its cell, at thresholds above `lows` and up to `highs`.

    Attributes:
        rows: Its example.
        boxes: The detection's, or the object's if it is missed.
    """

    rows: np.ndarray
    truths: np.ndarray
    classes: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    weights: np.ndarray
    boxes: np.ndarray

    def take(self, chosen: np.ndarray) -> Outcomes:
        return Outcomes(*(column[chosen] for column in self))

    def at(self, threshold: float) -> Outcomes:
        return self.take(
            (self.lows < np.float32(threshold)) & (np.float32(threshold) <= self.highs)
        )

    def to_matrix(self, count: int) -> np.ndarray:
        """Returns [truth, prediction], with a last row and column for `NONE`."""
        matrix = np.zeros((count + 1, count + 1), np.int64)
        np.add.at(matrix, (self.truths, self.classes), self.weights)
        return matrix


def list_outcomes(predictions: Predictions, thresholds: Sequence[float] = ()) -> Outcomes:
    """`thresholds`, one for each class, drop the predictions below them beforehand."""
    if isinstance(x := predictions, PixelConfusions):
        return _join([(x.rows, x.truths, x.classes, -np.inf, np.inf, x.counts, 0)])
    assert isinstance(x, ClassScores | DetectedObjects)
    is_kept = x.scores >= (np.array(thresholds, np.float32)[x.classes] if thresholds else -np.inf)
    scores = np.where(is_kept, x.scores, -np.inf)
    if isinstance(x, DetectedObjects):
        return _of_objects(x, np.where(x.ignored, -np.inf, scores))
    if x.is_multi_label:
        truths, rows = np.where(x.positives, x.classes.astype(int), NONE), x.rows
        missed = (rows, truths, NONE, scores, np.where(x.positives, np.inf, -np.inf), 1, 0)
        return _join([(rows, truths, x.classes, -np.inf, scores, 1, 0), missed])
    top, truths = find_best(x.rows, x.scores), x.classes[x.positives]
    made = (x.rows[top], truths, x.classes[top], -np.inf, scores[top], 1, 0)
    return _join([made, (x.rows[top], truths, NONE, scores[top], np.inf, 1, 0)])


def find_best(keys: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the position of each key's highest score, in the order of the keys."""
    order = np.lexsort((-scores, keys))
    return np.asarray(order[np.unique(keys[order], return_index=True)[1]])


def _of_objects(x: DetectedObjects, scores: np.ndarray) -> Outcomes:
    """An object goes to its match. Failing that, it goes to the best detection of another class.

    So the diagonal holds COCO's true positives, each row all of a class's objects, and each column
    all of its detections.
    """
    hits = np.flatnonzero(x.matches >= 0)
    found = np.full(len(x.object_rows), -np.inf)
    found[x.matches[hits]] = scores[hits]
    wrong = np.flatnonzero((x.matches < 0) & (x.ious[:, 1] >= MATCH_IOU))
    wrong = wrong[find_best(x.nearest[wrong, 1], scores[wrong])]
    confused = x.nearest[wrong, 1]

    alarms = np.where(x.matches < 0, scores, -np.inf)
    alarms[wrong] = np.minimum(scores[wrong], found[confused])
    seen = found.copy()
    seen[confused] = np.maximum(scores[wrong], found[confused])

    def detections(chosen: Any, truths: Any, lows: Any, highs: np.ndarray) -> tuple[Any, ...]:
        return x.rows[chosen], truths, x.classes[chosen], lows, highs[chosen], 1, x.boxes[chosen]

    return _join(
        [
            detections(hits, x.classes[hits], -np.inf, scores),
            detections(wrong, x.object_classes[confused], found[confused], scores),
            detections(slice(None), NONE, -np.inf, alarms),
            (x.object_rows, x.object_classes, NONE, seen, np.inf, 1, x.object_boxes),
        ]
    )


def _join(parts: Sequence[tuple[Any, ...]]) -> Outcomes:
    """Each part has the fields of `Outcomes`, of which all but the first may be one value."""
    types, shapes = (int, int, int, np.float32, np.float32, int, np.float32), [()] * 6 + [(4,)]
    columns = (
        np.concatenate([np.broadcast_to(x[i], (len(x[0]), *shape)).astype(kind) for x in parts])
        for i, (kind, shape) in enumerate(zip(types, shapes, strict=True))
    )
    joined = Outcomes(*columns)
    return joined.take(joined.lows < joined.highs)
