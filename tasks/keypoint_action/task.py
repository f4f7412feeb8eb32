"""The task of recognising actions from keypoints (skeleton-based action recognition)."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from muster import (
    Batch,
    ConfigError,
    DataError,
    DataSpec,
    Example,
    Examples,
    Facts,
    Losses,
    Metrics,
    keras,
    register,
    tf,
    transforms,
)
from muster.bounds import Decay, PositiveInt
from muster.data.formats.keypoints.dataset import source_shape
from muster.data.structures.keypoints import Layout, layout
from muster.tasks.common.base import StandardTask
from muster.tasks.common.labels import losses, metrics
from muster.tasks.common.labels.pictures import write_caption
from muster.tasks.common.transforms import spatial
from muster.tasks.keypoint_action import pictures, preprocess
from muster.tasks.keypoint_action.transforms import joint_dropout, time_jitter, warp_poses

log = logging.getLogger("muster")

_KEYPOINT_SETTINGS = ("normalise", "motion", "flip", "warp", "hide")


@register.task(
    defaults={
        "model": "temporal_convnet",
        "data": "keypoints",
        "schedule": "cosine",
        "schedule.warmup_steps": 50,
        "trainer.steps": 2500,
        "trainer.log_every": 100,
    }
)
@dataclass(frozen=True, kw_only=True)
class KeypointAction(StandardTask):
    """Action recognition from sequences of 2D keypoints, or of per-frame features.

    Args:
        stride: Temporal stride: keeps every n-th frame.
        normalise: Poses are centred between the hips and scaled by the torso size: the median of
            the `sequence`, or that of each `frame`.
        motion: Add the velocities of the joints and of the body's centre to the input.
        flip: Random horizontal flips in training. They break labels that tell left from right.
        warp: Standard deviation of the random linear map that rotates, shears and stretches a
            training sequence.
        hide: Joint dropout: the probability that a joint is hidden throughout a training sequence.
        time_jitter: The largest fraction that is cropped from the ends of a training sequence,
            and by which its speed changes.
        label_smoothing: Label smoothing: the fraction of each label spread over all classes.
    """

    scores: ClassVar[metrics.Goals] = metrics.SINGLE_LABEL_SCORES
    shorthands: ClassVar[Sequence[str]] = ("flip", "warp", "hide", "time_jitter")

    stride: PositiveInt = 2
    normalise: Literal["sequence", "frame"] = "sequence"
    motion: bool = True
    flip: bool = False
    warp: Decay = 0.15
    hide: Decay = 0.05
    time_jitter: Decay = 0.3
    label_smoothing: Decay = 0.1

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        shape, names = source_shape(spec), joint_names(spec)
        fits = shape[1:] == (len(names), 2) if names else len(shape) == 2
        if not fits or not spec.classes:
            raise DataError(
                "task=keypoint_action needs classes, and either the shape (frames, size) or the "
                f"shape (frames, joints, 2) with their names as the fact `joints`, not {spec}."
            )
        for name in _KEYPOINT_SETTINGS:
            value, default = getattr(self, name), getattr(KeypointAction, name)
            if not names and value and value != default:
                raise ConfigError(
                    f"task.{name} is for keypoints, but the data holds features. "
                    f"Leave it at task.{name}={str(default).lower()}."
                )
        flips = self.flip or "flip" in self.train_transforms
        if flips and (mirror := layout(names).mirror) == sorted(mirror):
            raise ConfigError(
                f"task.{'flip=true' if self.flip else 'transforms=[flip]'}: "
                "no two joints are named as a left and right pair, such as "
                "left_knee and right_knee. Name them with data.joints."
            )
        slots = math.ceil(shape[0] / self.stride)
        # A test split that also serves for validation appears twice.
        distinct = {id(examples): (split, examples) for split, examples in splits.items()}
        for split, examples in distinct.values():
            lengths = [_validate_example(examples[i], spec, split, i) for i in range(len(examples))]
            if longer := sum(length > slots * self.stride for length in lengths):
                log.info(
                    "%d of %d %s sequences have over %d frames (up to %d), and are subsampled.",
                    *(longer, len(lengths), split, slots * self.stride, max(lengths)),
                )
        width = len(names) * (5 if self.motion else 3) + 2 * self.motion if names else shape[1]
        spec = Facts(sequence_shape=list(shape)).add_to(spec)
        return dataclasses.replace(spec, input_shape=(slots, width + 1))

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        names = self.train_transforms if rng else self.eval_transforms
        read, auto = partial(self._read, spec), partial(self._auto, spec)
        result = transforms.apply(names, example, spec, rng, read=read, auto=auto)
        kept, joints = result["frames"], joint_names(spec)
        values = self._pose_channels(result, layout(joints)) if joints else result["features"][kept]
        padded = np.zeros(spec.input_shape, np.float32)
        padded[: len(kept), :-1] = values
        padded[: len(kept), -1] = 1  # Tells a frame without visible joints from padding.
        return {"input": padded, "label": np.int32(result["label"])}

    def _read(self, spec: DataSpec, example: Example) -> Example:
        name = "keypoints" if joint_names(spec) else "features"
        values = np.asarray(example[name], np.float32)
        frames = preprocess.sample_frames(len(values), self.stride, spec.input_shape[0], 0, None)
        fields = {name: values, "label": example["label"], "frames": frames, "stride": self.stride}
        if name == "features":
            return fields
        return fields | {"visible": preprocess.visible_joints(example), "matrix": np.eye(2)}

    def _auto(self, spec: DataSpec, example: Example, rng: np.random.Generator) -> Example:
        """Applies the transforms that the task's own settings are short for."""
        context = transforms.Context(spec)
        example = time_jitter(example, rng, context, strength=self.time_jitter)
        if "keypoints" not in example:
            return example
        example = warp_poses(joint_dropout(example, rng, rate=self.hide), rng, strength=self.warp)
        return spatial.flip(example, rng, context) if self.flip else example

    def _pose_channels(self, example: Example, body: Layout) -> np.ndarray:
        points, visible = (example[name][example["frames"]] for name in ("keypoints", "visible"))
        one_scale, matrix = self.normalise == "sequence", example["matrix"]
        points, motion = preprocess.normalise_poses(points, visible, body, one_scale=one_scale)
        if (matrix != np.eye(2)).any():
            points, motion = (points.reshape(-1, 2) @ matrix).reshape(points.shape), motion @ matrix
        return preprocess.build_channels(points, visible, motion if self.motion else None)

    def losses(self, batch: Batch, outputs: tf.Tensor) -> Losses:
        loss = losses.chosen_loss(self.chosen_loss, batch["label"], outputs, self.label_smoothing)
        return {"class": loss}

    def metrics(self, *, training: bool) -> Metrics:
        own = metrics.single_label_metrics(training=training)
        return {**own, **self.added_metrics(training=training)}

    def postprocess(self, model: keras.Model, batch: Batch, outputs: tf.Tensor) -> tuple[Any, Any]:
        return losses.label_vectors(batch["label"], outputs.shape[-1]), tf.nn.softmax(outputs)

    def picture(self, example: Example, prediction: Any, spec: DataSpec) -> np.ndarray | None:
        return self.depict(example, spec)

    def write_caption(self, example: Example, prediction: Any, spec: DataSpec) -> str | None:
        is_drawn = joint_names(spec) and type(self).picture is KeypointAction.picture
        return write_caption(example, prediction, spec) if is_drawn else None

    def depict(self, example: Example, spec: DataSpec) -> np.ndarray | None:
        joints = joint_names(spec)
        return pictures.draw_sequence(example, layout(joints)) if joints else None


def joint_names(spec: DataSpec) -> tuple[str, ...]:
    """Returns the joint names, which are empty for sequences of features."""
    return tuple(Facts.of(spec).joints or ())


def _validate_example(example: Example, spec: DataSpec, split: str, index: int) -> int:
    """Checks an example, which may come from a user's data source, and returns its length."""
    field, frame = "keypoints" if joint_names(spec) else "features", source_shape(spec)[1:]
    where, shape = f"{split} example {index}", np.shape(example.get(field, ()))
    if shape[1:] != frame or not shape[0]:
        sides = ", ".join(map(str, frame))
        raise DataError(f"{where}: {field!r} must have the shape (frames, {sides}), not {shape}.")
    if field == "features" and not np.isfinite(example[field]).all():
        raise DataError(f"{where}: a feature is NaN or infinite.")
    if field == "keypoints" and "visible" in example and np.shape(example["visible"]) != shape[:2]:
        raise DataError(f"{where}: 'visible' must have the shape {shape[:2]}.")
    label = example.get("label", -1)
    if np.ndim(label) or label not in range(len(spec.classes)):
        raise DataError(f"{where}: 'label' must be a number from 0 to {len(spec.classes) - 1}.")
    return int(shape[0])
