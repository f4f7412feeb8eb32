"""Prediction and export for detectors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from muster import (
    TOLERANCE,
    ConfigError,
    DataSpec,
    Example,
    Facts,
    Outputs,
    Signature,
    Tensors,
    tf,
    to_json_value,
)
from muster.data.io import images
from muster.tasks.common.image_graph.resize import resize
from muster.tasks.common.image_graph.serving import ImageServing
from muster.tasks.common.labels.serving import label_tensors
from muster.tasks.common.tiles import PAD_COLOUR
from muster.tasks.common.transforms import lists
from muster.tasks.detection.metrics import FINAL, Detections, strip_padding
from muster.tasks.detection.task import Detection

# Rounding decides which of two nearly equal scores survives NMS. An export may therefore differ
# in the detections that score this close to a cut-off, and in this fraction of the others.
_SCORE_TIE = 1e-5
_MAX_MISMATCHED = 0.05


class ObjectServing(ImageServing):
    """Serves an `ObjectTask`. Boxes are in pixels of the original image, after EXIF rotation."""

    settings: ClassVar[Sequence[str]] = (
        "task.score_threshold",
        "task.max_detections",
        "task.nms_iou",
        "task.eval_transforms*",
    )
    finds_objects: ClassVar[bool] = True
    takes_thresholds: ClassVar[bool] = True

    def __init__(self, task: Any, spec: DataSpec, data: Mapping[str, Any]) -> None:
        super().__init__(task, spec, data)
        self._thresholds = np.array(Facts.of(spec).thresholds or (), np.float32)
        if (lowest := self._thresholds.min(initial=1)) < 0.99 * self._lowest_score:
            raise ConfigError(
                f"--threshold {lowest:g}: no score is below {self._lowest_score:g}. Lower "
                "task.score_threshold too."
            )

    def blank(self) -> Example:
        return {"image": np.zeros(self.spec.input_shape, np.uint8), "boxes": [], "labels": []}

    def describe(self, example: Example, outputs: Outputs) -> dict[str, Any]:
        height, width = images.size_of(example["image"])
        return {"width": width, "height": height, **self.to_json(self.find_detections(outputs))}

    def outputs(self, predictions: Any) -> Tensors:
        return self.keep_confident(super().outputs(predictions))

    def keep_confident(self, outputs: Tensors) -> Tensors:
        """Moves the detections that reach their thresholds to the front, and pads the rest."""
        if not self._thresholds.size:
            return outputs
        scores, labels = outputs["scores"], tf.maximum(outputs["labels"], 0)
        scores *= tf.cast(scores >= tf.gather(self._thresholds, labels), scores.dtype)
        scores, order = tf.math.top_k(scores, scores.shape[1])
        count = tf.reduce_sum(tf.cast(scores > 0, outputs["count"].dtype), axis=1)
        names = {"boxes", "labels", "masks"} & outputs.keys()
        moved = {name: tf.gather(outputs[name], order, batch_dims=1) for name in names}
        moved["boxes"] *= tf.cast(scores > 0, scores.dtype)[..., None]
        return {**outputs, **moved, "scores": scores, "count": count}

    def find_detections(self, outputs: Outputs) -> Detections:
        detections: Detections = self.task.found(outputs)
        return detections

    def restore_predictions(self, outputs: Outputs) -> Any:
        final = np.empty((), object)  # It is no nest, so it is batched as one value.
        final[()] = self.read_exported(outputs)
        return {name: outputs[name] for name in ("boxes", "scores", "labels", "count")} | {
            FINAL: final
        }

    def read_exported(self, outputs: Outputs) -> Detections:
        """Returns an export's outputs as `find_detections` would."""
        return strip_padding(outputs)

    @property
    def _lowest_score(self) -> float:
        return float(getattr(self.task, "lowest_score", self.task.score_threshold))

    def to_json(self, detections: Detections) -> dict[str, Any]:
        objects = []
        for index, label in enumerate(detections["labels"].tolist()):
            top, left, bottom, right = to_json_value(detections["boxes"][index])
            entry: dict[str, Any] = {"class": self.spec.classes[label]}
            if self.spec.class_ids:
                entry["class_id"] = self.spec.class_ids[label]
            entry["score"] = to_json_value(detections["scores"][index])
            entry["box"] = {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom}
            if "masks" in detections:
                rle = detections["masks"][index]
                entry["mask"] = {key: to_json_value(rle[key]) for key in ("size", "counts")}
            objects.append(entry)
        return {"objects": objects}

    def picture(self, example: Example, outputs: Outputs) -> np.ndarray:
        sheet = self.task.picture({**self.blank(), **example}, outputs, self.spec)
        return np.asarray(sheet[:, sheet.shape[1] // 2 :])  # The left half is the ground truth.

    def decode_scale(self, size: tf.Tensor) -> tf.Tensor:
        scale = tf.reduce_min(tf.constant(self.spec.input_shape[:2], tf.float64) / size)
        short_side = Facts.of(self.spec).max_short_side
        return tf.minimum(scale, short_side / tf.reduce_min(size)) if short_side else scale

    def preprocess(self, pixels: tf.Tensor, size: tf.Tensor) -> Tensors:
        """Repeats evaluation's `ResizeAndPad` in the graph."""
        scaled_size = tf.maximum(tf.round(size * self.decode_scale(size)), 1)
        padding = self.spec.input_shape[:2] - tf.cast(scaled_size, tf.int32)
        # tf.pad takes only a scalar, so the colour is subtracted before it and added after it.
        shifted = tf.cast(resize(pixels, scaled_size), tf.int32) - PAD_COLOUR
        padded = tf.pad(shifted, [[0, padding[0]], [0, padding[1]], [0, 0]]) + PAD_COLOUR
        return {"input": padded, "size": size, "scale": scaled_size / size}

    def exported(self, outputs: Tensors) -> Tensors:
        classes = self.class_outputs(tf.where(outputs["scores"] > 0, outputs["labels"], -1))
        return {name: outputs[name] for name in ("boxes", "scores", "count")} | classes

    def class_outputs(self, labels: tf.Tensor, prefix: str = "") -> dict[str, tf.Tensor]:
        """Returns an export's `labels`, `classes` and `class_ids`. Traced."""
        plurals = {"label": "labels", "class": "classes", "class_id": "class_ids"}
        return {prefix + plurals[name]: x for name, x in label_tensors(labels, self.spec).items()}

    def difference(self, expected: Outputs, actual: Outputs) -> float | None:
        reference, count = self.find_detections(expected), int(actual["count"])
        export = {name: rows[:count] for name, rows in actual.items() if np.ndim(rows)}
        if not (count or len(reference["labels"])):
            return None
        if to_json_value(export["classes"]) != [self.spec.classes[i] for i in export["labels"]]:
            return np.inf
        distances = self.pairwise_distances(reference, export)
        threshold = min(self._thresholds, default=self._lowest_score)
        cutoff = max([threshold, *reference["scores"][self.task.max_detections - 1 :]])
        nearest = [
            distance
            for axis, side in ((1, reference), (0, export))
            for distance, score in zip(distances.min(axis, initial=1), side["scores"], strict=True)
            if distance <= TOLERANCE or score > cutoff + _SCORE_TIE
        ]
        excused = min(sum(x > TOLERANCE for x in nearest), int(_MAX_MISMATCHED * len(nearest)))
        return float(sorted([0, *nearest])[-1 - excused])

    def pairwise_distances(self, reference: Detections, export: Detections) -> np.ndarray:
        """Returns how much each of the checkpoint's detections differs from each exported one."""
        extent = np.abs(reference["boxes"]).max(initial=1)
        box_errors = np.abs(reference["boxes"][:, None] - export["boxes"]).max(-1) / extent
        score_errors = np.abs(reference["scores"][:, None] - export["scores"])
        same_class = reference["labels"][:, None] == export["labels"]
        return np.where(same_class, np.maximum(box_errors, score_errors), 1)


class DetectionServing(ObjectServing, task=Detection):
    """Serves a one-stage detector, which also converts to LiteRT."""

    settings = (
        *ObjectServing.settings,
        "task.nms",
        "task.nms.*",
        "task.nms_candidates",
        "task.soft_nms_sigma",
        "task.tile_*",
    )

    def signatures(self) -> Mapping[str, Signature]:
        self._refuse_tiles()
        return super().signatures()

    def lite_signature(self) -> Signature:
        self._refuse_tiles()
        lists.refuse_in_export(self.task.eval_transforms, "it takes inputs that are ready")

        def feed(example: Example) -> Mapping[str, Any]:
            prepared = self.task.prepare(example, self.spec, None)
            return {**prepared, "pixels": prepared["input"]}

        pair = tf.TensorSpec([2])
        return Signature(
            {"pixels": tf.TensorSpec(self.spec.input_shape, tf.uint8), "size": pair, "scale": pair},
            lambda x: {"input": x["pixels"], "size": x["size"], "scale": x["scale"]},
            feed,
        )

    def exported(self, outputs: Tensors) -> Tensors:
        finished = self.task.finish_nms("in_graph", outputs) or outputs
        return super().exported(self.keep_confident(finished))

    def outputs(self, predictions: Any) -> Tensors:
        """The thresholds come later, since soft NMS and the merging of tiles are still to come."""
        return ImageServing.outputs(self, predictions)

    def find_detections(self, outputs: Outputs) -> Detections:
        found = super().find_detections(outputs)
        if not self._thresholds.size:
            return found
        is_kept = found["scores"] >= self._thresholds[found["labels"]]
        return {name: rows[is_kept] for name, rows in found.items()}

    def _refuse_tiles(self) -> None:
        if size := self.task.tile_size:
            raise ConfigError(
                f"task.tile_size={size}: an export cannot cut an image into tiles. To export a "
                "model that takes one tile at a time, add task.tile_size=null."
            )
