"""Chooses the examples that an evaluation draws: some to cover the classes, and the worst."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from muster.contracts import DataSpec, tf
from muster.contracts.facts import Facts
from muster.contracts.predictions import DetectedObjects, Predictions
from muster.contracts.thresholds import parse_goal
from muster.data.holdout.identity import ClassPairs
from muster.stats import curves


class Gallery:
    """Holds the predictions of the chosen examples during an evaluation."""

    def __init__(self, count: int, size: int, pairs: ClassPairs | None) -> None:
        self._worst_count = count // 4
        self._covering = cover_classes(count - self._worst_count, size, pairs)
        self.reset()

    def reset(self) -> None:
        self._rows: dict[int, Any] = {}
        self._worst: list[tuple[float, int, Any]] = []

    def add(self, indices: np.ndarray, losses: np.ndarray, predictions: Any) -> None:
        def take(row: int) -> Any:
            return tf.nest.map_structure(lambda rows: rows[row].copy(), predictions)

        for row in np.flatnonzero(np.isin(indices, self._covering)).tolist():
            self._rows[int(indices[row])] = take(row)
        worst = np.argsort(-losses, kind="stable")[: self._worst_count].tolist()
        self._worst += [(float(losses[row]), int(indices[row]), take(row)) for row in worst]
        self._worst = heapq.nlargest(self._worst_count, self._worst, itemgetter(0))

    def __iter__(self) -> Iterator[tuple[str, int, Any]]:
        """Yields each picture's name, its example's index and its prediction."""
        for number, (index, prediction) in enumerate(self._rows.items()):
            yield f"{number:03d}", index, prediction
        for number, (_, index, prediction) in enumerate(self._worst, 1):
            yield f"worst-{number}", index, prediction


def cover_classes(count: int, size: int, pairs: ClassPairs | None) -> list[int]:
    """Takes the example with the most classes that are not shown yet, over and over."""
    chosen: list[int] = []
    if pairs:
        rows, classes = np.unique(np.array(pairs)[:, pairs.rows < size], axis=1)
        is_open = np.ones(len(rows), bool)
        while len(chosen) < count and is_open.any():
            chosen.append(int(np.bincount(rows[is_open]).argmax()))
            is_open &= ~np.isin(classes, classes[rows == chosen[-1]])
    return list(dict.fromkeys([*chosen, *range(min(count, size))]))[:count]


def add_thresholds(
    spec: DataSpec, predictions: Sequence[Predictions], goal: str | float
) -> DataSpec:
    """A goal that is out of reach, as it may be early in training, draws the surest detections."""
    objects = next((x for x in predictions if isinstance(x, DetectedObjects)), None)
    if objects is None or not (found := curves.trace_curves(objects, len(spec.classes))):
        return spec
    thresholds = curves.choose_thresholds(*found, parse_goal(goal))
    return Facts(thresholds=[0.5 if x is None else x for x in thresholds]).add_to(spec)
