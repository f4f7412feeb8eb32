"""Collects what `muster analyze` shows of label maps, in bounded memory."""

from __future__ import annotations

import dataclasses
import heapq

import numpy as np

from muster.per_example import ClassScores, PixelConfusions

_MAPS, _MAP_SIDE = 100, 192
_SAMPLED_SCORES = 500_000  # pixels times classes


class PixelErrors:
    """Keeps every image's confusions, the maps of the worst, and a sample of probabilities."""

    def __init__(self, images: int) -> None:
        self._budget, self._rng = _SAMPLED_SCORES / max(images, 1), np.random.default_rng(0)
        self._images: list[PixelConfusions] = []
        self._worst: list[tuple[float, int, np.ndarray]] = []

    def add(
        self,
        matrix: np.ndarray,
        truth: np.ndarray,
        predicted: np.ndarray,
        logits: np.ndarray | None,
    ) -> None:
        """Takes an image's confusion matrix, its two maps, and logits at any resolution."""
        truths, classes = np.nonzero(matrix)
        ys, xs = (((np.arange(_MAP_SIDE) + 0.5) * n / _MAP_SIDE).astype(int) for n in truth.shape)
        maps = np.array([truth[ys][:, xs], predicted[ys][:, xs]], np.int16) + 1
        wrong = (matrix.sum() - matrix.trace()) / truth.size
        heapq.heappush(self._worst, (wrong, len(self._images), maps))
        if len(self._worst) > _MAPS:
            heapq.heappop(self._worst)
        confusions = PixelConfusions(
            examples=1,
            rows=np.zeros(len(truths), int),
            truths=truths,
            classes=classes,
            counts=matrix[truths, classes],
            mapped=np.zeros(0, int),
            maps=np.zeros(0),
            sample=None if logits is None else self._sample(truth, logits),
        )
        self._images.append(confusions)

    def to_predictions(self) -> PixelConfusions:
        _, mapped, maps = zip(*self._worst, strict=True)
        joined = PixelConfusions.concatenate(self._images)
        return dataclasses.replace(joined, mapped=np.array(mapped), maps=np.array(maps))

    def _sample(self, truth: np.ndarray, logits: np.ndarray) -> ClassScores:
        from scipy.ndimage import map_coordinates
        from scipy.special import softmax

        count = int(np.ceil(self._budget / logits.shape[2]))
        ys, xs = self._rng.integers(truth.shape, size=(count, 2)).T
        ys, xs = ys[truth[ys, xs] >= 0], xs[truth[ys, xs] >= 0]
        sides = zip((ys, xs), logits.shape, truth.shape, strict=False)
        points = [(x + 0.5) * cells / pixels - 0.5 for x, cells, pixels in sides]
        planes = np.moveaxis(logits, -1, 0)
        sampled = [map_coordinates(plane, points, order=1, mode="nearest") for plane in planes]
        return ClassScores.of_tables(truth[ys, xs], softmax(np.transpose(sampled), axis=1))
