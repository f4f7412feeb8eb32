"""Looks up registered and Keras losses and metrics by name, and adapts them to the task."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from muster import ConfigError, DataSpec, Examples, Facts, HostMetric, keras, register, suggest, tf
from muster.per_example import Predictions, Statistic
from muster.tasks.common import losses as losses  # It registers the built-in ones.
from muster.tasks.common import metrics
from muster.tasks.common.keras_internals import unreduced_loss

_KERAS_UTILITIES = {"get", "serialize", "deserialize", "Loss", "Metric", "Reduction"}


def find_loss(name: str) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Returns a function of labels and outputs whose result keeps at least the batch axis."""
    target = _find("loss", name, keras.losses)
    is_class = inspect.isclass(getattr(target, "func", target))
    loss: Any = target() if is_class else target
    is_keras = isinstance(loss, keras.losses.Loss) or not _is_registered("loss", name)
    return partial(unreduced_loss, loss) if is_keras else loss


def find_metric(name: str, *, training: bool, gives_probabilities: bool) -> Any:
    """Returns a new instance of the metric, or None if it is only for evaluation."""
    from muster.tasks.supervised.keras_metrics import KerasMetrics

    if _is_registered("metric", name):
        metric = metrics.build(name)
    elif name in ("accuracy", "acc"):
        metric = name  # Keras picks the kind of accuracy by the shapes.
    else:
        metric = _find("metric", name, keras.metrics)
        metric = metric() if inspect.isclass(metric) else metric
    if not isinstance(metric, HostMetric):
        return KerasMetrics([metric], name=str(name))
    if not metrics.takes_probabilities(name):
        is_built_in = type(metric).__module__ == metrics.__name__
        return None if training and is_built_in else Unweighted(metric)
    return None if training else WithProbabilities(metric, gives_probabilities)


def _is_registered(kind: str, name: str) -> bool:
    return isinstance(name, register.Part) or name in register.names(kind)


def _find(kind: str, name: str, module: Any) -> Any:
    if _is_registered(kind, name):
        return register.lookup(kind, name)
    public = (n for n in dir(module) if n[0] != "_" and n not in _KERAS_UTILITIES)
    if name not in (choices := [n for n in public if callable(getattr(module, n))]):
        raise ConfigError(
            f"task.{kind}={name}: neither Muster nor Keras has such a {kind}."
            f"{suggest(name, [*register.names(kind), *choices])}"
        )
    return getattr(module, name)


@dataclass
class Unweighted(HostMetric):
    """Passes only the labels to a user's host metric, without the sample weights."""

    metric: HostMetric

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self.metric.reset(spec, examples)

    def update(self, labels: Mapping[str, Any], predictions: Any) -> None:
        self.metric.update(labels["labels"], predictions)

    def result(self) -> Any:
        return self.metric.result()

    def per_example_statistics(self) -> Sequence[Statistic]:
        return self.metric.per_example_statistics()

    def per_example_predictions(self) -> Sequence[Predictions]:
        return self.metric.per_example_predictions()


@dataclass
class WithProbabilities(Unweighted):
    """Gives a host metric one-hot labels and class probabilities, as a classifier's task does."""

    are_probabilities: bool

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        if not spec.classes:
            raise ConfigError("task.metric: this metric needs classes, and the data has none.")
        self._is_multi_label = Facts.of(spec).labels == "multi"
        super().reset(spec, examples)

    def update(self, labels: Mapping[str, Any], predictions: Any) -> None:
        actual, scores = labels["labels"], predictions.reshape(-1, predictions.shape[-1])
        if not self.are_probabilities:
            has_sigmoids = self._is_multi_label or scores.shape[1] == 1
            scores = np.asarray(tf.sigmoid(scores) if has_sigmoids else tf.nn.softmax(scores))
        scores = np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores
        if actual.size != scores.size:
            actual = actual.reshape(-1, 1) == np.arange(scores.shape[1])
        actual = actual.reshape(scores.shape).astype(np.float32)
        labelled = actual.any(axis=1) | self._is_multi_label  # An ignored label is no class.
        self.metric.update(actual[labelled], scores[labelled])
