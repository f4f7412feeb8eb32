"""A regression's errors in the target's units."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from muster import DataSpec, Examples, HostMetric
from muster.per_example import PredictedValues, Predictions, Ratio, RSquared, Statistic
from muster.tasks.tables import encoding
from muster.tasks.tables.sources import FACT


class KeptValues(HostMetric):
    """Keeps a regression's outputs for `muster analyze`, and measures nothing."""

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._names = spec.facts.get(FACT, {}).get("targets", ())
        self._batches: list[np.ndarray] = []

    def update(self, labels: Mapping[str, np.ndarray], predictions: np.ndarray) -> None:
        truth = labels["labels"].reshape(predictions.shape)
        self._batches.append(np.array([truth, predictions], float))

    def result(self) -> dict[str, float | None]:
        return {}

    def per_example_predictions(self) -> list[Predictions]:
        labels, predictions = np.concatenate(self._batches, axis=1)
        pair = {"labels": labels, "predictions": predictions}
        return [PredictedValues(examples=len(labels), names=self._names, **pair)]


@dataclass
class RegressionErrors(KeptValues):
    """MAE, RMSE and R², and as `baseline/…` those of always predicting the training mean.

    With several targets, each is the mean over them. `taken` are names that other metrics have.
    """

    taken: Collection[str]

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        super().reset(spec, examples)
        self._mean = np.array(encoding.find(spec).target_mean)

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
