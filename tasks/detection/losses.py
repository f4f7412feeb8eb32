"""Elementwise losses of a dense detector."""

from __future__ import annotations

from muster.contracts import tf


def focal(targets: tf.Tensor, logits: tf.Tensor, alpha: float, gamma: float) -> tf.Tensor:
    """Sigmoid cross-entropy, damped where the answer is already right. `targets` are booleans."""
    # With z the logit of the wrong answer, the entropy is softplus(z) and its probability
    # exp(z - softplus(z)). Unlike a power of that probability, this has a gradient at 0.
    wrong = tf.where(targets, -logits, logits)
    entropy = tf.nn.softplus(wrong)
    return tf.where(targets, alpha, 1 - alpha) * tf.exp(gamma * (wrong - entropy)) * entropy


def huber(errors: tf.Tensor, delta: float) -> tf.Tensor:
    """Quadratic up to `delta`, and linear beyond."""
    size = tf.abs(errors)
    inner = tf.minimum(size, delta)
    return inner * (size - inner / 2)
