"""Mixup and CutMix. The host draws the numbers, and the device mixes the batch."""

from __future__ import annotations

import numpy as np

from muster.contracts import tf


def draw(mixup: float, cutmix: float, rng: np.random.Generator) -> np.ndarray:
    """One example's numbers: a key to shuffle by, and those that the batch's first one supplies.

    They are the share that an image keeps, whether to cut, and where. With both kinds on, half
    of the batches get each.
    """
    cuts = bool(cutmix) and (not mixup or rng.random() < 0.5)
    alpha = cutmix if cuts else mixup
    return np.array([rng.random(), rng.beta(alpha, alpha), cuts, *rng.random(2)], np.float32)


def mix(inputs: tf.Tensor, draws: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the mixed inputs, each one's partner, and the share of itself that each keeps."""
    inputs = tf.cast(inputs, tf.float32)
    partners = tf.argsort(draws[:, 0])
    _, share, cuts, *centre = tf.unstack(draws[0])
    keep = share
    if inputs.shape.rank == 4:
        half = tf.sqrt(1 - share) / 2
        rows, columns = (
            tf.abs((tf.range(side, dtype=tf.float32) + 0.5) / side - middle) < half
            for side, middle in zip(inputs.shape[1:3], centre, strict=True)
        )
        outside = 1 - tf.cast(rows[:, None, None] & columns[:, None], tf.float32)
        keep = tf.where(cuts > 0, outside, share)
    # A patch may be cut off by the edge, so the share is what is really left.
    return keep * inputs + (1 - keep) * tf.gather(inputs, partners), partners, tf.reduce_mean(keep)
