"""The detection task."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from muster.contracts import (
    Batch,
    ConfigError,
    Count,
    Losses,
    Metrics,
    keras,
    tf,
)
from muster.contracts.bounds import Decay, Fraction, NonNegative, Positive, PositiveInt
from muster.registry import register
from muster.tasks.detection import boxes, losses, nms, scoring
from muster.tasks.detection.base import ObjectTask, Overlap


@register.task(
    defaults={
        "model": "retinanet",
        "data": "boxes",
        "schedule": "cosine",
        "schedule.warmup_steps": 50,
        "trainer.steps": 800,
        "trainer.batch_size": 16,
        "trainer.clip_norm": 10.0,
    }
)
@dataclass(frozen=True, kw_only=True)
class Detection(ObjectTask):
    """Finds objects, and gives each a box and a class.

    Args:
        positive_iou: The overlap with an object from which an anchor is trained to find it.
        negative_iou: The overlap below which an anchor is background. Between, it is ignored.
        focal_alpha: Weight of objects in the class loss, against background.
        focal_gamma: How strongly that loss discounts easy anchors.
        huber_delta: Where the box loss turns from quadratic to linear.
        box_weight: Weight of the box loss in the total.
        nms: `hard` drops overlapping boxes, on the device. `soft` lowers their scores, on the host.
        nms_candidates: How many of each class's best boxes enter suppression. For `soft`, of all
            classes together.
        soft_nms_sigma: An overlap multiplies a score by exp(-overlap² / this).
        score_threshold: Detections must score above this. `auto` is 0.05, and 0.001 for `soft`.
    """

    scores: ClassVar[Mapping[str, Literal["max", "min"]]] = dict.fromkeys(scoring.FIGURES, "max")

    positive_iou: Overlap = 0.5
    negative_iou: Overlap = 0.5
    focal_alpha: Fraction = 0.25
    focal_gamma: NonNegative = 1.5
    huber_delta: Positive = 0.1
    box_weight: NonNegative = 50.0
    nms: Literal["hard", "soft"] = "hard"
    nms_candidates: PositiveInt = 5000
    soft_nms_sigma: Positive = 0.5
    score_threshold: Decay | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_order("negative_iou", "positive_iou")
        unused, kind = ("nms_iou", "hard") if self.nms == "soft" else ("soft_nms_sigma", "soft")
        if (value := getattr(self, unused)) != getattr(Detection, unused):
            raise ConfigError(f"task.{unused}={value}: this needs task.nms={kind}.")

    @property
    def lowest_score(self) -> float:
        if self.score_threshold == "auto":
            return 0.001 if self.nms == "soft" else 0.05
        return self.score_threshold

    def targets(self, model: keras.Model, batch: Batch, *, training: bool) -> Batch:
        anchors = _anchors(model)
        present = batch["labels"] >= 0
        matches = boxes.match(
            anchors, batch["boxes"], present, self.positive_iou, self.negative_iou
        )
        labels, codes = boxes.assigned(batch, anchors, matches)
        return {**batch, "anchor_labels": labels, "anchor_boxes": codes}

    def losses(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> Losses:
        labels = batch["anchor_labels"]
        wanted = labels[..., None] == tf.range(outputs["scores"].shape[-1])
        focal = losses.focal(wanted, outputs["scores"], self.focal_alpha, self.focal_gamma)
        huber = losses.huber(outputs["boxes"] - batch["anchor_boxes"], self.huber_delta)
        counted, positive = (tf.cast(m, tf.float32) for m in (labels != boxes.IGNORED, labels >= 0))
        return {
            "class": tf.reduce_sum(tf.reduce_sum(focal, axis=-1) * counted, axis=1),
            "box": tf.reduce_sum(tf.reduce_mean(huber, axis=-1) * positive, axis=1),
        }

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        positives = tf.reduce_sum(tf.cast(batch["anchor_labels"] >= 0, tf.float32), axis=1)
        return dict.fromkeys(("class", "box"), Count(positives, plus=1.0))

    def loss_weights(self) -> Mapping[str, float]:
        return {"box": self.box_weight}

    def metrics(self, *, training: bool) -> Metrics:
        return {} if training else {"boxes": scoring.BoxAP(self.max_detections, self.found)}

    def postprocess(
        self, model: keras.Model, batch: Batch, outputs: Mapping[str, tf.Tensor]
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        found = boxes.decode(outputs["boxes"], _anchors(model))
        found = boxes.clipped(found / tf.tile(batch["scale"], [1, 2])[:, None], batch["size"])
        scores = tf.sigmoid(outputs["scores"])
        if self.nms == "soft":
            return batch["index"], nms.best_pairs(found, scores, self.nms_candidates)
        return batch["index"], nms.suppress(
            found,
            scores,
            candidates=self.nms_candidates,
            score_threshold=self.lowest_score,
            iou_threshold=self.nms_iou,
            limit=self.max_detections,
        )

    def found(self, prediction: Mapping[str, np.ndarray]) -> scoring.Found:
        if self.nms == "hard":
            return super().found(prediction)
        return nms.soften(
            prediction,
            sigma=self.soft_nms_sigma,
            score_threshold=self.lowest_score,
            limit=self.max_detections,
        )


def _anchors(model: keras.Model) -> tf.Tensor:
    if not hasattr(model, "anchors") or hasattr(model, "box_head"):
        raise ConfigError(
            "task=detection needs a one-stage detector, such as model=retinanet: a model with "
            "`anchors`, whose outputs are `scores` and `boxes` for each of them."
        )
    return tf.constant(model.anchors, tf.float32)
