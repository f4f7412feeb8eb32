from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from muster import DataError, Example, Facts, Outputs, Signature, Tensors, tf
from muster.data.formats import unlabelled
from muster.data.io import drawing, images
from muster.tasks.classification.sources import as_pixels
from muster.tasks.classification.task import Classification
from muster.tasks.common.image_graph import decode
from muster.tasks.common.image_graph.resize import image_size, resize
from muster.tasks.common.image_graph.serving import ImageServing, as_image
from muster.tasks.common.labels import pictures
from muster.tasks.common.labels.serving import LabelServing
from muster.tasks.common.transforms import crops, lists


class ClassificationServing(LabelServing, ImageServing, task=Classification):
    """Takes images, or arrays of the training shape if the run was not trained on 8-bit images."""

    suffixes = (*images.SUFFIXES, *unlabelled.SUFFIXES)
    settings = ("task.eval_crop", "task.eval_interpolation", "task.eval_transforms*")
    any_batch = True
    field = "input"

    def blank(self) -> Example:
        dtype = np.uint8 if self._takes_images else np.float32
        return {"input": np.zeros(self.spec.input_shape, dtype), "label": 0}

    def read(self, source: Any) -> Example | Sequence[Example | DataError]:
        if not self._takes_images:
            like = {"input": self.blank()["input"]}
            return unlabelled.split_into_examples({"input": unlabelled.load_inputs(source)}, like)
        is_file = isinstance(source, Path) and not unlabelled.is_array_file(source)
        if is_file or isinstance(source, Image.Image):
            return super().read(source)
        array = unlabelled.load_inputs(source)
        is_single = array.ndim < 3 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
        if is_single and array.dtype == np.uint8:
            return {"input": as_image(array)}
        if not array.size or not (rows := as_pixels({"": array[None] if is_single else array})):
            raise DataError(f"{array.dtype} of the shape {list(array.shape)} holds no 8-bit images")
        return {"input": rows[""][0]} if is_single else [{"input": row} for row in rows[""]]

    def draws(self) -> bool:
        return self._takes_images

    def picture(self, example: Example, outputs: Outputs) -> np.ndarray:
        size = images.size_of(example["input"])
        scale = drawing.choose_scale(example, size, pictures.TILE_SIZE)
        pixels = np.asarray(images.load(example["input"], scale))
        picture = pictures.draw_frames(pixels[None], round(scale * max(size)))
        return pictures.add_prediction(picture, outputs["probabilities"], self.spec)

    def signatures(self) -> Mapping[str, Signature]:
        if self._takes_images:
            return super().signatures()
        return {"serving_default": self.lite_signature()}

    def onnx_signature(self) -> Signature | None:
        return super().onnx_signature() if self._takes_images else self.lite_signature()

    def lite_signature(self) -> Signature:
        lists.refuse_in_export(self.task.eval_transforms, "it takes inputs that are ready")
        name, dtype = ("pixels", tf.uint8) if self._takes_images else ("input", tf.float32)
        return Signature(
            {name: tf.TensorSpec(self.spec.input_shape, dtype)},
            lambda inputs: {"input": inputs[name]},
            lambda example: {name: self.task.prepare(example, self.spec, None)["input"]},
        )

    def trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        if self._takes_images:
            return super().trials(examples, scratch)
        return examples or unlabelled.random_examples({"input": self.blank()["input"]})

    def decode_scale(self, size: tf.Tensor) -> tf.Tensor:
        scale = self._cover_scale(size) / tf.constant(self.task.eval_crop, tf.float64)
        return scale * crops.BICUBIC_MARGIN if self._is_bicubic else scale

    def preprocess(self, pixels: tf.Tensor, size: tf.Tensor) -> Tensors:
        """Does in the graph what `crops.crop` does in evaluation."""
        shape = self.spec.input_shape[:2]
        side = tf.constant(self.task.eval_crop, tf.float64)
        crop = tf.constant(shape, tf.float64) / self._cover_scale(size) * side
        fraction = tf.minimum(crop / size, 1)
        start = (1 - fraction) * 0.5
        window = (start * image_size(pixels), tf.minimum(start + fraction, 1) * image_size(pixels))
        pixels = resize(pixels, shape, window, bicubic=self._is_bicubic)
        return {"input": decode.to_grey(pixels) if self.spec.input_shape[2] == 1 else pixels}

    @property
    def _is_bicubic(self) -> bool:
        return bool(self.task.eval_interpolation == "bicubic")

    @property
    def _takes_images(self) -> bool:
        return bool(Facts.of(self.spec).pixels)

    def _cover_scale(self, size: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.constant(self.spec.input_shape[:2], tf.float64) / size)
