"""Prediction and export for instance segmentation, with masks pasted and encoded in the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from muster import TOLERANCE, Outputs, Signature, Tensors, tf
from muster.data.structures.masks import Rle, decode_rle
from muster.data.structures.masks import encode_rle as encode_on_host
from muster.tasks.detection.metrics import Detections
from muster.tasks.detection.serving import ObjectServing
from muster.tasks.instance.task import Instance

_MAX_DIGITS = 7  # of five bits each, for a run of up to 2^34 pixels


class InstanceServing(ObjectServing, task=Instance):
    """An export returns masks as RLE, so that images of different sizes can share a batch."""

    settings: ClassVar[Sequence[str]] = (*ObjectServing.settings, "task.proposal_nms_iou")

    def exported(self, outputs: Tensors) -> Tensors:
        results = {**super().exported(outputs), "size": outputs["size"]}
        if self.task.masks:
            count, slots = outputs["count"][0], self.task.max_detections
            results["masks"] = encode_rles(partial(paste_mask, outputs), count, slots)[None]
        return results

    def onnx_signature(self) -> Signature | None:
        signature = super().onnx_signature()
        return signature and dataclasses.replace(signature, exported=self.export_dense)

    def export_dense(self, outputs: Tensors) -> Tensors:
        """ONNX cannot write RLE, so it gets a boolean mask for each detection, without padding."""
        results = {**ObjectServing.exported(self, outputs), "size": outputs["size"]}
        if self.task.masks:
            results["masks"] = paste_mask(outputs, tf.range(outputs["count"][0]))[None]
        return results

    def read_exported(self, outputs: Outputs) -> Detections:
        detections = dict(super().read_exported(outputs))
        if self.task.masks:
            masks = outputs["masks"][: outputs["count"]]
            size = outputs["size"].tolist()
            detections["masks"] = [encode_on_host(read_mask(x, size)) for x in masks]
        return detections

    def pairwise_distances(self, reference: Detections, export: Detections) -> np.ndarray:
        distances = super().pairwise_distances(reference, export)
        if self.task.masks:
            for i, j in np.argwhere(distances <= TOLERANCE):
                distances[i, j] += not masks_agree(reference["masks"][i], export["masks"][j])
        return distances


def read_mask(exported: Any, size: Sequence[int]) -> np.ndarray:
    """Takes an export's mask: the `counts` of an RLE, or an array."""
    is_dense = isinstance(exported, np.ndarray)
    return exported if is_dense else decode_rle({"size": size, "counts": exported})


def masks_agree(rle: Rle, exported: Any) -> bool:
    """Compares a mask with an exported one, allowing for pixels with a probability near 0.5."""
    reference, export = decode_rle(rle), read_mask(exported, rle["size"])
    return bool(np.count_nonzero(reference != export) <= 2 + np.count_nonzero(reference) / 100)


def paste_mask(outputs: Tensors, index: tf.Tensor) -> tf.Tensor:
    """Works as `masks.paste_mask` for one detection or several, in a batch of one image."""
    probabilities, size = tf.gather(outputs["masks"][0], index), outputs["size"][0]
    weights, box = [], tf.cast(tf.gather(outputs["boxes"][0], index), tf.float64)
    for axis, cells in enumerate(probabilities.shape[-2:]):
        low, high = box[..., axis : axis + 1], box[..., axis + 2 : axis + 3]
        pixels = tf.cast(tf.range(size[axis]), tf.float64)
        points = (pixels + 0.5 - low) / tf.maximum(high - low, 1e-6) * cells - 0.5
        bilinear = tf.nn.relu(
            1 - tf.abs(tf.expand_dims(points, -1) - np.arange(cells, dtype=float))
        )
        inside = tf.cast((pixels + 1 > low) & (pixels < high), tf.float64)
        weights.append(tf.cast(tf.expand_dims(inside, -1) * bilinear, tf.float32))
    return tf.matmul(weights[0] @ probabilities, weights[1], transpose_b=True) > 0.5


def encode_rle(mask: tf.Tensor) -> tf.Tensor:
    """Returns the `counts` string of a mask's run-length encoding (RLE), as COCO compresses it.

    Runs go down the columns, and start with background. From the fourth on, a run is stored as its
    difference from the run two before it, in signed five-bit digits with a continuation bit.
    """
    flat = tf.reshape(tf.transpose(mask), [-1])
    changes = tf.where(flat != tf.concat([[False], flat[:-1]], 0))[:, 0]
    edges = tf.concat([[0], changes, [tf.size(flat, tf.int64)]], 0)
    runs = edges[1:] - edges[:-1]
    numbers = runs - tf.pad(runs[1:], [[3, 0]])[: tf.size(runs)]
    shifted = tf.bitwise.right_shift(numbers[:, None], 5 * tf.range(_MAX_DIGITS, dtype=tf.int64))
    continues = (shifted < -16) | (shifted > 15)
    written = tf.pad(continues[:, :-1], [[0, 0], [1, 0]], constant_values=True)
    characters = tf.cast(shifted % 32, tf.int32) + 32 * tf.cast(continues, tf.int32) + 48
    return tf.strings.unicode_encode(tf.boolean_mask(characters, written), "UTF-8")


def encode_rles(get_mask: Callable[..., tf.Tensor], count: tf.Tensor, slots: int) -> tf.Tensor:
    """Encodes `count` masks and pads with "". Only one full-size mask is in memory at a time."""
    rles = tf.map_fn(
        lambda i: tf.cond(i < count, lambda: encode_rle(get_mask(i)), lambda: tf.constant("")),
        tf.range(slots),
        parallel_iterations=1,
        fn_output_signature=tf.TensorSpec([], tf.string),
    )
    return tf.ensure_shape(rles, [slots])
