"""The base class of detection, instance segmentation and panoptic segmentation."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from annotated_types import Gt, Le

from muster import ConfigError, DataError, DataSpec, Example, Examples, Facts, tf, transforms
from muster.bounds import Fraction, Positive, PositiveInt
from muster.data.io import images
from muster.data.structures.boxes import GroundTruth
from muster.data.structures.masks import stuff_classes, thing_classes
from muster.data.tf_dataset import TFDataAdapter
from muster.tasks.common import losses
from muster.tasks.common.base import StandardTask
from muster.tasks.common.labels.losses import BY_COUNTS, ClassWeights, weights_by_class
from muster.tasks.common.metrics import refuse_built_in
from muster.tasks.common.transforms import lists, spatial
from muster.tasks.detection import boxes, metrics, transforming, visualization
from muster.tasks.detection.preprocessing import ResizeAndPad, preprocess

PositiveFraction = Annotated[float, Gt(0), Le(1)]

log = logging.getLogger("muster")


@dataclass(frozen=True, kw_only=True)
class ObjectTask(StandardTask):
    """The settings and host-side preprocessing that detection and segmentation share.

    Args:
        flip: Random horizontal flips in training. `auto` is true, except for the digit scenes.
        scale_jitter: The range of the random scale factor in training.
        nms_iou: IoU threshold of non-maximum suppression (NMS), applied within each class.
        max_detections: The maximum number of detections per image.
        box_loss: The box regression loss. `auto` is the Huber loss. The IoU losses compare decoded
            boxes, and any other the offsets from the anchors.
        class_weights: Weights of the objects' classification loss by class name; other classes
            get 1. `balanced` weights each class by its inverse frequency in the training data.
        max_objects: The most objects that a transformed training image may have. `auto` is the
            most of any image in the data, times four with `mosaic`.
    """

    takes_stuff: ClassVar[bool] = False
    shorthands: ClassVar[Sequence[str]] = ("flip", "scale_jitter")
    _weights_by_class: ClassVar[Sequence[float] | None] = None  # `for_model` sets it on a copy.

    flip: bool | Literal["auto"] = "auto"
    scale_jitter: tuple[Positive, Positive] = (0.8, 1.25)
    nms_iou: Fraction = field(default=0.5, metadata={"shorthand": "nms.hard.iou"})
    max_detections: PositiveInt = 100
    chosen_box_loss: losses.Name = field(default="auto", metadata={"key": "box_loss"})
    object_weights: ClassWeights = field(default=None, metadata={"key": "class_weights"})
    train_slots: PositiveInt | Literal["auto"] = field(
        default="auto", metadata={"key": "max_objects"}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_built_in(self.chosen_metrics)
        if self.scale_jitter[0] > self.scale_jitter[1]:
            raise ConfigError(f"task.scale_jitter={list(self.scale_jitter)}: expected [min,max].")

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        if len(spec.input_shape) != 3 or spec.input_shape[2] != 3 or not spec.classes:
            raise DataError(f"Detection needs classes and a shape (height, width, 3), not {spec}.")
        if thing_classes(spec) + stuff_classes(spec) != spec.classes:
            raise DataError("The classes in the data spec's facts['stuff'] must come last.")
        if not thing_classes(spec) and not self.takes_stuff:
            raise DataError("All of the data's classes are stuff. Use task=panoptic.")
        max_objects = Facts.of(spec).max_objects or max(
            _count_max_objects(name, examples, spec) for name, examples in splits.items()
        )
        if "validation" in splits and not self.takes_stuff:
            _check_has_instances(splits, spec)
        if max_objects > self.max_detections:
            log.warning(
                f"An image has {max_objects} objects, but task.max_detections={self.max_detections}"
                ", so recall cannot reach 1. Training and the ground truth keep all of them."
            )
        spec = Facts(max_objects=max_objects).add_to(spec)
        if self.object_weights in BY_COUNTS and Facts.of(spec).class_counts is None:
            train = splits.get("train") or next(iter(splits.values()))
            truths = (GroundTruth.of(train[index]) for index in range(len(train)))
            labels = np.concatenate([truth.labels[truth.is_instance(spec)] for truth in truths])
            counts = np.bincount(labels, minlength=len(thing_classes(spec)))
            spec = Facts(class_counts=counts.tolist()).add_to(spec)
        return spec

    def list_guessed_settings(self, spec: DataSpec) -> Mapping[str, object]:
        is_guessed = self.flip == "auto" and "auto" in self.train_transforms and self._flips(spec)
        return {"task.flip": True} if is_guessed else {}

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        if rng is None:
            example = transforming.for_evaluation(self.eval_transforms, example, spec)
            return self.placed(example, spec, ResizeAndPad.sample(example["image"], spec))
        # A last `auto` is part of the final resizing, so that the image is resampled only once.
        ends_with_auto = tuple(self.train_transforms[-1:]) == ("auto",)
        if names := self.train_transforms[:-1] if ends_with_auto else self.train_transforms:

            def read(source: Example) -> Example:
                cropped = self._crop(source, spec, rng)
                return transforming.to_arrays(cropped, with_masks=self._trains_masks)

            auto = partial(self._auto, spec)
            example = transforms.apply(names, example, spec, rng, read=read, auto=auto)
            example = transforming.from_arrays(example)
        else:
            example = self._crop(example, spec, rng)
        if names or self.train_slots != "auto":
            spec = self._with_slots(spec, int(GroundTruth.of(example).is_instance(spec).sum()))
        jitter = (
            (rng, self.scale_jitter, self._flips(spec)) if ends_with_auto else (None, (1, 1), False)
        )
        return self.placed(example, spec, ResizeAndPad.sample(example["image"], spec, *jitter))

    def placed(self, example: Example, spec: DataSpec, place: ResizeAndPad) -> Example:
        """Returns the model's input and padded ground truth, after a sampled resize and flip."""
        return preprocess(example, place, spec)[0]

    def found(self, prediction: Mapping[str, np.ndarray]) -> metrics.Detections:
        """Returns one image's final detections, from its row of `postprocess`. Runs on the host."""
        return metrics.strip_padding(prediction)

    def picture(self, example: Example, prediction: Any, spec: DataSpec) -> np.ndarray:
        return visualization.side_by_side(example, self.found(prediction), spec)

    def write_caption(self, example: Example, prediction: Any, spec: DataSpec) -> str | None:
        is_drawn = type(self).picture.__module__.startswith("muster.")
        return visualization.write_caption(spec) if is_drawn else None

    @property
    def _trains_masks(self) -> bool:
        return False

    def _crop(self, example: Example, spec: DataSpec, rng: np.random.Generator) -> Example:
        """Returns the part of a source's example that is trained on."""
        return example

    def _flips(self, spec: DataSpec) -> bool:
        return Facts.of(spec).mirrors is not False if self.flip == "auto" else self.flip

    def _auto(self, spec: DataSpec, example: Example, rng: np.random.Generator) -> Example:
        """Applies the transforms that the task's own settings are short for."""
        example = {**example, "image": np.asarray(images.load(example["image"]))}
        context = transforms.Context(spec)
        example = spatial.flip(example, rng, context) if self._flips(spec) else example
        return spatial.scale_jitter(example, rng, context, range=self.scale_jitter)

    def _with_slots(self, spec: DataSpec, objects: int) -> DataSpec:
        """Returns a spec with room for as many objects as the transforms can put in an image."""
        needed = (Facts.of(spec).max_objects or 1) * lists.count_combined(self.train_transforms)
        slots = needed if self.train_slots == "auto" else self.train_slots
        if objects > slots:
            raise ConfigError(
                f"A training image has {objects} objects. Raise task.max_objects from {slots}."
            )
        return Facts(max_objects=slots).add_to(spec)

    def _with_class_weights(self, spec: DataSpec) -> Self:
        """Returns the task itself, or with `task.class_weights` a copy that knows their order."""
        things = dataclasses.replace(spec, classes=thing_classes(spec))
        if (weights := weights_by_class(self.object_weights, things)) is None:
            return self
        task = copy.copy(self)
        object.__setattr__(task, "_weights_by_class", weights)
        return task

    def _weigh(self, labels: tf.Tensor) -> tf.Tensor:
        """Returns the weight of each anchor's or RoI's classification loss: 0 if it is ignored."""
        valid = tf.cast(labels != boxes.IGNORED, tf.float32)
        if self._weights_by_class is None:
            return valid
        table = tf.constant([1.0, *self._weights_by_class])  # The background comes first.
        return valid * tf.gather(table, tf.maximum(tf.cast(labels, tf.int64) + 1, 0))

    def _chosen_box_loss(self, targets: tf.Tensor, deltas: tf.Tensor, anchors: Any) -> tf.Tensor:
        """Returns `task.box_loss` for offsets from the anchors, as `boxes.encode` makes them."""
        if losses.takes_boxes(self.chosen_box_loss):
            targets, deltas = boxes.decode(targets, anchors), boxes.decode(deltas, anchors)
        return losses.compute_rows(self.chosen_box_loss, targets, deltas)

    def _check_order(self, lower: str, upper: str) -> None:
        if (low := getattr(self, lower)) > (high := getattr(self, upper)):
            raise ConfigError(f"task.{upper}={high} is below task.{lower}={low}. Lower that too.")

    @property
    def _is_built_in(self) -> bool:
        """A GPU keeps int32 tensors on the host, but a user's subclass may rely on that type."""
        return type(self).__module__.startswith("muster.")

    def _as_field(self, indices: tf.Tensor) -> tf.Tensor:
        return indices if self._is_built_in else tf.cast(indices, tf.int32)


def task_defaults(model: str, data: str, *, steps: int, batch_size: int) -> dict[str, Any]:
    schedule = {"schedule": "cosine", "schedule.warmup_steps": 50}
    trainer = {"trainer.steps": steps, "trainer.batch_size": batch_size, "trainer.clip_norm": 10.0}
    return {"model": model, "data": data, **schedule, **trainer}


def _check_has_instances(splits: Mapping[str, Examples], spec: DataSpec) -> None:
    for name in ("train", "validation"):
        examples = splits.get(name, ())
        truths = (GroundTruth.of(examples[index]) for index in range(len(examples)))
        if not isinstance(examples, TFDataAdapter) and len(examples):
            if any(truth.is_instance(spec).any() for truth in truths):
                continue
            cause = "Its images are empty, or every object is marked as a crowd (iscrowd)."
            if name == "train":
                raise DataError(f"The train split has no object to train on. {cause}")
            log.warning("The validation split has no object, so every AP is undefined. %s", cause)


def _count_max_objects(split: str, examples: Examples, spec: DataSpec) -> int:
    """Also validates boxes and labels, which no file reader has done for a custom data source."""
    maximum, classes = 0, len(spec.classes)
    for index in range(len(examples)):
        truth = GroundTruth.of(examples[index])
        if ((truth.labels < 0) | (truth.labels >= classes)).any():
            raise DataError(f"{split} example {index}: labels must run from 0 to {classes - 1}.")
        if not (np.isfinite(truth.boxes).all() and (truth.boxes[:, 2:] > truth.boxes[:, :2]).all()):
            raise DataError(f"{split} example {index}: a box is not (ymin, xmin, ymax, xmax).")
        maximum = max(maximum, int(truth.is_instance(spec).sum()))
    return maximum
