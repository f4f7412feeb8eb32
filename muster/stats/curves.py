"""Precision-recall curves, and the thresholds that reach a goal on them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from muster.contracts.predictions import ClassScores, DetectedObjects, Predictions
from muster.contracts.thresholds import Goal

_RECALL_LEVELS = np.linspace(0, 1, 101)


class Point(NamedTuple):
    """What a threshold gives. Precision is None without predictions, recall without positives."""

    threshold: float
    precision: float | None
    recall: float | None
    f1: float | None


class Bin(NamedTuple):
    """Some predictions, with their mean score and the share of them that is right."""

    predictions: int
    confidence: float
    accuracy: float


@dataclass(frozen=True, eq=False)
class Curve:
    """Predictions in the order of their falling scores.

    Attributes:
        hits: Whether each is right.
        positives: The number that there are to be found.
    """

    scores: np.ndarray
    hits: np.ndarray
    positives: int

    @classmethod
    def of(cls, scores: np.ndarray, hits: np.ndarray, positives: int) -> Curve:
        order = np.argsort(-scores, kind="stable")
        return cls(scores[order], hits[order], int(positives))

    @cached_property
    def points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each distinct score, with the precision and the recall of those that reach it."""
        ends = np.flatnonzero(np.diff(self.scores, append=-np.inf))
        true = self.hits.cumsum()[ends]
        return self.scores[ends], true / (ends + 1), true / max(self.positives, 1)

    def select(self, threshold: float) -> np.ndarray:
        """Returns the `hits` of those that reach a threshold."""
        return np.asarray(self.hits[self.scores >= np.float32(threshold)])

    def measure(self, threshold: float) -> Point:
        kept = self.select(threshold)
        return Point(threshold, *compute_rates(int(kept.sum()), len(kept), self.positives))

    def compute_ap(self) -> float | None:
        """Returns the average precision without interpolation, as scikit-learn defines it."""
        _, precision, recall = self.points
        return float(np.diff(recall, prepend=0) @ precision) if self.positives else None

    def interpolate(self, levels: np.ndarray = _RECALL_LEVELS) -> np.ndarray:
        """Returns the best precision at or beyond each recall. Its mean is COCO's AP."""
        true = self.hits.cumsum()
        best = np.maximum.accumulate((true / np.arange(1, len(true) + 1))[::-1])[::-1]
        return np.append(best, 0.0)[np.searchsorted(true / max(self.positives, 1), levels)]

    def find_threshold(self, goal: Goal) -> float | None:
        """Returns None if the goal is out of reach.

        For a precision it keeps the most recall, and for a recall the most precision.
        """
        scores, precision, recall = self.points
        if goal.metric == "precision":
            merit = np.where(precision >= goal.value, recall, 0)
        elif goal.metric == "recall":
            merit = np.where(recall >= goal.value, precision, 0)
        else:
            merit = precision * recall / np.maximum(precision + recall, 1e-12)
        if not merit.any():
            return None
        best = int(merit.argmax())
        # Halfway to the next score, so that an export's rounding errors change no decision.
        below = scores[best + 1] if best + 1 < len(scores) else scores[best] * np.float32(0.999)
        middle = (scores[best] + below) / np.float32(2)
        return float(middle if middle > below else scores[best])


def compute_rates(
    hits: float, predicted: float, positives: float
) -> tuple[float | None, float | None, float | None]:
    """Returns precision, recall and F1."""
    return (
        hits / predicted if predicted else None,
        hits / positives if positives else None,
        2 * hits / (predicted + positives) if predicted or positives else None,
    )


def trace_curves(predictions: Predictions, count: int) -> tuple[Curve, list[Curve]] | None:
    """Returns the curve of all classes pooled, and each class's against the rest."""
    if isinstance(predictions, DetectedObjects):
        kept, hits, truths = (
            ~predictions.ignored,
            predictions.matches >= 0,
            predictions.object_classes,
        )
    elif isinstance(predictions, ClassScores):
        hits = predictions.positives
        kept, truths = np.ones_like(hits), predictions.classes[hits]
    else:
        return None
    scores, hits, classes = predictions.scores[kept], hits[kept], predictions.classes[kept]
    order = np.argsort(classes, kind="stable")
    groups = np.split(order, np.searchsorted(classes[order], np.arange(1, count)))
    positives = np.bincount(truths, minlength=count)
    by_class = [Curve.of(scores[x], hits[x], n) for x, n in zip(groups, positives, strict=True)]
    return Curve.of(scores, hits, len(truths)), by_class


def choose_thresholds(pooled: Curve, by_class: list[Curve], goal: Goal) -> list[float | None]:
    """Returns one for each class. A class that cannot reach the goal has None."""
    if goal.by_class:
        return [curve.find_threshold(goal) for curve in by_class]
    return [goal.value if goal.metric == "fixed" else pooled.find_threshold(goal)] * len(by_class)


def bin_calibration(scores: np.ndarray, hits: np.ndarray, bins: int = 15) -> list[Bin]:
    """Returns the equally wide bins of the scores that are not empty."""
    slots = np.clip(np.ceil(scores * bins).astype(int) - 1, 0, bins - 1)
    sums = (np.bincount(slots, weights).tolist() for weights in (None, scores, hits))
    return [Bin(n, score / n, right / n) for n, score, right in zip(*sums, strict=True) if n]
