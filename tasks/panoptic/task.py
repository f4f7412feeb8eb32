"""The panoptic segmentation task."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image

from muster import (
    Batch,
    ConfigError,
    Count,
    DataSpec,
    Example,
    Losses,
    Metrics,
    Task,
    keras,
    register,
    tf,
)
from muster.bounds import Decay, Fraction, Natural, NonNegative
from muster.data.structures.masks import SEMANTIC_OFFSET, VOID, stuff_classes, thing_classes
from muster.models.detection.two_stage import TwoStageModel
from muster.tasks.common import losses as chosen
from muster.tasks.common.label_maps import upsample
from muster.tasks.detection import visualization
from muster.tasks.detection.base import task_defaults
from muster.tasks.detection.metrics import Detections
from muster.tasks.detection.preprocessing import ResizeAndPad
from muster.tasks.instance.masks import get_rles
from muster.tasks.instance.task import Instance
from muster.tasks.panoptic import segments
from muster.tasks.panoptic.metrics import PQ_METRICS, PanopticMetrics

PAD_LABEL = -1  # the semantic label of the input's padding
AUTO_STUFF_AREA = 4096 / (640 * 480)  # as a fraction of the image


@register.task(defaults=task_defaults("panoptic_fpn", "segments", steps=1000, batch_size=8))
@dataclass(frozen=True, kw_only=True)
class Panoptic(Instance):
    """Panoptic segmentation with Panoptic FPN, scored by panoptic quality (PQ).

    Args:
        masks: Must be true, since the panoptic map is built from the instance masks.
        instance_weight: Weight of the sum of Mask R-CNN's five losses.
        semantic_weight: Weight of the semantic segmentation loss.
        semantic_loss: That loss. `auto` is the per-pixel cross-entropy.
        train_mean_iou: Also log the mean IoU of the training batches.
        merge_score: Instances must score above this to enter the panoptic map.
        merge_overlap: An instance is dropped if better ones cover more than this fraction of it.
        stuff_area: A stuff segment's minimum area, in pixels of the original image. `auto` is
            4096 pixels per 640x480 of the image.
    """

    scores: ClassVar[Mapping[str, Literal["max", "min"]]] = dict.fromkeys(
        (*PQ_METRICS, "mean_iou", *Instance.scores), "max"
    )
    takes_stuff: ClassVar[bool] = True
    known: ClassVar[DataSpec]  # `for_model` sets it on a copy of the task.

    instance_weight: NonNegative = 1.0
    semantic_weight: NonNegative = 0.5
    chosen_semantic_loss: chosen.Name = field(default="auto", metadata={"key": "semantic_loss"})
    train_mean_iou: bool = False
    merge_score: Decay = 0.5
    merge_overlap: Fraction = 0.5
    stuff_area: Natural | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.masks:
            raise ConfigError("task.masks=false: task=panoptic needs masks. Use task=instance.")
        chosen.refuse_box_loss("semantic_loss", self.chosen_semantic_loss)
        self._check_order("score_threshold", "merge_score")

    def for_model(self, model: keras.Model, spec: DataSpec, sample: Batch) -> Task:
        if not hasattr(model, "dense") or "semantic" not in model.dense.output:
            raise ConfigError("task=panoptic needs a semantic head, as model=panoptic_fpn has.")
        return self._with_class_weights(spec).knowing(spec)

    def placed(self, example: Example, spec: DataSpec, place: ResizeAndPad) -> Example:
        things = len(thing_classes(spec))
        labels = Image.fromarray(segments.ground_truth_map(example, things).semantic(things))
        semantic = place.apply_to_image(labels, Image.Resampling.NEAREST, PAD_LABEL)
        if self._is_built_in:
            semantic = semantic.astype(np.int16)
        return {**super().placed(example, spec, place), "semantic": semantic}

    def forward(self, model: TwoStageModel, batch: Batch, *, training: bool) -> dict[str, Any]:
        outputs = super().forward(model, batch, training=training)
        return outputs | {"semantic": upsample(outputs["semantic"], batch["input"].shape[1:3])}

    def losses(self, batch: Batch, outputs: Mapping[str, Any]) -> Losses:
        losses, weights = super().losses(batch, outputs), super().loss_weights()
        logits = outputs["semantic"]
        labels = tf.cast(batch["semantic"], tf.int64)
        one_hot = tf.one_hot(labels, logits.shape[-1])  # all zeros for the padding
        if self.chosen_semantic_loss == "auto":
            semantic = -tf.reduce_sum(one_hot * tf.nn.log_softmax(logits), axis=[1, 2, 3])
        else:
            values = chosen.compute(self.chosen_semantic_loss, one_hot, logits)
            semantic = chosen.sum_where(labels != PAD_LABEL, values)
        return {
            **losses,
            "instance": sum(weights[name] * values for name, values in losses.items()),
            "semantic": semantic,
        }

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        valid = tf.cast(batch["semantic"] != PAD_LABEL, tf.float32)
        return {"semantic": Count(tf.reduce_sum(valid, axis=[1, 2]))}

    def loss_weights(self) -> Mapping[str, float]:
        logged_only = dict.fromkeys(super().loss_weights(), 0.0)  # "instance" is their sum.
        return logged_only | {"instance": self.instance_weight, "semantic": self.semantic_weight}

    def metrics(self, *, training: bool) -> Metrics:
        if not training:
            own = PanopticMetrics(self.max_detections, self.found)
            return {"segments": own, **self.added_metrics(training=False)}
        if not self.train_mean_iou:
            return {}
        count = SEMANTIC_OFFSET + len(stuff_classes(self.known))
        labels = [label for label in range(count) if label != VOID]
        return {"mean_iou": keras.metrics.IoU(count, labels, ignore_class=VOID)}

    def postprocess(
        self, model: TwoStageModel, batch: Batch, outputs: Mapping[str, Any]
    ) -> tuple[tf.Tensor, Any]:
        semantic = tf.argmax(outputs["semantic"], axis=-1, output_type=tf.int32)
        if "proposals" not in outputs:  # in training
            labels = tf.cast(batch["semantic"], tf.float32)
            return tf.cast(tf.where(labels == PAD_LABEL, float(VOID), labels), tf.int32), semantic
        index, detections = super().postprocess(model, batch, outputs)
        unpadded_size = tf.cast(tf.round(batch["size"] * batch["scale"]), tf.int32)
        return index, detections | {"semantic": semantic, "shown": unpadded_size}

    def found(self, prediction: Mapping[str, np.ndarray]) -> Detections:
        """Adds the `semantic` map and the merged `panoptic` map, at the original image's size."""
        (height, width), (rows, columns) = prediction["size"].tolist(), prediction["shown"]
        labels = Image.fromarray(prediction["semantic"][:rows, :columns])
        semantic = np.asarray(labels.resize((width, height), Image.Resampling.NEAREST))
        detections = {**super().found(prediction), "semantic": semantic}
        area = AUTO_STUFF_AREA * height * width if self.stuff_area == "auto" else self.stuff_area
        detections["panoptic"] = segments.merge(
            detections,
            len(thing_classes(self.known)),
            min_score=self.merge_score,
            max_overlap=self.merge_overlap,
            min_area=area,
        )
        return detections

    def picture(self, example: Example, prediction: Any, spec: DataSpec) -> np.ndarray:
        merged = self.found(prediction)["panoptic"].to_detections()
        return visualization.side_by_side(example, merged, spec, get_rles(example))

    def write_caption(self, example: Example, prediction: Any, spec: DataSpec) -> str | None:
        is_drawn = type(self).picture is Panoptic.picture
        return "truth on the left, and the predicted segments" if is_drawn else None
