"""Prediction and export for semantic segmentation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from muster import ConfigError, Example, Outputs, Signature, Tensors, tf, to_json_value
from muster.tasks.common import label_maps
from muster.tasks.common.image_graph.resize import resize
from muster.tasks.common.image_graph.serving import ImageServing
from muster.tasks.semantic.task import Semantic


class SemanticServing(ImageServing, task=Semantic):
    """Masks have the original image's size, after EXIF rotation."""

    settings = ("task.tile_*", "task.eval_transforms*")

    def blank(self) -> Example:
        shape = self.spec.input_shape
        return {"image": np.zeros(shape, np.uint8), "mask": np.zeros(shape[:2], np.int16)}

    def describe(self, example: Example, outputs: Outputs) -> dict[str, Any]:
        mask = self.task.to_mask(outputs)
        areas, segments = np.bincount(mask.ravel()), []
        for label in np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]:
            rle = {key: to_json_value(x) for key, x in label_maps.encode_rle(mask == label).items()}
            segments.append(
                {"class": self.spec.classes[label], "pixels": int(areas[label]), "mask": rle}
            )
        return {"width": mask.shape[1], "height": mask.shape[0], "segments": segments}

    def picture(self, example: Example, outputs: Outputs) -> np.ndarray:
        return label_maps.draw(example, [self.task.to_mask(outputs)], self.spec)

    def encode_mask(self, example: Example, outputs: Outputs) -> bytes:
        return label_maps.to_png(self.task.to_mask(outputs), self.spec)

    def decode_scale(self, size: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.constant(self.spec.input_shape[:2], tf.float64) / size)

    def preprocess(self, pixels: tf.Tensor, size: tf.Tensor) -> Tensors:
        return {"input": resize(pixels, self.spec.input_shape[:2]), "size": size}

    def signatures(self) -> Mapping[str, Signature]:
        if size := self.task.tile_size:
            raise ConfigError(
                f"task.tile_size={size}: an export cannot slide a window over an image. To export "
                "a model that takes one window at a time, add task.tile_size=null."
            )
        return super().signatures()

    def exported(self, outputs: Tensors) -> Tensors:
        logits = tf.image.resize(outputs["logits"], tf.cast(outputs["size"][0], tf.int32))
        return {"mask": tf.argmax(logits, axis=-1, output_type=tf.int32)}

    def restore_predictions(self, outputs: Outputs) -> Any:
        return {"mask": outputs["mask"]}

    def difference(self, expected: Outputs, actual: Outputs) -> float | None:
        """Returns the fraction of the pixels that differ."""
        mask = self.task.to_mask(expected)
        return (
            float(np.mean(mask != actual["mask"])) if mask.shape == actual["mask"].shape else np.inf
        )
