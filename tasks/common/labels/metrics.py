"""Classification metrics. They take label vectors and class probabilities."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np

from muster import DataSpec, Examples, Facts, HostMetric, Metrics, keras
from muster.per_example import ClassScores, CurveArea, Predictions, Ratio, Statistic
from muster.tasks.common.labels.pictures import draw_confusion_matrix

Goals = Mapping[str, Literal["max", "min"]]
SINGLE_LABEL_SCORES: Goals = {"accuracy": "max", "top5_accuracy": "max"}


def single_label_metrics(*, training: bool) -> Metrics:
    """Returns accuracy, and for evaluation also top-5, per-class and the confusion matrix."""
    if training:
        return {"accuracy": keras.metrics.CategoricalAccuracy()}
    return {"classes": Accuracy()}


class KeptScores(HostMetric):
    """Keeps the probabilities for `muster analyze`, and measures nothing."""

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._classes, self._is_multi_label = spec.classes, Facts.of(spec).labels == "multi"
        self._scores: list[ClassScores] = []

    def update(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        kept = ClassScores.of_tables(labels, predictions, is_multi_label=self._is_multi_label)
        self._scores.append(kept)

    def result(self) -> dict[str, float | None]:
        return {}

    def per_example_predictions(self) -> list[Predictions]:
        return [ClassScores.concatenate(self._scores)]


class Accuracy(KeptScores):
    """Top-1, top-5 and per-class accuracy. A soft label counts as its most probable class."""

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        super().reset(spec, examples)
        self._pairs: list[np.ndarray] = [np.zeros((0, 2), int)]
        self._in_top5: list[np.ndarray] = []

    def update(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        super().update(labels, predictions)
        actual = labels.argmax(axis=1)
        self._pairs.append(np.column_stack([actual, predictions.argmax(axis=1)]))
        # A tie goes to the earlier class, as for the top 1. Equal outputs must not score 100%.
        top5 = np.argsort(-predictions, axis=1, kind="stable")[:, :5]
        self._in_top5.append((top5 == actual[:, None]).any(axis=1))

    def result(self) -> dict[str, float | None]:
        actual, predicted = np.concatenate(self._pairs).T
        total = np.bincount(actual, minlength=len(self._classes))
        correct = np.bincount(actual[actual == predicted], minlength=len(self._classes))
        top1, top5 = correct.sum() / len(actual), np.concatenate(self._in_top5).mean()
        results: dict[str, float | None] = {"accuracy": top1, "top5_accuracy": top5}
        for name, hits, count in zip(self._classes, correct, total, strict=True):
            results[f"accuracy/{name}"] = hits / count if count else None
        return results

    def per_example_statistics(self) -> list[Statistic]:
        actual, predicted = np.concatenate(self._pairs).T
        by_class = Ratio(
            examples=len(actual),
            metrics={f"accuracy/{name}": [label] for label, name in enumerate(self._classes)},
            rows=np.arange(len(actual)),
            cells=actual,
            numerators=actual == predicted,
            denominators=np.ones(len(actual), bool),
        )
        top5 = Ratio.of_values("top5_accuracy", np.concatenate(self._in_top5))
        return [Ratio.of_values("accuracy", actual == predicted), top5, by_class]

    def pictures(self) -> dict[str, np.ndarray]:
        return {"confusion": draw_confusion_matrix(np.concatenate(self._pairs), self._classes)}


class CurveInputs:
    """Keeps each example's labels and binned probabilities, for a `CurveArea`."""

    def __init__(self, curve: Literal["roc", "pr"], thresholds: int = 200) -> None:
        self._curve, self._thresholds = curve, thresholds
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, positives: np.ndarray, probabilities: np.ndarray) -> None:
        self._batches.append((positives, CurveArea.find_bins(probabilities, self._thresholds)))

    def to_statistic(self, mean: str, others: Mapping[str, list[int]] | None = None) -> CurveArea:
        """`mean` names the mean over the classes."""
        positives, bins = map(np.concatenate, zip(*self._batches, strict=True))
        return CurveArea(
            examples=len(bins),
            metrics={mean: range(bins.shape[1]), **(others or {})},
            curve=self._curve,
            thresholds=self._thresholds,
            positives=positives,
            bins=bins,
        )


class PrecisionRecall(KeptScores):
    """Area under the precision-recall curve (PR-AUC), as Keras estimates it from 200 thresholds.

    `pr_auc` is the micro average. `mean_pr_auc` is the macro average of the classes that occur.
    """

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        super().reset(spec, examples)
        self._pooled = keras.metrics.AUC(curve="PR")
        count = len(spec.classes)
        self._per_class = keras.metrics.AUC(curve="PR", multi_label=True, num_labels=count)
        self._inputs = CurveInputs("pr")

    def update(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        self._inputs.add(labels >= 0.5, predictions)
        super().update(labels, predictions)
        for metric in (self._pooled, self._per_class):
            metric.update_state(labels >= 0.5, predictions)

    def result(self) -> dict[str, float | None]:
        areas: dict[str, float | None] = {}
        single_class = keras.metrics.AUC(curve="PR")
        counts = self._per_class.get_weights()
        for column, name in enumerate(self._classes):
            single_class.set_weights([table[:, column] for table in counts])
            occurs = single_class.true_positives[0] > 0
            areas[f"pr_auc/{name}"] = float(single_class.result()) if occurs else None
        defined = [area for area in areas.values() if area is not None]
        mean = float(np.mean(defined)) if defined else None
        return {"mean_pr_auc": mean, "pr_auc": float(self._pooled.result()), **areas}

    def per_example_statistics(self) -> list[Statistic]:
        names = [*(f"pr_auc/{name}" for name in self._classes), "pr_auc"]
        return [self._inputs.to_statistic("mean_pr_auc", {x: [i] for i, x in enumerate(names)})]


class RocAndRecall(HostMetric):
    """ROC-AUC and recall at 95% precision, as Keras estimates them from 200 thresholds.

    `mean_roc_auc` is the macro average of the classes that have both positive and negative
    examples, since the others have no curve. `recall_at_precision_95` pools all classes.
    """

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._roc = keras.metrics.AUC(multi_label=True, num_labels=len(spec.classes))
        self._recall = keras.metrics.RecallAtPrecision(0.95)
        self._inputs = CurveInputs("roc")

    def update(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        self._inputs.add(labels >= 0.5, predictions)
        for metric in (self._roc, self._recall):
            metric.update_state(labels >= 0.5, predictions)

    def result(self) -> dict[str, float | None]:
        # At the lowest threshold every example is predicted positive.
        defined = np.minimum(self._roc.true_positives[0], self._roc.false_positives[0]) > 0
        # Keras's mean is over all classes, with an area of 0 for those without a curve.
        mean = float(self._roc.result()) / defined.mean() if defined.any() else None
        return {"mean_roc_auc": mean, "recall_at_precision_95": float(self._recall.result())}

    def per_example_statistics(self) -> list[Statistic]:
        return [self._inputs.to_statistic("mean_roc_auc")]
