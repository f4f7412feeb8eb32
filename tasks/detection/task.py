"""The detection task."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Gt, Le

from muster.contracts import (
    Batch,
    ConfigError,
    Count,
    DataError,
    DataSpec,
    Example,
    Examples,
    Losses,
    Metrics,
    Task,
    keras,
    tf,
)
from muster.contracts.bounds import Decay, Fraction, NonNegative, Positive, PositiveInt
from muster.registry import register
from muster.tasks.detection import boxes, losses, nms, pictures, scoring
from muster.tasks.detection.examples import Truth, on_canvas

log = logging.getLogger("muster")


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
class Detection(Task):
    """Finds objects, and gives each a box and a class.

    Args:
        flip: Mirror half of the training images. `auto` does, except for the digit scenes.
        scale_jitter: Range of the random zoom in training.
        positive_iou: The overlap with an object from which an anchor is trained to find it.
        negative_iou: The overlap below which an anchor is background. Between, it is ignored.
        focal_alpha: Weight of objects in the class loss, against background.
        focal_gamma: How strongly that loss discounts easy anchors.
        huber_delta: Where the box loss turns from quadratic to linear.
        box_weight: Weight of the box loss in the total.
        nms_candidates: How many of each class's best boxes enter suppression.
        score_threshold: Detections must score above this.
        nms_iou: A box that overlaps a better one of its class by more is dropped.
        max_detections: The most detections in one image.
    """

    scores: ClassVar[Mapping[str, Literal["max", "min"]]] = dict.fromkeys(scoring.FIGURES, "max")

    flip: bool | Literal["auto"] = "auto"
    scale_jitter: tuple[Positive, Positive] = (0.8, 1.25)
    positive_iou: Annotated[float, Gt(0), Le(1)] = 0.5
    negative_iou: Annotated[float, Gt(0), Le(1)] = 0.5
    focal_alpha: Fraction = 0.25
    focal_gamma: NonNegative = 1.5
    huber_delta: Positive = 0.1
    box_weight: NonNegative = 50.0
    nms_candidates: PositiveInt = 5000
    score_threshold: Decay = 0.05
    nms_iou: Fraction = 0.5
    max_detections: PositiveInt = 100

    def __post_init__(self) -> None:
        if self.negative_iou > self.positive_iou:
            raise ConfigError(
                f"task.positive_iou={self.positive_iou} is below task.negative_iou="
                f"{self.negative_iou}. Lower that too."
            )
        if self.scale_jitter[0] > self.scale_jitter[1]:
            raise ConfigError(
                f"task.scale_jitter={list(self.scale_jitter)}: put the smaller first."
            )

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        if len(spec.input_shape) != 3 or spec.input_shape[2] != 3 or not spec.classes:
            raise DataError(f"Detection needs classes and a shape (height, width, 3), not {spec}.")
        most = spec.facts.get("max_objects") or max(
            _most_objects(name, examples, len(spec.classes)) for name, examples in splits.items()
        )
        if most > self.max_detections:
            log.warning(
                "An image has %d objects, but task.max_detections=%d, so recall cannot reach 1. "
                "Training and the ground truth keep all of them.",
                most,
                self.max_detections,
            )
        return dataclasses.replace(spec, facts={**spec.facts, "max_objects": most})

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        flip = spec.facts.get("mirrors", True) if self.flip == "auto" else self.flip
        canvas, slots = spec.input_shape[:2], max(spec.facts["max_objects"], 1)
        return on_canvas(example, canvas, slots, rng, self.scale_jitter, flip)

    def targets(self, model: keras.Model, batch: Batch, *, training: bool) -> Batch:
        anchors = _anchors(model)
        present = batch["labels"] >= 0
        matches = boxes.match(
            anchors, batch["boxes"], present, self.positive_iou, self.negative_iou
        )
        positive, objects = matches >= 0, tf.maximum(matches, 0)
        codes = boxes.encode(tf.gather(batch["boxes"], objects, batch_dims=1), anchors)
        labels = tf.gather(batch["labels"], objects, batch_dims=1)
        return {
            **batch,
            "anchor_labels": tf.where(positive, labels, matches),
            "anchor_boxes": tf.where(positive[..., None], codes, 0.0),
        }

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
        return {} if training else {"boxes": scoring.BoxAP(self.max_detections)}

    def postprocess(
        self, model: keras.Model, batch: Batch, outputs: Mapping[str, tf.Tensor]
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        scale, size = (tf.tile(batch[name], [1, 2])[:, None] for name in ("scale", "size"))
        found = boxes.decode(outputs["boxes"], _anchors(model)) / scale
        return batch["index"], nms.suppress(
            tf.minimum(tf.nn.relu(found), size),
            tf.sigmoid(outputs["scores"]),
            candidates=self.nms_candidates,
            score_threshold=self.score_threshold,
            iou_threshold=self.nms_iou,
            limit=self.max_detections,
        )

    def picture(self, example: Example, prediction: Any, spec: DataSpec) -> np.ndarray:
        return pictures.side_by_side(example, prediction, spec.classes)


def _anchors(model: keras.Model) -> tf.Tensor:
    if not hasattr(model, "anchors"):
        raise ConfigError(
            "task=detection needs a detector, such as model=retinanet: a model with `anchors`, "
            "whose outputs are `scores` and `boxes` for each of them."
        )
    return tf.constant(model.anchors, tf.float32)


def _most_objects(split: str, examples: Examples, classes: int) -> int:
    """Also checks the examples of a user's own source, which no reader has."""
    most = 0
    for index in range(len(examples)):
        truth = Truth.of(examples[index])
        if ((truth.labels < 0) | (truth.labels >= classes)).any():
            raise DataError(f"{split} example {index}: labels must run from 0 to {classes - 1}.")
        if not (np.isfinite(truth.boxes).all() and (truth.boxes[:, 2:] > truth.boxes[:, :2]).all()):
            raise DataError(f"{split} example {index}: a box is not (ymin, xmin, ymax, xmax).")
        most = max(most, int((~truth.crowd).sum()))
    return most
