"""Turns class probabilities into predictions that carry the data set's class names."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from muster import (
    DataSpec,
    Example,
    Facts,
    Outputs,
    Serving,
    Tensors,
    max_difference,
    tf,
    to_json_value,
)

THRESHOLD = 0.5
"""The probability from which a multi-label prediction includes a class."""


class LabelServing(Serving):
    """Serves a task whose `postprocess` returns a probability for each class."""

    takes_thresholds: ClassVar[bool] = True

    def outputs(self, predictions: Any) -> Tensors:
        outputs, facts = {"probabilities": predictions}, Facts.of(self.spec)
        if facts.labels == "multi" or facts.thresholds:
            labels = tf.where(predictions >= self._thresholds, tf.range(len(self.spec.classes)), -1)
            outputs["classes"] = label_tensors(labels, self.spec)["class"]
        if facts.labels == "multi":
            return outputs
        labels = tf.argmax(predictions, axis=-1, output_type=tf.int32)
        outputs["score"] = tf.reduce_max(predictions, axis=-1)
        return outputs | label_tensors(labels, self.spec)

    def restore_predictions(self, outputs: Outputs) -> Any:
        return outputs["probabilities"]

    @property
    def _thresholds(self) -> np.ndarray:
        return np.array(Facts.of(self.spec).thresholds or THRESHOLD, np.float32)

    def describe(self, example: Example, outputs: Outputs) -> dict[str, Any]:
        order = np.argsort(-outputs["probabilities"], kind="stable")
        names = [self.spec.classes[label] for label in order]
        scores = to_json_value(outputs["probabilities"][order])
        ranked = {"probabilities": dict(zip(names, scores, strict=True))}
        keys = (key for key in ("class", "class_id", "score") if key in outputs)
        line = {key: to_json_value(outputs[key]) for key in keys}
        if "classes" in outputs:
            line["classes"] = [name for name in to_json_value(outputs["classes"][order]) if name]
        return line | ranked

    def difference(self, expected: Outputs, actual: Outputs) -> float | None:
        """Compares the class names too, unless a rounding error could have changed the class."""
        probabilities = expected["probabilities"]
        gap = max_difference(probabilities, actual["probabilities"])
        top_two = np.sort(probabilities)[-2:]
        margins = {"classes": probabilities - self._thresholds, "class": np.diff(top_two)}
        is_close = any((np.abs(x) <= 2 * gap).any() for k, x in margins.items() if k in expected)
        return gap if is_close else super().difference(expected, actual)


def to_probabilities(outputs: Any, classes: int, are_probabilities: bool) -> tf.Tensor | None:
    """Returns a probability for each class, or None if a model's outputs are no classifier's."""
    if tf.nest.is_nested(outputs) or outputs.shape.rank != 2:
        return None
    if outputs.shape[1] == classes > 1:
        return outputs if are_probabilities else tf.nn.softmax(outputs)
    is_binary = (outputs.shape[1], classes) == (1, 2) and are_probabilities
    return tf.concat([1 - outputs, outputs], axis=1) if is_binary else None


def label_tensors(labels: tf.Tensor, spec: DataSpec) -> dict[str, tf.Tensor]:
    """Returns the tensors `label`, `class` and, if the data has ids, `class_id`. -1 is padding."""
    outputs = {"label": labels, "class": tf.gather(["", *spec.classes], labels + 1)}
    if spec.class_ids:
        outputs["class_id"] = tf.gather(tf.constant([-1, *spec.class_ids], tf.int64), labels + 1)
    return outputs
