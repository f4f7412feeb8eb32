"""The object detection task. Each detector brings its own targets, losses and decoding."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Ge, Le

from muster import (
    Batch,
    ConfigError,
    Count,
    DataSpec,
    DetectionObjective,
    Example,
    Examples,
    Facts,
    Losses,
    Metrics,
    Task,
    keras,
    register,
    tf,
)
from muster.bounds import Decay, Fraction, NonNegative, Positive, PositiveInt
from muster.data.io import images
from muster.tasks.common.tiles import Corner, draw_corner, find_shape, list_corners
from muster.tasks.detection import boxes, tiles
from muster.tasks.detection.base import ObjectTask, PositiveFraction, task_defaults
from muster.tasks.detection.metrics import COCO_METRICS, BoxAP, Detections, strip_padding
from muster.tasks.detection.nms import Limits
from muster.tasks.detection.objectives import anchors
from muster.tasks.detection.objectives.anchors import AnchorObjective
from muster.tasks.detection.objectives.set_prediction import SetObjective


@register.task(defaults=task_defaults("retinanet", "boxes", steps=800, batch_size=16))
@dataclass(frozen=True, kw_only=True)
class Detection(ObjectTask):
    """Object detection with a one-stage detector or DETR, scored by COCO mAP.

    Args:
        positive_iou: An anchor is positive if its IoU with a ground-truth box is at least this.
        negative_iou: An anchor is background if its best IoU is below this. Others are ignored.
        focal_alpha: The focal loss's weight for positives. Negatives get 1 - alpha.
        focal_gamma: The focal loss's exponent, which down-weights easy anchors.
        huber_delta: The error at which the Huber box loss turns from quadratic to linear.
        box_weight: Weight of the box regression loss.
        nms: The non-maximum suppression, such as `hard` or `soft`. See `muster list nms`.
        nms_candidates: Pre-NMS top-k: per class for `hard`, and over all classes for `soft`.
        soft_nms_sigma: Short for `task.nms.sigma` of `soft`.
        score_threshold: Detections must score above this. `auto` is 0.05, or 0.001 for Soft-NMS.
        max_short_side: Limits an image's shorter side in the input, before any jitter. The rest of
            the input is padding.
        tile_size: For large images: train on random crops, and predict on overlapping tiles, whose
            longer side is this many of the image's pixels. Each is resized to the model's input.
        tile_overlap: The fraction of a tile that its neighbours overlap. An object that is
            larger than the overlap may be found in parts.
    """

    scores: ClassVar[Mapping[str, Literal["max", "min"]]] = dict.fromkeys(COCO_METRICS, "max")
    _own_objective: ClassVar[DetectionObjective | None] = None  # `for_model` sets it on a copy.

    positive_iou: PositiveFraction = 0.5
    negative_iou: PositiveFraction = 0.5
    focal_alpha: Fraction = 0.25
    focal_gamma: NonNegative = 1.5
    huber_delta: Positive = 0.1
    box_weight: NonNegative = 50.0
    nms: Annotated[str, register.choice("nms")] = "hard"
    nms_candidates: PositiveInt = 5000
    soft_nms_sigma: Positive = field(default=0.5, metadata={"shorthand": "nms.soft.sigma"})
    score_threshold: Decay | Literal["auto"] = "auto"
    max_short_side: PositiveInt | None = None
    tile_size: Annotated[int, Ge(32)] | None = None
    tile_overlap: Annotated[float, Ge(0), Le(0.9)] = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tile_size:
            self._require_defaults(("tile_overlap",), "task.tile_size")
        self._check_order("negative_iou", "positive_iou")
        for unused, kind in (("nms_iou", "hard"), ("soft_nms_sigma", "soft")):
            if self.nms != kind and (value := getattr(self, unused)) != getattr(Detection, unused):
                raise ConfigError(f"task.{unused}={value}: this needs task.nms={kind}.")
        if self.chosen_loss != "auto":
            self._require_defaults(("focal_alpha", "focal_gamma"), "task.loss=auto")
        if self.chosen_box_loss != "auto":
            self._require_defaults(("huber_delta",), "task.box_loss=auto")

    @property
    def lowest_score(self) -> float:
        """The score threshold, with `auto` resolved."""
        if self.score_threshold == "auto":
            return float(self._nms.options.get("score_threshold", 0.05))
        return self.score_threshold

    def finish_nms(self, where: Literal["on_host", "in_graph"], predictions: Any) -> Any:
        """Runs the part of the NMS that follows `postprocess`. Returns None if it has none."""
        if where not in self._nms.options:
            return None
        return self._nms.options[where](predictions, self._limits, **self._nms.settings)

    @cached_property
    def _nms(self) -> register.Part:
        return register.part("nms", self.nms, self)

    @property
    def _limits(self) -> Limits:
        return Limits(self.lowest_score, self.max_detections, self.nms_candidates)

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        return Facts(max_short_side=self.max_short_side).add_to(super().survey(spec, splits))

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        if self.tile_size and rng is None:
            example = tiles.cut(
                example, example.get("tile", (0, 0)), find_shape(self.tile_size, spec)
            )
        return super().prepare(example, spec, rng)

    def for_model(self, model: keras.Model, spec: DataSpec, sample: Batch) -> Task:
        if isinstance(objective := self._find_objective(model), AnchorObjective):
            if not hasattr(model, "anchors") or hasattr(model, "box_head"):
                raise ConfigError(
                    "task=detection needs a one-stage detector, such as model=retinanet: a model "
                    "with an `objective`, or with `anchors` and `scores` and `boxes` for each."
                )
            return self._with_class_weights(spec)
        for each in fields(self):
            if each.name in anchors.SETTINGS and getattr(self, each.name) != each.default:
                raise ConfigError(
                    f"task.{each.metadata.get('key', each.name)}: this is for a detector with "
                    "anchors. This model has its own losses, whose settings are under `model`."
                )
        task = copy.copy(self)
        object.__setattr__(task, "_own_objective", objective)
        return task

    def for_training(self, model: keras.Model, spec: DataSpec) -> Task:
        if isinstance(self._own_objective, SetObjective):
            self._own_objective.check_objects(Facts.of(self._with_slots(spec, 0)).max_objects or 0)
        return self

    def targets(self, model: keras.Model, batch: Batch, *, training: bool) -> Batch:
        return self._find_objective(model).targets(batch, training=training)

    def forward(self, model: keras.Model, batch: Batch, *, training: bool) -> Any:
        return self._find_objective(model).forward(model, batch, training=training)

    def losses(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> Losses:
        return self._find_objective().losses(batch, outputs)

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        return self._find_objective().counts(batch)

    def loss_weights(self) -> Mapping[str, float]:
        return self._find_objective().loss_weights()

    def metrics(self, *, training: bool) -> Metrics:
        own = {} if training else {"boxes": BoxAP(self.max_detections, self.found)}
        return {**own, **self.added_metrics(training=training)}

    def postprocess(
        self, model: keras.Model, batch: Batch, outputs: Mapping[str, tf.Tensor]
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        decoded, scores = self._find_objective(model).decode(batch, outputs)
        decoded = boxes.clip(decoded / tf.tile(batch["scale"], [1, 2])[:, None], batch["size"])
        return batch["index"], self._nms(decoded, scores, self._limits)

    def found(self, prediction: Mapping[str, np.ndarray]) -> Detections:
        return super().found(prediction) if self.tile_size else self._finish(prediction)

    @property
    def is_tiled(self) -> bool:
        return bool(self.tile_size)

    def list_tiles(self, example: Example, spec: DataSpec) -> list[Corner]:
        size = images.size_of(example["image"])
        return list_corners(size, find_shape(self.tile_size, spec), self.tile_overlap)

    def merge_tiles(
        self, example: Example, spec: DataSpec, corners: Sequence[Any], predictions: Sequence[Any]
    ) -> Mapping[str, np.ndarray]:
        found, size = list(map(self._finish, predictions)), images.size_of(example["image"])
        return tiles.merge(
            found, corners, find_shape(self.tile_size, spec), size, self.max_detections
        )

    def _finish(self, prediction: Mapping[str, np.ndarray]) -> Detections:
        detections: Detections | None = self.finish_nms("on_host", prediction)
        return strip_padding(prediction) if detections is None else detections

    def _crop(self, example: Example, spec: DataSpec, rng: np.random.Generator) -> Example:
        if not self.tile_size:
            return example
        shape = find_shape(self.tile_size, spec)
        return tiles.cut(example, draw_corner(example, shape, rng), shape)

    def _find_objective(self, model: keras.Model | None = None) -> DetectionObjective:
        own = self._own_objective or getattr(model, "objective", None)
        if isinstance(own, DetectionObjective):
            return own
        helpers = self._weigh, self._chosen_box_loss, self._as_field
        return AnchorObjective(self, getattr(model, "anchors", None), *helpers)
