"""A regression's errors in the target's units."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from muster import DataSpec, Examples, HostMetric
from muster.per_example import Ratio, RSquared, Statistic
from muster.tasks.tables import encoding


@dataclass
class RegressionErrors(HostMetric):
    """MAE, RMSE and R², and as `baseline/…` those of always predicting the training mean.

    With several targets, each is the mean over them. `taken` are names that other metrics have.
    """

    taken: Collection[str]

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._mean = np.array(encoding.find(spec).target_mean)
        self._batches: list[np.ndarray] = []

    def update(self, labels: Mapping[str, np.ndarray], predictions: np.ndarray) -> None:
        self._batches.append(np.array([labels["labels"], predictions], float))

    def result(self) -> dict[str, float | None]:
        labels, predictions = np.concatenate(self._batches, axis=1)
        results: dict[str, float | None] = {}
        for prefix, errors in (("", predictions - labels), ("baseline/", self._mean - labels)):
            squares, variance = (errors**2).mean(axis=0), labels.var(axis=0)
            results[f"{prefix}rmse"] = float(np.sqrt(squares).mean())
            results[f"{prefix}mae"] = float(abs(errors).mean())
            results[f"{prefix}r2"] = (
                float(1 - (squares / variance).mean()) if variance.all() else None
            )
        return {name: value for name, value in results.items() if name not in self.taken}

    def per_example_statistics(self) -> list[Statistic]:
        labels, predictions = np.concatenate(self._batches, axis=1)
        cells = {"r2": range(labels.shape[1])}
        statistics = {
            "mae": Ratio.of_values("mae", abs(predictions - labels).mean(axis=1)),
            "r2": RSquared(
                examples=len(labels), metrics=cells, labels=labels, predictions=predictions
            ),
        }
        return [statistic for name, statistic in statistics.items() if name not in self.taken]
