"""TOOD's task-aligned assignment (Feng et al., 2021), with GFL's losses (Li et al., 2020)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from muster import Batch, Count, DetectionObjective, Losses, tf
from muster.tasks.common.losses import giou
from muster.tasks.detection import boxes

DISTANCES = np.arange(-1, 15, dtype=np.float32)
"""The bins of a side's distance from a cell's centre, in strides.

The negative one lets a cell predict an object so small that it contains no centre.
"""

_IOU_POWER = 6.0
_UNFIT = -1e9


class Assignment(NamedTuple):
    """Each is [image, cell].

    Attributes:
        objects: The index of the cell's object.
        weights: Its alignment with that object, relative to the best cell's. 0 for background.
        quality: The target of its score: that weight, times the best IoU with the object.
    """

    objects: tf.Tensor
    weights: tf.Tensor
    quality: tf.Tensor


class TaskAlignedObjective(DetectionObjective):
    """Trains, for each object, the cells whose predictions already fit it best.

    Args:
        cells: [cell, 4], a square of one stride about each cell's centre.
        top_k: The most cells for one object.
        weights: Those of the losses.
    """

    def __init__(self, cells: np.ndarray, top_k: int, weights: Mapping[str, float]) -> None:
        self._centres = (cells[:, :2] + cells[:, 2:]) / 2
        self._strides = np.round(cells[:, 2:3] - cells[:, :1])
        self._top_k, self._weights = min(top_k, len(cells)), weights

    def losses(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> Losses:
        logits, sides = outputs["scores"], _split_sides(outputs["boxes"])
        predicted = self._to_boxes(sides)
        objects, weights, quality = self.assign(batch, logits, predicted)
        truth = boxes.gather_matched(batch["boxes"], objects)
        labels = boxes.gather_matched(tf.cast(batch["labels"], tf.int64), objects)
        targets = tf.one_hot(labels, logits.shape[-1]) * quality[..., None]
        entropy = tf.nn.sigmoid_cross_entropy_with_logits(targets, logits)
        distances = tf.concat([self._centres - truth[..., :2], truth[..., 2:] - self._centres], -1)
        distances = tf.clip_by_value(distances / self._strides, DISTANCES[0], DISTANCES[-1])
        shares = tf.nn.relu(1 - tf.abs(distances[..., None] - DISTANCES))  # of the two nearest bins
        distribution = -tf.reduce_sum(shares * tf.nn.log_softmax(sides), axis=[2, 3]) / 4
        return {
            "class": tf.reduce_sum(entropy * tf.square(tf.sigmoid(logits) - targets), axis=[1, 2]),
            "box": tf.reduce_sum(weights * giou(truth, predicted), axis=1),
            "distribution": tf.reduce_sum(weights * distribution, axis=1),
        }

    def assign(self, batch: Batch, logits: tf.Tensor, predicted: tf.Tensor) -> Assignment:
        """Alignment is a cell's score for the object's class, times a power of its box's IoU."""
        logits, predicted = tf.stop_gradient(logits), tf.stop_gradient(predicted)
        truth, labels = batch["boxes"][:, :, None], tf.cast(batch["labels"], tf.int64)
        ious = boxes.iou(truth, predicted[:, None])  # [image, object, cell]
        by_class = tf.transpose(tf.math.log_sigmoid(logits), [0, 2, 1])
        log_scores = tf.gather(by_class, tf.maximum(labels, 0), batch_dims=1)
        # Every object reaches at least one centre of the finest level.
        reach = tf.maximum((truth[..., 2:] - truth[..., :2]) / 2, 0.51 * self._strides.min())
        margins = reach - tf.abs((truth[..., :2] + truth[..., 2:]) / 2 - self._centres)
        is_inside = (tf.minimum(margins[..., 0], margins[..., 1]) > 0) & (labels >= 0)[..., None]
        alignment = tf.where(is_inside, log_scores + _IOU_POWER * tf.math.log(ious + 1e-9), _UNFIT)
        is_chosen = is_inside & (
            alignment >= tf.math.top_k(alignment, self._top_k).values[..., -1:]
        )
        objects = tf.argmax(tf.where(is_chosen, ious, -1.0), axis=1)
        is_chosen &= objects[:, None] == tf.range(labels.shape[1], dtype=tf.int64)[:, None]
        alignment = tf.where(is_chosen, alignment, _UNFIT)
        relative = tf.exp(alignment - tf.reduce_max(alignment, axis=2, keepdims=True))
        weights = tf.where(is_chosen, relative, 0.0)
        best_iou = tf.reduce_max(tf.where(is_chosen, ious, 0.0), axis=2, keepdims=True)
        return Assignment(objects, tf.reduce_sum(weights, 1), tf.reduce_sum(weights * best_iou, 1))

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        # The papers divide by the sum of the weights. That depends on the outputs, so the gradient
        # would vary with the number of replicas. This is about as large.
        objects = tf.reduce_sum(tf.cast(batch["labels"] >= 0, tf.float32), axis=1)
        count = Count(objects * self._top_k / 2, plus=1.0)
        return dict.fromkeys(("class", "box", "distribution"), count)

    def loss_weights(self) -> Mapping[str, float]:
        return self._weights

    def decode(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        return self._to_boxes(_split_sides(outputs["boxes"])), tf.sigmoid(outputs["scores"])

    def _to_boxes(self, sides: tf.Tensor) -> tf.Tensor:
        distances = tf.reduce_sum(tf.nn.softmax(sides) * DISTANCES, axis=-1) * self._strides
        low = self._centres - distances[..., :2]
        return tf.concat([low, tf.maximum(self._centres + distances[..., 2:], low + 1e-2)], -1)


def _split_sides(logits: tf.Tensor) -> tf.Tensor:
    return tf.reshape(logits, [-1, logits.shape[1], 4, len(DISTANCES)])
