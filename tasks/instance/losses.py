"""Mask R-CNN's five losses. Each gives an image's sum, and the number of terms in it.

Labels are classes, BACKGROUND or IGNORED.
"""

from __future__ import annotations

from muster.contracts import tf
from muster.tasks.detection.boxes import IGNORED
from muster.tasks.detection.losses import huber

Terms = tuple["tf.Tensor", "tf.Tensor"]


def objectness(logits: tf.Tensor, labels: tf.Tensor) -> Terms:
    """Whether each sampled anchor holds an object."""
    entropy = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels >= 0, tf.float32), logits)
    return _over(entropy, labels != IGNORED)


def classes(logits: tf.Tensor, labels: tf.Tensor) -> Terms:
    """Each region's class. The first logit is the background's."""
    wanted = tf.one_hot(labels + 1, logits.shape[-1])
    return _over(-tf.reduce_sum(wanted * tf.nn.log_softmax(logits), axis=-1), labels != IGNORED)


def moves(codes: tf.Tensor, wanted: tf.Tensor, labels: tf.Tensor, delta: float) -> Terms:
    """The box codes of the positives. Of codes for each class, the true class's count."""
    if codes.shape.rank == 4:
        codes = tf.reduce_sum(codes * tf.one_hot(labels, codes.shape[2])[..., None], axis=2)
    return _over(tf.reduce_mean(huber(codes - wanted, delta), axis=-1), labels >= 0)


def masks(logits: tf.Tensor, wanted: tf.Tensor, labels: tf.Tensor) -> Terms:
    """The pixels of the positives' masks."""
    entropy = tf.nn.sigmoid_cross_entropy_with_logits(wanted, logits)
    return _over(tf.reduce_mean(entropy, axis=[2, 3]), labels >= 0)


def per_image(terms: Terms, *, pooled: bool) -> tf.Tensor:
    """Values whose mean is the mean of all images' terms if `pooled`, or else each image's own.

    The counts follow from the model's outputs, so the engine cannot sum them over replicas.
    """
    sums, counts = terms
    return tf.math.divide_no_nan(sums, tf.reduce_mean(counts) if pooled else counts)


def _over(values: tf.Tensor, counted: tf.Tensor) -> Terms:
    sums = tf.reduce_sum(tf.where(counted, values, 0.0), axis=1)
    return sums, tf.reduce_sum(tf.cast(counted, tf.float32), axis=1)
