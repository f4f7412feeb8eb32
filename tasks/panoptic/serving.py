"""Prediction and export for panoptic segmentation."""

from __future__ import annotations

from typing import Any

import numpy as np

from muster import Outputs, Tensors, tf, to_json_value
from muster.data.structures.masks import SEMANTIC_OFFSET, stuff_classes, thing_classes
from muster.tasks.detection.metrics import Detections
from muster.tasks.instance.serving import (
    InstanceServing,
    encode_rles,
    masks_agree,
    paste_mask,
    read_mask,
)
from muster.tasks.panoptic.segments import PanopticMap
from muster.tasks.panoptic.task import AUTO_STUFF_AREA, Panoptic

_MERGE_SETTINGS = ("task.merge_score", "task.merge_overlap", "task.stuff_area")


class PanopticServing(InstanceServing, task=Panoptic):
    """Returns the segments of the panoptic map, which do not overlap, beside the detections."""

    settings = (*InstanceServing.settings, *_MERGE_SETTINGS)

    def to_json(self, detections: Detections) -> dict[str, Any]:
        segments = super().to_json(detections["panoptic"].to_detections())["objects"]
        for segment in segments:
            del segment["score"]
            segment["thing"] = segment["class"] in thing_classes(self.spec)
        return super().to_json(detections) | {"segments": segments}

    def exported(self, outputs: Tensors) -> Tensors:
        ids, kept, segments = self._list_segments(outputs)
        slots = segments["segment_labels"].shape[1]
        masks = encode_rles(lambda index: ids == kept[index], tf.size(kept), slots)
        return {**super().exported(outputs), **segments, "segment_masks": masks[None]}

    def export_dense(self, outputs: Tensors) -> Tensors:
        ids, kept, segments = self._list_segments(outputs)
        masks = ids[None] == kept[:, None, None]
        return {**super().export_dense(outputs), **segments, "segment_masks": masks[None]}

    def read_exported(self, outputs: Outputs) -> Detections:
        """An export has no map of the semantic head's own."""
        size, labels = (
            outputs["size"].tolist(),
            outputs["segment_labels"][: outputs["segment_count"]],
        )
        ids = np.zeros(size, np.int32)
        for number, mask in enumerate(outputs["segment_masks"][: len(labels)], 1):
            ids[read_mask(mask, size)] = number
        merged = PanopticMap(ids, labels, np.zeros(len(labels), bool))
        return {**super().read_exported(outputs), "panoptic": merged}

    def _list_segments(self, outputs: Tensors) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
        """Returns each pixel's slot, the slots that are segments, and their classes and count."""
        ids, labels = self._merge(outputs)
        kept = tf.cast(tf.where(labels >= 0)[:, 0], tf.int32)
        count, slots = tf.size(kept), labels.shape[0]
        labels = tf.pad(tf.gather(labels, kept), [[0, slots - count]], constant_values=-1)
        segments = self.class_outputs(tf.ensure_shape(labels, [slots]), "segment_")
        return ids, kept, {k: x[None] for k, x in (segments | {"segment_count": count}).items()}

    def difference(self, expected: Outputs, actual: Outputs) -> float | None:
        reference, count = (
            self.task.found(expected)["panoptic"].to_detections(),
            actual["segment_count"],
        )
        names = [self.spec.classes[label] for label in reference["labels"]]
        classes, rles = to_json_value(actual["segment_classes"]), actual["segment_masks"]
        if count != len(names) or not all(
            any(name == classes[i] and masks_agree(rle, rles[i]) for i in range(count))
            for name, rle in zip(names, reference["masks"], strict=True)
        ):
            return np.inf
        difference = super().difference(expected, actual)
        return 0.0 if difference is None and count else difference

    def _merge(self, outputs: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        """Works as `segments.merge`, in the graph and for a batch of one image.

        Returns each pixel's slot or -1, and each slot's class or -1. There is a slot for each
        detection, and then one for each stuff class.
        """
        slots, stuff = self.task.max_detections, len(stuff_classes(self.spec))
        size, confident = outputs["size"][0], outputs["scores"][0] > self.task.merge_score

        def paste(index: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            mask = paste_mask(outputs, index)
            free = mask & (ids < 0)
            overlap = 1 - tf.math.count_nonzero(free) / tf.maximum(tf.math.count_nonzero(mask), 1)
            return index + 1, tf.where(free & (overlap <= self.task.merge_overlap), index, ids)

        count = tf.math.count_nonzero(confident, dtype=tf.int32)
        shapes = tf.TensorShape([]), tf.TensorShape([None, None])
        _, ids = tf.while_loop(lambda i, _: i < count, paste, (0, tf.fill(size, -1)), shapes)
        stuff_index = _resize_semantic(outputs) - SEMANTIC_OFFSET
        ids = tf.where((ids < 0) & (stuff_index >= 0), stuff_index + slots, ids)
        areas = tf.math.bincount(tf.reshape(ids + 1, [-1]), minlength=1 + slots + stuff)[1:]
        (height, width), area = tf.unstack(tf.cast(size, tf.float64)), self.task.stuff_area
        min_area = AUTO_STUFF_AREA * height * width if area == "auto" else np.float64(area)
        kept = (tf.range(slots + stuff) < slots) | (tf.cast(areas, tf.float64) >= min_area)
        stuff_labels = len(thing_classes(self.spec)) + tf.range(stuff)
        labels = tf.concat([outputs["labels"][0], stuff_labels], 0)
        return ids, tf.ensure_shape(tf.where((areas > 0) & kept, labels, -1), [slots + stuff])


def _resize_semantic(outputs: Tensors) -> tf.Tensor:
    """Resizes to the original image as Pillow's NEAREST does, which sums steps to find pixels."""
    labels, size, unpadded_size = (outputs[name][0] for name in ("semantic", "size", "shown"))
    for axis in (0, 1):
        step = unpadded_size[axis] / size[axis]
        positions = tf.cumsum(tf.concat([[step / 2], tf.fill([size[axis] - 1], step)], 0))
        labels = tf.gather(labels, tf.cast(positions, tf.int32), axis=axis)
    return labels
