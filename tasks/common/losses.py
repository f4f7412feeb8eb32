"""The built-in losses, and how a task applies the one that its config has chosen.

A loss takes labels and outputs of one shape, and reduces their last axis, or all but the first.
"""

from __future__ import annotations

import math
from typing import Annotated, Literal

from muster import ConfigError, keras, register, tf
from muster.bounds import Fraction, NonNegative, Positive
from muster.tasks.common.keras_internals import unreduced_loss

Name = Literal["auto"] | Annotated[str, register.choice("loss")]
MultiLabel = bool | Literal["auto"]

_EPSILON = 1e-7


def compute(
    name: str, labels: tf.Tensor, outputs: tf.Tensor, *, multi_label: bool = False
) -> tf.Tensor:
    """Returns a chosen loss for each row of `outputs` (all axes but the last), or for each example.

    A loss with the setting `multi_label=auto` is told whether the outputs are for a sigmoid.
    """
    part = register.part("loss", name)
    told = {"multi_label": multi_label} if part.settings.get("multi_label") == "auto" else {}
    function = part.function
    if isinstance(part.target, type):
        loss = function(**told)
        is_keras = isinstance(loss, keras.losses.Loss)
        values = unreduced_loss(loss, labels, outputs) if is_keras else loss(labels, outputs)
    else:
        values = function(labels, outputs, **told)
    if values.shape.rank == outputs.shape.rank:
        values = tf.reduce_sum(values, axis=-1)
    if not any(values.shape.is_compatible_with(x) for x in (outputs.shape[:-1], outputs.shape[:1])):
        raise ConfigError(
            f"The loss {name} gives the shape {values.shape} for outputs of {outputs.shape}. It "
            "must reduce only their last axis, or all but the first."
        )
    return values


def compute_rows(
    name: str, labels: tf.Tensor, outputs: tf.Tensor, *, multi_label: bool = False
) -> tf.Tensor:
    """Returns a chosen loss for each anchor or RoI of [image, row, ...], taken as an example."""
    flat = (tf.reshape(x, [-1, *x.shape[2:]]) for x in (labels, outputs))
    values = compute(name, *flat, multi_label=multi_label)
    return tf.reduce_mean(
        tf.reshape(values, [-1, outputs.shape[1], math.prod(values.shape[1:])]), -1
    )


def sum_where(valid: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Sums the result of `compute` over each example's valid rows. `valid` may hold weights."""
    weights, rows = tf.cast(valid, tf.float32), list(range(1, valid.shape.rank))
    if values.shape.rank == 1:  # It is the example's mean already.
        return values * tf.reduce_sum(weights, rows)
    return tf.reduce_sum(tf.where(weights > 0, values, 0.0) * weights, rows)


def takes_boxes(name: str) -> bool:
    return name != "auto" and bool(register.part("loss", name).options.get("takes_boxes"))


def refuse_box_loss(key: str, name: str) -> None:
    if takes_boxes(name):
        raise ConfigError(f"task.{key}={name}: this loss is for boxes, as in task.box_loss.")


@register.loss
def cross_entropy(
    labels: tf.Tensor, logits: tf.Tensor, *, multi_label: MultiLabel = "auto"
) -> tf.Tensor:
    """Cross-entropy on logits, for class indices, one-hot labels or soft labels.

    Args:
        multi_label: Whether each class has a sigmoid of its own, and not all one softmax. `auto`
            follows the task and its data.
    """
    if multi_label is True:
        losses = tf.nn.sigmoid_cross_entropy_with_logits(_to_vectors(labels, logits), logits)
        return tf.reduce_sum(losses, axis=-1)
    if labels.shape == logits.shape:
        return tf.nn.softmax_cross_entropy_with_logits(tf.cast(labels, tf.float32), logits)
    indices = tf.cast(tf.reshape(labels, tf.shape(logits)[:-1]), tf.int32)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(indices, logits)


@register.loss
def focal(
    labels: tf.Tensor,
    logits: tf.Tensor,
    /,
    *,
    gamma: NonNegative = 2.0,
    alpha: Fraction | None = None,
    multi_label: MultiLabel = "auto",
) -> tf.Tensor:
    """The focal loss: cross-entropy that is down-weighted where the prediction is already good.

    Args:
        gamma: The exponent of the down-weighting. 0 gives cross-entropy.
        alpha: With sigmoids, the weight of positives, while negatives get 1 - alpha. With a
            softmax it scales the whole loss. Null weights nothing.
        multi_label: As for `cross_entropy`.
    """
    # Keras's focal losses take pow(1 - p, gamma), whose gradient at p = 1 is NaN below gamma = 1.
    targets = _to_vectors(labels, logits)
    if multi_label is not True:
        log_p = tf.nn.log_softmax(logits)
        easing = tf.maximum(-tf.math.expm1(log_p), _EPSILON) ** gamma
        return -(1 if alpha is None else alpha) * tf.reduce_sum(targets * easing * log_p, axis=-1)
    log_p, log_q = tf.math.log_sigmoid(logits), tf.math.log_sigmoid(-logits)
    positive, negative = (1, 1) if alpha is None else (alpha, 1 - alpha)
    hits, misses = tf.exp(gamma * log_q) * log_p, tf.exp(gamma * log_p) * log_q
    return -tf.reduce_sum(positive * targets * hits + negative * (1 - targets) * misses, axis=-1)


@register.loss
def dice(
    labels: tf.Tensor,
    logits: tf.Tensor,
    /,
    *,
    smooth: Positive = 1.0,
    per_class: bool = False,
    multi_label: MultiLabel = "auto",
) -> tf.Tensor:
    """The soft Dice loss, over all classes and pixels of an example. It takes logits.

    Args:
        smooth: Is added to the numerator and the denominator.
        per_class: Average the losses of the classes that an example has, so that small ones count.
        multi_label: As for `cross_entropy`.
    """
    targets, axes = _to_vectors(labels, logits), list(range(1, logits.shape.rank))
    if multi_label is True:
        probabilities = tf.sigmoid(logits)
    else:  # A pixel without a label counts for nothing.
        probabilities = tf.nn.softmax(logits) * tf.reduce_sum(targets, axis=-1, keepdims=True)
    axes = axes[:-1] if per_class else axes
    overlap = 2 * tf.reduce_sum(targets * probabilities, axes)
    losses = 1 - (overlap + smooth) / (tf.reduce_sum(targets + probabilities, axes) + smooth)
    if not per_class:
        return losses
    present = tf.cast(tf.reduce_sum(targets, axes) > 0, losses.dtype)
    return tf.reduce_sum(losses * present, -1) / tf.maximum(tf.reduce_sum(present, -1), 1)


@register.loss
def l1(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """The mean absolute error."""
    return unreduced_loss(keras.losses.MeanAbsoluteError(), labels, outputs)


@register.loss
def mse(labels: tf.Tensor, outputs: tf.Tensor, /) -> tf.Tensor:
    """The mean squared error."""
    return unreduced_loss(keras.losses.MeanSquaredError(), labels, outputs)


@register.loss
def huber(labels: tf.Tensor, outputs: tf.Tensor, /, *, delta: Positive = 1.0) -> tf.Tensor:
    """The Huber loss (smooth L1), which is quadratic for small errors and linear for large ones.

    Args:
        delta: The error at which it turns linear.
    """
    return unreduced_loss(keras.losses.Huber(delta), labels, outputs)


@register.loss(takes_boxes=True)
def iou(labels: tf.Tensor, boxes: tf.Tensor, /) -> tf.Tensor:
    """1 minus the intersection over union (IoU) of two boxes."""
    return 1 - _overlap(labels, boxes)[0]


@register.loss(takes_boxes=True)
def giou(labels: tf.Tensor, boxes: tf.Tensor, /) -> tf.Tensor:
    """Generalized IoU, which also penalises the empty part of the box around both."""
    ratio, union, hull = _overlap(labels, boxes)
    area = hull[..., 0] * hull[..., 1]
    return 1 - ratio + (area - union) / (area + _EPSILON)


@register.loss(takes_boxes=True)
def diou(labels: tf.Tensor, boxes: tf.Tensor, /) -> tf.Tensor:
    """Distance IoU, which also penalises the distance between the boxes' centres."""
    ratio, _, hull = _overlap(labels, boxes)
    offset = (labels[..., :2] + labels[..., 2:] - boxes[..., :2] - boxes[..., 2:]) / 2
    squares = [tf.reduce_sum(tf.square(x), axis=-1) for x in (offset, hull)]
    return 1 - ratio + squares[0] / (squares[1] + _EPSILON)


@register.loss(takes_boxes=True)
def ciou(labels: tf.Tensor, boxes: tf.Tensor, /) -> tf.Tensor:
    """Complete IoU: distance IoU, with a penalty for a different aspect ratio."""
    sides = [x[..., 2:] - x[..., :2] for x in (labels, boxes)]
    angles = [tf.atan(side[..., 1] / (side[..., 0] + _EPSILON)) for side in sides]
    mismatch = 4 / math.pi**2 * tf.square(angles[0] - angles[1])
    weight = tf.stop_gradient(mismatch / (iou(labels, boxes) + mismatch + _EPSILON))
    return diou(labels, boxes) + weight * mismatch


def _overlap(first: tf.Tensor, second: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the IoU, the union's area, and the height and width of the box around both."""
    (low, high), (other_low, other_high) = (tf.split(x, 2, axis=-1) for x in (first, second))
    common = tf.nn.relu(tf.minimum(high, other_high) - tf.maximum(low, other_low))
    both, one, other = (x[..., 0] * x[..., 1] for x in (common, high - low, other_high - other_low))
    union = one + other - both
    return (
        both / (union + _EPSILON),
        union,
        tf.maximum(high, other_high) - tf.minimum(low, other_low),
    )


def _to_vectors(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    if labels.shape == logits.shape or logits.shape[-1] == 1:
        return tf.cast(tf.reshape(labels, tf.shape(logits)), tf.float32)
    return tf.one_hot(
        tf.cast(tf.reshape(labels, tf.shape(logits)[:-1]), tf.int32), logits.shape[-1]
    )
