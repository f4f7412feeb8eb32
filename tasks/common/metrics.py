"""The built-in metrics that a config can add, and how a task builds the chosen ones."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Ge

from muster import (
    ConfigError,
    DataSpec,
    Examples,
    Facts,
    HostMetric,
    keras,
    per_example,
    register,
    tf,
)
from muster.bounds import Fraction, PositiveInt
from muster.tasks.common.labels.metrics import CurveInputs

Name = Annotated[str, register.choice("metric")]
Names = Name | Sequence[Name]


def as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def build(name: str) -> Any:
    """Returns a new metric. A function of labels and predictions is averaged over the examples."""
    part = register.part("metric", name)
    parameters = inspect.signature(part.target).parameters.values()
    takes_data = any(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    if takes_data and not inspect.isclass(part.target):
        return keras.metrics.MeanMetricWrapper(partial(_per_example, part), name=str(name))
    return part.function()


def _per_example(part: register.Part, labels: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    try:
        values = tf.convert_to_tensor(part.function(labels, predictions))
    except NotImplementedError:  # as NumPy raises for a traced tensor
        raise ConfigError(f"The metric {part} is traced. For NumPy, write a HostMetric.") from None
    if values.shape.rank:
        return values
    _warn_of_scalar(str(part))
    return tf.fill(tf.shape(tf.nest.flatten(predictions)[0])[:1], values)


@cache
def _warn_of_scalar(name: str) -> None:
    logging.getLogger("muster").warning(
        "The metric %s gives one number for a batch, which is right only if it is a mean. Return "
        "one for each example, or write a HostMetric.",
        name,
    )


def build_all(names: str | Sequence[str]) -> dict[str, Any]:
    return {str(name): build(name) for name in as_list(names)}


def takes_probabilities(name: str) -> bool:
    return bool(register.part("metric", name).options.get("takes_probabilities"))


def refuse_built_in(names: str | Sequence[str]) -> None:
    """For a task whose predictions are objects, which only a user's own metric can score."""
    for name in as_list(names):
        if register.part("metric", name).target.__module__ == __name__:
            raise ConfigError(
                f"task.metric={name}: this scores labels or numbers, and not objects."
            )


class _OnWholeSplit(HostMetric):
    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._is_multi_label = Facts.of(spec).labels == "multi"
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []

    def update(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        self._batches.append(self._reduce(labels, predictions))

    def _reduce(
        self, labels: np.ndarray, probabilities: np.ndarray, /
    ) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def _gather(self) -> list[np.ndarray]:
        return [np.concatenate(column) for column in zip(*self._batches, strict=True)]


@register.metric(goal="max", takes_probabilities=True)
@dataclass(kw_only=True)
class Precision(_OnWholeSplit):
    """The share of predicted positives that are right.

    Args:
        average: `macro` is the mean over the classes that occur or are predicted, `weighted`
            weights them by their examples, and `micro` pools them.
        threshold: With several labels for an example, the probability above which one is predicted.
    """

    _actual_share: ClassVar[float] = 1e-9  # of the denominator. The predicted ones are the rest.

    average: Literal["macro", "micro", "weighted"] = "macro"
    threshold: Fraction = 0.5

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        super().reset(spec, examples)
        if self.threshold != Precision.threshold and not self._is_multi_label:
            raise ConfigError("A metric's threshold is for data with several labels an example.")

    def result(self) -> float:
        return self._scores()[0]

    def _reduce(
        self, labels: np.ndarray, probabilities: np.ndarray, /
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._is_multi_label:
            return labels >= 0.5, probabilities > self.threshold
        return labels.argmax(axis=-1), probabilities.argmax(axis=-1)

    def per_example_statistics(self) -> list[per_example.Statistic]:
        if self.average == "weighted":
            return []
        actual, predicted = self._gather()
        if not self._is_multi_label:
            classes = np.arange(max(actual.max(), predicted.max()) + 1)
            actual, predicted = actual[:, None] == classes, predicted[:, None] == classes
        share = self._actual_share  # It is never 0 or 1, so every class that is seen counts.
        above, below = actual & predicted, np.where(actual, share, 0) + predicted * (1 - share)
        if self.average == "micro":
            above, below = above.sum(axis=1)[:, None], below.sum(axis=1)[:, None]
        metrics = {type(self).__name__.lower(): range(above.shape[1])}
        return [per_example.Ratio.of_tables(metrics, above, below)]

    def _scores(self) -> list[float]:
        from sklearn.metrics import precision_recall_fscore_support  # Keras has only pooled ones.

        actual, predicted = self._gather()
        seen = np.flatnonzero((actual | predicted).any(axis=0)) if self._is_multi_label else None
        options = {"labels": seen, "average": self.average, "zero_division": 0}
        return list(map(float, precision_recall_fscore_support(actual, predicted, **options)[:3]))


@register.metric(goal="max", takes_probabilities=True)
class Recall(Precision):
    """The share of actual positives that are found."""

    _actual_share = 1 - 1e-9

    def result(self) -> float:
        return self._scores()[1]


@register.metric(goal="max", takes_probabilities=True)
class F1(Precision):
    """The F1 score: the harmonic mean of each class's precision and recall."""

    _actual_share = 0.5

    def result(self) -> float:
        return self._scores()[2]


@register.metric(name="auc", goal="max", takes_probabilities=True)
@dataclass(kw_only=True)
class Auc(HostMetric):
    """The area under each class's curve against the rest, averaged over those that have a curve.

    Args:
        curve: The ROC curve, or the precision-recall curve.
        thresholds: The number of thresholds from which Keras estimates it.
    """

    curve: Literal["roc", "pr"] = "roc"
    thresholds: Annotated[int, Ge(2)] = 200

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._is_multi_label = Facts.of(spec).labels == "multi"
        self._auc = keras.metrics.AUC(self.thresholds, self.curve.upper(), multi_label=True)
        self._inputs = CurveInputs(self.curve, self.thresholds)

    def update(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        top = np.arange(labels.shape[1]) == labels.argmax(axis=1)[:, None]
        positives = labels >= 0.5 if self._is_multi_label else top
        self._auc.update_state(positives, predictions)
        self._inputs.add(positives, predictions)

    def per_example_statistics(self) -> list[per_example.Statistic]:
        return [self._inputs.to_statistic("auc")]

    def result(self) -> float | None:
        # At the lowest threshold every example is predicted positive.
        defined = self._auc.true_positives[0].numpy() > 0
        if self.curve == "roc":
            defined &= self._auc.false_positives[0].numpy() > 0
        # Keras's mean is over all classes, with an area of 0 for those without a curve.
        return float(self._auc.result()) / defined.mean() if defined.any() else None


@register.metric(goal="min", takes_probabilities=True)
@dataclass(kw_only=True)
class CalibrationError(_OnWholeSplit):
    """The expected calibration error (ECE) of the top class, or with several labels, of each.

    Args:
        bins: The number of equally wide bins of confidence.
    """

    bins: PositiveInt = 15

    def result(self) -> float:
        correct, confidence = self._gather()
        bins = np.clip(np.ceil(confidence * self.bins).astype(int) - 1, 0, self.bins - 1)
        return float(np.abs(np.bincount(bins, correct - confidence)).sum() / len(correct))

    def _reduce(
        self, labels: np.ndarray, probabilities: np.ndarray, /
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._is_multi_label:
            return np.ravel(labels >= 0.5), probabilities.ravel()
        return labels.argmax(axis=-1) == probabilities.argmax(axis=-1), probabilities.max(axis=-1)


@register.metric(goal="min")
def mae() -> keras.metrics.Metric:
    """The mean absolute error."""
    return keras.metrics.MeanAbsoluteError()


@register.metric(name="r2", goal="max")
class RSquared(_OnWholeSplit):
    """The coefficient of determination (R²), averaged over the outputs."""

    def result(self) -> float:
        from sklearn.metrics import r2_score  # Keras's sums squares in float32, and loses digits.

        return float(r2_score(*self._gather()))

    def per_example_statistics(self) -> list[per_example.Statistic]:
        labels, predictions = self._gather()
        metrics = {"r2": range(labels.shape[1])}
        return [
            per_example.RSquared(
                examples=len(labels), metrics=metrics, labels=labels, predictions=predictions
            )
        ]

    def _reduce(self, labels: np.ndarray, outputs: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]:
        return labels.reshape(len(labels), -1).astype(float), outputs.reshape(len(labels), -1)
