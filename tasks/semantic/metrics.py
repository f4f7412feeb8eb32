"""Mean IoU, Dice and pixel accuracy, at the resolution of the original masks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from muster import DataError, DataSpec, Examples, HostMetric
from muster.per_example import Predictions, Ratio, Statistic
from muster.tasks.common import label_maps
from muster.tasks.common.pixel_errors import PixelErrors


@dataclass
class MeanIoU(HostMetric):
    """The means are over the classes that occur or are predicted, of sums over the whole split."""

    to_mask: Callable[[Mapping[str, np.ndarray]], np.ndarray]

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._spec, self._examples = spec, examples
        self._areas: list[np.ndarray] = []  # [image][(both, true, predicted), class]
        self._errors = PixelErrors(len(examples))

    def update(self, labels: np.ndarray, predictions: Mapping[str, np.ndarray]) -> None:
        count = len(self._spec.classes)
        for row, index in enumerate(labels.tolist()):  # The labels are the examples' indices.
            truth = label_maps.read(self._examples[index], self._spec)
            predicted = self.to_mask(own := {name: rows[row] for name, rows in predictions.items()})
            if truth.shape != predicted.shape:
                raise DataError(
                    f"Example {index} has an image of {predicted.shape}, but a mask of "
                    f"{truth.shape}."
                )
            matrix = label_maps.count_pairs(truth + 1, predicted, (count + 1, count))[1:]
            self._errors.add(matrix, truth, predicted, own.get("logits"))
            self._areas.append(
                np.array([matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)])
            )

    def result(self) -> dict[str, float | None]:
        ones = np.ones((1, len(self._areas)))
        scores = (x.score(ones) for x in self.per_example_statistics())
        return {name: float(value[0]) for each in scores for name, value in each.items()}

    def per_example_statistics(self) -> list[Statistic]:
        both, true, predicted = np.stack(self._areas, axis=1)
        cells, classes = range(both.shape[1]), self._spec.classes
        by_class = {f"iou/{name}": [label] for label, name in enumerate(classes)}
        return [
            Ratio.of_tables({"mean_iou": cells, **by_class}, both, true + predicted - both),
            Ratio.of_tables({"mean_dice": cells}, 2 * both, true + predicted),
            Ratio.of_tables(
                {"pixel_accuracy": [0]}, *(x.sum(axis=1)[:, None] for x in (both, true))
            ),
        ]

    def per_example_predictions(self) -> list[Predictions]:
        return [self._errors.to_predictions()]
