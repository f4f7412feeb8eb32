"""Per-example results, from which a metric can be computed again on any resample of the split.

They are plain arrays, so `muster compare` needs neither TensorFlow nor the task's code.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

_RECALL_LEVELS = np.linspace(0, 1, 101)


@dataclass(frozen=True, kw_only=True, eq=False)
class Statistic(abc.ABC):
    """The base class of the kinds in this module. Each has numbered cells, such as one per class.

    Attributes:
        examples: The number of examples. They are numbered in the order of the metric's updates.
        metrics: The cells of each metric, by its name. It is the mean of those that are defined.
    """

    examples: int
    metrics: Mapping[str, Sequence[int]]

    def score(self, weights: np.ndarray, names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """Returns the named metrics, or all, for `weights`: [resample, copies of each example]."""
        cells = self._score_cells(np.asarray(weights, np.float32))
        is_defined = ~np.isnan(cells)
        cells = np.where(is_defined, cells, 0)
        return {
            name: _divide(cells[:, list(own)].sum(axis=1), is_defined[:, list(own)].sum(axis=1))
            for name, own in self.metrics.items()
            if not names or name in names
        }

    @property
    def _cell_count(self) -> int:
        return 1 + max(max(cells, default=0) for cells in self.metrics.values())

    @abc.abstractmethod
    def _score_cells(self, weights: np.ndarray) -> np.ndarray:
        """Returns [resample, cell], with NaN where a cell is undefined."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Ratio(Statistic):
    """Each cell is a ratio of two sums over the examples, as accuracy, IoU and F1 are.

    Attributes:
        rows: The example of each entry. The other arrays are as long.
        cells: The cell that the entry adds to.
        numerators: What it adds to the cell's numerator.
        denominators: What it adds to its denominator. A cell is undefined if their sum is 0.
    """

    rows: np.ndarray
    cells: np.ndarray
    numerators: np.ndarray
    denominators: np.ndarray

    @classmethod
    def of_tables(
        cls, metrics: Mapping[str, Sequence[int]], numerators: Any, denominators: Any
    ) -> Ratio:
        """Takes two arrays [example, cell], and keeps the entries that are not 0."""
        above, below = np.broadcast_arrays(numerators, denominators)
        rows, cells = np.nonzero((above != 0) | (below != 0))
        return cls(
            examples=len(above),
            metrics=metrics,
            rows=rows,
            cells=cells,
            numerators=above[rows, cells],
            denominators=below[rows, cells],
        )

    @classmethod
    def of_values(cls, name: str, values: Any) -> Ratio:
        """For a metric that is the mean of one value for each example."""
        return cls.of_tables({name: [0]}, np.reshape(values, (-1, 1)), 1)

    @cached_property
    def _tables(self) -> list[Any]:
        shape, entries = (self._cell_count, self.examples), (self.cells, self.rows)
        return [_to_sparse(x, entries, shape) for x in (self.numerators, self.denominators)]

    def _score_cells(self, weights: np.ndarray) -> np.ndarray:
        return _divide(*((table @ weights.T).T for table in self._tables))


@dataclass(frozen=True, kw_only=True, eq=False)
class RSquared(Statistic):
    """The coefficient of determination, with a cell for each output.

    Attributes:
        labels: [example, output].
        predictions: The same.
    """

    labels: np.ndarray
    predictions: np.ndarray

    def _score_cells(self, weights: np.ndarray) -> np.ndarray:
        labels, counts = self.labels.astype(float), weights.astype(float)
        centred = labels - labels.mean(axis=0)
        spread = counts @ centred**2 - (counts @ centred) ** 2 / counts.sum(axis=1, keepdims=True)
        return np.asarray(1 - _divide(counts @ (labels - self.predictions) ** 2, spread))


@dataclass(frozen=True, kw_only=True, eq=False)
class CurveArea(Statistic):
    """The area under a curve as Keras estimates it: a cell for each class, then one for all.

    Attributes:
        curve: The ROC curve, or the precision-recall curve.
        thresholds: The number of evenly spaced thresholds.
        positives: Whether each example has each class.
        bins: How many of the thresholds above 0 each of those probabilities exceeds.
    """

    curve: Literal["roc", "pr"]
    thresholds: int
    positives: np.ndarray
    bins: np.ndarray

    @staticmethod
    def find_bins(probabilities: np.ndarray, thresholds: int) -> np.ndarray:
        inner = (np.arange(1, thresholds - 1) / (thresholds - 1)).astype(np.float32)
        bins: np.ndarray = np.searchsorted(inner, probabilities)
        return bins.astype(np.min_scalar_type(thresholds))

    @cached_property
    def _table(self) -> Any:
        rows, classes = np.indices(self.bins.shape)
        slots = (2 * classes + self.positives) * self.thresholds + self.bins
        shape = 2 * self.bins.shape[1] * self.thresholds, self.examples
        return _to_sparse(np.ones(slots.size), (slots.ravel(), rows.ravel()), shape)

    def _score_cells(self, weights: np.ndarray) -> np.ndarray:
        counts = (self._table @ weights.T).T.reshape(len(weights), -1, 2, self.thresholds)
        counts = np.concatenate([counts, counts.sum(axis=1, keepdims=True)], axis=1)
        above = counts[..., ::-1].cumsum(axis=-1)[..., ::-1]
        false, true, added = above[:, :, 0], above[:, :, 1], counts[:, :, 1, :-1]
        if self.curve == "roc":
            area = (counts[:, :, 0, :-1] * (true[..., 1:] + added / 2)).sum(axis=-1)
            return _divide(area, true[..., 0] * false[..., 0])
        # Between thresholds, true positives grow linearly with predictions (Davis and Goadrich).
        predicted = true + false
        slope = added / np.maximum(-np.diff(predicted), 1)
        growth = np.log(np.maximum(predicted[..., :-1], 1) / np.maximum(predicted[..., 1:], 1))
        area = slope * (added + (true[..., 1:] - slope * predicted[..., 1:]) * growth)
        return _divide(area.sum(axis=-1), true[..., 0])


@dataclass(frozen=True, kw_only=True, eq=False)
class AveragePrecision(Statistic):
    """COCO's AP, of detections that are matched already. A class has a cell for each IoU threshold.

    Attributes:
        rows: The example of each detection. They are sorted by class, and then by falling score.
        classes: The class of each detection.
        hits: [IoU threshold, detection]: whether it is a true positive.
        ignored: The same: whether it counts as neither a true nor a false positive.
        objects: [example, class]: the number of objects to be found.
    """

    rows: np.ndarray
    classes: np.ndarray
    hits: np.ndarray
    ignored: np.ndarray
    objects: np.ndarray

    @cached_property
    def _by_class(self) -> list[tuple[np.ndarray, list[tuple[np.ndarray, ...]]]]:
        """Each class's rows, and for each threshold the positions of its hits and ignored ones."""
        starts = np.searchsorted(self.classes, np.arange(self.objects.shape[1] + 1))
        found = []
        for span in map(slice, starts, starts[1:]):
            marks: list[tuple[np.ndarray, ...]] = []
            for is_hit, is_ignored in zip(self.hits[:, span], self.ignored[:, span], strict=True):
                hits, ignored = np.flatnonzero(is_hit), np.flatnonzero(is_ignored)
                marks.append((hits, ignored, np.searchsorted(ignored, hits)))
            end = max(hits.max(initial=-1) for hits, _, _ in marks) + 1  # Later ones cost nothing.
            marks = [(hits, ignored[ignored < end], before) for hits, ignored, before in marks]
            found.append((self.rows[span][:end].astype(np.intp), marks))
        return found

    def _score_cells(self, weights: np.ndarray) -> np.ndarray:
        totals = weights @ self.objects.astype(np.float32)
        cells, copies = np.zeros((*totals.shape, len(self.hits))), weights.astype(np.int32)
        for label, (rows, marks) in enumerate(self._by_class):
            counts = copies.take(rows, axis=1)
            seen = counts.cumsum(axis=1, dtype=np.int32)
            reached = _count_reached_levels(totals[:, label])
            starts = np.arange(0, reached.size, reached.shape[1])[:, None]
            for level, (hits, ignored, ignored_before) in enumerate(marks):
                true = counts.take(hits, axis=1).cumsum(axis=1, dtype=np.int32)
                skipped = np.zeros((len(counts), len(ignored) + 1), np.int32)
                counts.take(ignored, axis=1).cumsum(axis=1, out=skipped[:, 1:])
                counted = seen.take(hits, axis=1) - skipped.take(ignored_before, axis=1)
                precision = np.divide(true, np.maximum(counted, 1), dtype=np.float32)
                best = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
                # Each hit gives the levels that it reaches the best precision at or beyond it.
                gained = np.diff(reached.take(true + starts), prepend=np.float32(0))
                cells[:, label, level] = (gained * best).sum(axis=1) / len(_RECALL_LEVELS)
        cells[totals == 0] = np.nan
        return cells.reshape(len(weights), -1)


def _count_reached_levels(objects: np.ndarray) -> np.ndarray:
    """Returns [resample, hits]: how many of COCO's recall levels so many hits reach."""
    recalls = np.arange(objects.max() + 1, dtype=float) / np.maximum(objects, 1)[:, None]
    return np.asarray(np.searchsorted(_RECALL_LEVELS, recalls, "right"), np.float32)


def _divide(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.nan))


def _to_sparse(values: np.ndarray, entries: tuple[np.ndarray, ...], shape: tuple[int, int]) -> Any:
    from scipy.sparse import csr_array

    return csr_array((values.astype(float), entries), shape)
