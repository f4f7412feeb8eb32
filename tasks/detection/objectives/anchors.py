"""The objective of RetinaNet, EfficientDet and any other model with `anchors`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from muster import Batch, Count, DetectionObjective, Losses, tf
from muster.tasks.common.losses import compute_rows, takes_boxes
from muster.tasks.detection import boxes, losses

if TYPE_CHECKING:
    from muster.tasks.detection.task import Detection

SETTINGS = (
    *("positive_iou", "negative_iou", "focal_alpha", "focal_gamma", "huber_delta", "box_weight"),
    *("chosen_loss", "chosen_box_loss", "object_weights"),
)
"""The task's fields that only this objective reads."""


@dataclass(frozen=True)
class AnchorObjective(DetectionObjective):
    """Matches anchors by IoU, and trains them with the task's losses.

    Attributes:
        anchors: [anchor, 4]. Only `targets` and `decode` need them.
        weigh: Gives the weight of each anchor's classification loss, from its label.
        box_loss: Gives `task.box_loss` of the target offsets, the predicted ones and the anchors.
        as_field: Gives labels the type that they have in a batch.
    """

    task: Detection
    anchors: Any
    weigh: Callable[[tf.Tensor], tf.Tensor]
    box_loss: Callable[[tf.Tensor, tf.Tensor, Any], tf.Tensor]
    as_field: Callable[[tf.Tensor], tf.Tensor]

    def targets(self, batch: Batch, *, training: bool) -> Batch:
        anchors = tf.constant(self.anchors, tf.float32)
        matches = boxes.match(anchors, batch, self.task.positive_iou, self.task.negative_iou)
        labels, deltas = boxes.assign_targets(batch, anchors, matches)
        batch = {**batch, "anchor_labels": self.as_field(labels), "anchor_boxes": deltas}
        if not takes_boxes(self.task.chosen_box_loss):
            return batch
        return {**batch, "anchors": tf.broadcast_to(anchors, tf.shape(deltas))}

    def losses(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> Losses:
        task, logits = self.task, outputs["scores"]
        labels = tf.cast(batch["anchor_labels"], tf.float32)
        one_hot = labels[..., None] == tf.range(logits.shape[-1], dtype=tf.float32)
        if task.chosen_loss == "auto":
            focal = losses.focal(one_hot, logits, task.focal_alpha, task.focal_gamma)
            class_loss = tf.reduce_sum(focal, axis=-1)
        else:
            targets = tf.cast(one_hot, tf.float32)
            class_loss = compute_rows(task.chosen_loss, targets, logits, multi_label=True)
        if task.chosen_box_loss == "auto":
            huber = losses.huber(outputs["boxes"] - batch["anchor_boxes"], task.huber_delta)
            box_loss = tf.reduce_mean(huber, axis=-1)
        else:
            box_loss = self.box_loss(batch["anchor_boxes"], outputs["boxes"], batch.get("anchors"))
        return {
            "class": tf.reduce_sum(class_loss * self.weigh(labels), axis=1),
            "box": tf.reduce_sum(box_loss * tf.cast(labels >= 0, tf.float32), axis=1),
        }

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        positives = tf.reduce_sum(tf.cast(batch["anchor_labels"] >= 0, tf.float32), axis=1)
        return dict.fromkeys(("class", "box"), Count(positives, plus=1.0))

    def loss_weights(self) -> Mapping[str, float]:
        return {"box": self.task.box_weight}

    def decode(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        anchors = tf.constant(self.anchors, tf.float32)
        return boxes.decode(outputs["boxes"], anchors), tf.sigmoid(outputs["scores"])
