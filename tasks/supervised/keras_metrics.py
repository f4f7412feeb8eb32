"""Wraps whatever `compile` takes as metrics. Importing this loads TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tf_keras

from muster.tasks.common.keras_internals import metrics_container


class KerasMetrics(tf_keras.metrics.Metric):  # type: ignore[misc]
    """Names, objects or functions, also per output, as one metric that updates within a step."""

    def __init__(
        self, metrics: Any, weighted: Any = None, output_names: Any = None, name: str | None = None
    ) -> None:
        def clone(metric: Any) -> Any:  # Training and evaluation must not share their state.
            is_object = isinstance(metric, tf_keras.metrics.Metric)
            return type(metric).from_config(metric.get_config()) if is_object else metric

        super().__init__()
        metrics, weighted = tf.nest.map_structure(clone, (metrics, weighted))
        self._logged_name = name
        self._container = metrics_container(metrics, weighted, output_names)

    @property
    def variables(self) -> list[tf.Variable]:
        return [variable for metric in self._container.metrics for variable in metric.variables]

    def reset_state(self) -> None:
        for metric in self._container.metrics:
            metric.reset_state()

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def update_state(self, labels: Mapping[str, Any], predictions: Any) -> None:
        self._container.update_state(labels["labels"], predictions, labels.get("weights"))

    def list_inner_metrics(self, labels: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
        """Returns the name, the object and the labels of each, for the per-example results."""
        metrics = self._container.metrics
        return [(self._logged_name or x.name, x, labels["labels"]) for x in metrics]

    def result(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for metric in self._container.metrics:
            value, name = metric.result(), self._logged_name or metric.name
            results |= value if isinstance(value, dict) else {name: value}
        return results
