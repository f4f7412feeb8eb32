"""Label encoding, cross-entropy losses per example, and checks of the outputs that they take."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from muster import Batch, ConfigError, DataError, DataSpec, Facts, suggest, tf, truncate_list
from muster.bounds import NonNegative
from muster.tasks.common.keras_internals import is_softmax_or_sigmoid
from muster.tasks.common.losses import compute

ClassWeights = dict[str, NonNegative] | Literal["balanced", "sqrt_balanced"] | None
BY_COUNTS = ("balanced", "sqrt_balanced")


def label_vector(label: Any, classes: int) -> np.ndarray:
    """Converts one label on the host. It validates it too, since users write data sources."""
    array = np.asarray(label)
    if array.shape == () and array.dtype.kind in "iu" and 0 <= (index := int(array)) < classes:
        one_hot = np.zeros(classes, np.float32)
        one_hot[index] = 1
        return one_hot
    if array.shape == (classes,) and array.dtype.kind in "biuf" and (abs(array - 0.5) <= 0.5).all():
        return array.astype(np.float32)
    raise DataError(
        f"The label {label!r} is neither an index from 0 to {classes - 1}, nor {classes} "
        "values from 0 to 1."
    )


def label_vectors(labels: tf.Tensor, classes: int) -> tf.Tensor:
    """Converts a batch of class indices or vectors in the graph."""
    return tf.one_hot(labels, classes) if labels.shape.rank == 1 else tf.cast(labels, tf.float32)


def softmax_cross_entropy(
    labels: tf.Tensor, logits: tf.Tensor, smoothing: float = 0.0, weights: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns the loss for labels that sum to 1, times the label's class weight."""
    classes = logits.shape[-1]
    targets = label_vectors(labels, classes)
    smoothed = targets * (1 - smoothing) + smoothing / classes
    loss = -tf.reduce_sum(smoothed * tf.nn.log_softmax(logits), axis=-1)
    return loss if weights is None else loss * tf.reduce_sum(targets * weights, axis=-1)


def sigmoid_cross_entropy(
    labels: tf.Tensor, logits: tf.Tensor, smoothing: float = 0.0, weights: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns the multi-label (binary) loss, as a weighted sum over the classes."""
    targets = label_vectors(labels, logits.shape[-1]) * (1 - smoothing) + smoothing / 2
    loss = tf.nn.sigmoid_cross_entropy_with_logits(targets, logits)
    return tf.reduce_sum(loss if weights is None else loss * weights, axis=-1)


def are_probabilities(outputs: tf.Tensor) -> bool:
    """Returns whether a Keras model's eager outputs came from a softmax or a sigmoid."""
    sums_to_one = outputs.shape[-1] > 1 and abs(tf.reduce_sum(outputs, -1) - 1).numpy().max() < 1e-4
    return is_softmax_or_sigmoid(outputs) or bool(sums_to_one and tf.reduce_min(outputs) >= 0)


def split_auxiliary(outputs: Any) -> tuple[Any, Any]:
    """Returns the model's main output, and that of its auxiliary head or None."""
    if not isinstance(outputs, Mapping) or "auxiliary" not in outputs:
        return outputs, None
    if len(outputs) != 2:
        raise ConfigError("Beside `auxiliary`, the model must have exactly one other output.")
    (main,) = outputs.keys() - {"auxiliary"}
    return outputs[main], outputs["auxiliary"]


def chosen_loss(
    name: str,
    labels: tf.Tensor,
    logits: tf.Tensor,
    smoothing: float,
    weights: tf.Tensor | None = None,
    *,
    multi_label: bool = False,
) -> tf.Tensor:
    """Returns `task.loss` for each example. Any loss gets smoothed labels, and class weights."""
    if name == "auto":
        default = sigmoid_cross_entropy if multi_label else softmax_cross_entropy
        return default(labels, logits, smoothing, weights)
    targets = label_vectors(labels, logits.shape[-1])
    smoothed = targets * (1 - smoothing) + smoothing / (2 if multi_label else logits.shape[-1])
    loss = compute(name, smoothed, logits, multi_label=multi_label)
    if weights is not None and multi_label:
        raise ConfigError(
            "task.class_weights: with several labels an example, keep task.loss=auto."
        )
    return loss if weights is None else loss * tf.reduce_sum(targets * weights, axis=-1)


def mixed_loss(batch: Batch, loss: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Returns a loss of the labels, which after Mixup or CutMix is a blend of both examples'."""
    if "other" not in batch:
        return loss(batch["label"])
    return batch["share"] * loss(batch["label"]) + (1 - batch["share"]) * loss(batch["other"])


def weights_by_class(setting: ClassWeights, spec: DataSpec) -> list[float] | None:
    """Returns the weights that `task.class_weights` gives to the classes, in order."""
    if isinstance(setting, str):
        counts = np.maximum(np.asarray(Facts.of(spec).class_counts), 1)
        if setting == "balanced":
            return list((counts.mean() / counts).tolist())
        return list((counts.sum() / np.sqrt(counts).sum() / np.sqrt(counts)).tolist())
    for name in setting or ():
        if name not in spec.classes:
            raise ConfigError(
                f"task.class_weights: there is no class {name!r}.{suggest(name, spec.classes)}"
                f"\n  Classes: {truncate_list(spec.classes, 20)}"
            )
    return None if setting is None else [setting.get(name, 1.0) for name in spec.classes]
