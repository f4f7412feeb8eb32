"""The figures of multi-label video that image classification does not report."""

from __future__ import annotations

import numpy as np

from muster.contracts import DataSpec, Examples, HostMetric, keras


class RocAndRecall(HostMetric):
    """As Keras estimates them from 200 thresholds.

    `mean_roc_auc` averages the classes that are both present and absent somewhere, since
    no other has a curve. `recall_at_precision_95` pools all classes.
    """

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._roc = keras.metrics.AUC(multi_label=True, num_labels=len(spec.classes))
        self._recall = keras.metrics.RecallAtPrecision(0.95)

    def update(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        for metric in (self._roc, self._recall):
            metric.update_state(labels >= 0.5, predictions)

    def result(self) -> dict[str, float | None]:
        # At the lowest threshold every video counts as predicted.
        defined = np.minimum(self._roc.true_positives[0], self._roc.false_positives[0]) > 0
        # Keras's mean is over all classes, with an area of 0 for those without a curve.
        mean = float(self._roc.result()) / defined.mean() if defined.any() else None
        return {"mean_roc_auc": mean, "recall_at_precision_95": float(self._recall.result())}
