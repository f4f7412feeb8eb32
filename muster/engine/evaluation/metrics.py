"""A task's metrics. They see batches that are gathered from all replicas, without padding."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from muster.compat.keras_internals import per_example_values
from muster.compat.tf_function import tf_function
from muster.contracts import (
    ConfigError,
    DataSpec,
    Examples,
    HostMetric,
    Metrics,
    MusterError,
    keras,
    tf,
)
from muster.contracts.errors import suggest
from muster.contracts.per_example import Ratio, Statistic
from muster.contracts.predictions import Predictions
from muster.engine.model import variables
from muster.engine.model.build import describe_wrong_type
from muster.engine.task_bundle import TaskBundle
from muster.runs.per_example import PREDICTION_KINDS

MetricValues = dict[str, float | None]

# The other columns of a row in metrics.jsonl.
TAKEN_NAMES = ("step", "split", "loss", "learning_rate", "gradient_norm", "loss_scale")


class DivergedError(MusterError):
    """A loss, a gradient or a weight is no longer a finite number."""


class Evaluation(NamedTuple):
    """The metrics of a split, and pictures and captions of some examples, by the same names."""

    metrics: MetricValues
    pictures: dict[str, np.ndarray]
    captions: dict[str, str]


def to_metric_value(value: Any) -> float | None:
    """Returns a plain float, or None for a value that is undefined or not finite."""
    number = math.nan if value is None else float(np.reshape(value, ()))
    return number if math.isfinite(number) else None


def check_monitor(monitor: str, metrics: MetricValues) -> None:
    if monitor not in metrics:
        raise ConfigError(
            f"trainer.monitor={monitor}: evaluation has no such metric."
            f"{suggest(monitor, metrics)}\n  It has: {', '.join(metrics)}"
        )


class MetricSet:
    """Keras metrics and host metrics behind one interface."""

    def __init__(self, metrics: Metrics, bundle: TaskBundle, split: str) -> None:
        self._spec, self._examples, self._prefix = bundle.spec, bundle.splits[split], bundle.prefix
        self._metrics: dict[str, HostMetric] = {}
        self._keras: dict[str, _KerasMetric] = {}
        for name, metric in metrics.items():
            if isinstance(metric, keras.metrics.Metric):
                metric = self._keras[name] = _KerasMetric(metric, name)
            if not isinstance(metric, HostMetric):
                raise ConfigError(f"The metric {name!r} is {describe_wrong_type(metric, 'metric')}")
            self._metrics[name] = metric
        self._host = [metric for name, metric in self._metrics.items() if name not in self._keras]
        self._unrestored: dict[str, np.ndarray] = {}
        self.reset()

    def __bool__(self) -> bool:
        return bool(self._metrics)

    @property
    def needs_host(self) -> bool:
        return bool(self._host)

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset(self._spec, self._examples)

    def update(self, metric_inputs: Any) -> None:
        """Takes the labels and predictions of a batch."""
        for metric in self._metrics.values():
            metric.update(*metric_inputs)

    def update_in_graph(self, metric_inputs: Any) -> Any:
        """Updates the Keras metrics within a step, and returns what `update_on_host` needs."""
        for metric in self._keras.values():
            metric.function.get_concrete_function(*metric_inputs)
        with tf.init_scope():
            self._restore_created()
        for metric in self._keras.values():
            metric.function(*metric_inputs)
        return metric_inputs if self._host else ()

    def update_on_host(self, metric_inputs: Any) -> None:
        """Updates the host metrics after that step."""
        for metric in self._host:
            metric.update(*tf.nest.map_structure(np.asarray, metric_inputs))

    def result(self) -> MetricValues:
        values: MetricValues = {}
        for name, metric in self._metrics.items():
            result = metric.result()
            for key, value in (result if isinstance(result, Mapping) else {name: result}).items():
                if key in values or key in TAKEN_NAMES:
                    raise ConfigError(f"The metric name {key!r} is taken. Choose another.")
                if (size := np.size(value)) != 1:  # type: ignore[arg-type]
                    raise ConfigError(f"The metric {key!r} gives {size} numbers, not one.")
                values[key] = to_metric_value(value)
        return {self._prefix + name: value for name, value in values.items()}

    def pictures(self) -> dict[str, np.ndarray]:
        return {k: v for metric in self._metrics.values() for k, v in metric.pictures().items()}

    def per_example_statistics(self) -> list[Statistic]:
        """The names of their metrics have no prefix."""
        return [x for metric in self._metrics.values() for x in metric.per_example_statistics()]

    def per_example_predictions(self) -> list[Predictions]:
        kept = [x for metric in self._metrics.values() for x in metric.per_example_predictions()]
        if wrong := [type(x).__name__ for x in kept if type(x) not in PREDICTION_KINDS.values()]:
            raise ConfigError(
                f"A metric's per_example_predictions returned a {wrong[0]}. It must return a list "
                f"of {', '.join(PREDICTION_KINDS)} from muster.per_example."
            )
        return kept

    def state(self) -> variables.NamedVariables:
        """Returns the variables of the Keras metrics, so that a resume continues their interval."""
        return {
            f"metric/{self._prefix}{name}/{number}": variable
            for name, metric in self._keras.items()
            for number, variable in enumerate(metric.metric.variables)
        }

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Goes back to a snapshot. Some metrics, such as F1, create variables only when traced."""
        self.reset()
        start = f"metric/{self._prefix}"
        self._unrestored = {name: array for name, array in state.items() if name.startswith(start)}
        self._restore_created()

    def _restore_created(self) -> None:
        created = {name: v for name, v in self.state().items() if name in self._unrestored}
        variables.write(created, {name: self._unrestored.pop(name) for name in created})


class _KerasMetric(HostMetric):
    def __init__(self, metric: keras.metrics.Metric, name: str) -> None:
        self.metric, self._name = metric, name
        self.function = tf_function(lambda *pair: (metric.update_state(*pair), None)[1])
        self._update_and_keep = tf_function(self._trace_update)

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self.metric.reset_state()
        self._values: dict[str, list[np.ndarray]] = defaultdict(list)

    def update(self, labels: Any, predictions: Any) -> None:
        for name, values in self._update_and_keep(labels, predictions).items():
            self._values[name].append(values.numpy())

    def _trace_update(self, labels: Any, predictions: Any) -> dict[str, tf.Tensor]:
        """Returns the per-example values, as far as there are any."""
        self.metric.update_state(labels, predictions)
        inner = [(self._name, self.metric, labels)]
        if hasattr(self.metric, "list_inner_metrics"):
            inner = self.metric.list_inner_metrics(labels)
        values = {name: per_example_values(x, own, predictions) for name, x, own in inner}
        return {name: x for name, x in values.items() if x is not None}

    def per_example_statistics(self) -> list[Statistic]:
        return [Ratio.of_values(name, np.concatenate(x)) for name, x in self._values.items()]

    def result(self) -> Any:
        return tf.nest.map_structure(np.asarray, self.metric.result())
