"""The base class for serving images. An export accepts an encoded file or raw pixels."""

from __future__ import annotations

import abc
import dataclasses
import io
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from muster import DataError, Example, Serving, Signature, Tensors, tf
from muster.data.formats.unlabelled import as_array
from muster.data.io import embedded, images
from muster.data.io.pixels import Range, to_rgb
from muster.tasks.common.image_graph import decode
from muster.tasks.common.image_graph.resize import image_size, resize
from muster.tasks.common.transforms import lists


class ImageServing(Serving):
    """Serves a task whose examples hold an image in `field`."""

    suffixes: ClassVar[Sequence[str]] = images.SUFFIXES
    takes_frames: ClassVar[bool] = True
    field: ClassVar[str] = "image"

    @abc.abstractmethod
    def decode_scale(self, size: tf.Tensor) -> tf.Tensor:
        """Returns the scale that `Task.prepare` passes to `images.load` for this size. Traced."""

    @abc.abstractmethod
    def preprocess(self, pixels: tf.Tensor, size: tf.Tensor) -> Tensors:
        """Repeats in the graph what `Task.prepare` does after `images.load`."""

    def read(self, source: Any) -> Example | Sequence[Example | DataError]:
        if isinstance(source, Image.Image) and source.mode[0] in "IF" and self._pixel_range:
            source = to_rgb(ImageOps.exif_transpose(source), self._pixel_range)
        if not isinstance(source, Path):
            return {self.field: as_image(source)}
        if (file := images.probe(source)).ends_early:
            logging.getLogger("muster").info(
                "%s lacks its last bytes, and is used as it is.", source
            )
        if file.loses_contrast and not self._pixel_range:
            message = (
                "%s loses most of its contrast in 8 bits, and the run has no data.pixel_range."
            )
            logging.getLogger("muster").warning(message, source)
        return {self.field: dataclasses.replace(file, pixel_range=self._pixel_range)}

    @property
    def _pixel_range(self) -> Range | None:
        bounds = self.data.get("pixel_range")
        return (bounds[0], bounds[1]) if isinstance(bounds, list) else None

    def signatures(self) -> Mapping[str, Signature]:
        lists.refuse_in_export(names := self.task.eval_transforms)

        def from_file(inputs: Tensors) -> Tensors:
            read = partial(decode.from_file, inputs["image"], pixel_range=self._pixel_range)
            if names:  # They get the whole image.
                pixels, _ = read(lambda _: tf.ones([], tf.float64))
                return from_pixels({"pixels": pixels})
            return self.preprocess(*read(self.decode_scale))

        def from_pixels(inputs: Tensors) -> Tensors:
            pixels = lists.repeat_in_graph(names, decode.to_rgb(inputs["pixels"]))
            return self.preprocess(pixels, image_size(pixels))

        file, pixels = tf.TensorSpec([], tf.string), tf.TensorSpec([None, None, None], tf.uint8)
        return {
            "serving_default": Signature({"image": file}, from_file, self._as_bytes),
            "pixels": Signature(
                {"pixels": pixels}, from_pixels, self._as_pixels, self._array_trials
            ),
        }

    def onnx_signature(self) -> Signature | None:
        """ONNX decodes no files. It takes their pixels, and shrinks them as reading a file does."""
        signature = self.signatures()["pixels"]

        def prepare(inputs: Tensors) -> Tensors:
            size = image_size(pixels := decode.to_rgb(inputs["pixels"]))
            shrunk = resize(pixels, decode.shrink_size(size, self.decode_scale))
            return self.preprocess(shrunk, size)

        shrinks = not self.task.eval_transforms  # They get the whole image.
        prepare_own = prepare if shrinks else signature.prepare
        return dataclasses.replace(signature, prepare=prepare_own, trials=self._png_trials)

    def trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        """Returns each image as a file, and the first as a large, rotated JPEG too."""
        height, width = self.spec.input_shape[:2]
        sources = [example[self.field] for example in examples] or _random_images(height, width)
        cases: list[Any] = []
        for number, source in enumerate(sources):
            cases.append(source)
            if self._as_bytes({self.field: source}) is None:
                cases[-1] = scratch / f"{number}.png"
                cases[-1].write_bytes(images.to_png(images.load(source)))
        large = ImageOps.contain(images.load(cases[0]), (5 * width, 5 * height))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        large.transpose(Image.Transpose.ROTATE_90).save(scratch / "rotated.jpg", exif=exif)
        return [{self.field: source} for source in (*cases, scratch / "rotated.jpg")]

    def _as_bytes(self, example: Example) -> dict[str, Any] | None:
        source = example[self.field]
        if isinstance(source, np.ndarray) or not getattr(source, "upright", True):
            return None
        if getattr(source, "ends_early", False):  # TensorFlow refuses it.
            return None
        path = source.path if isinstance(source, images.ImageFile) else Path(source)
        with embedded.open_source(path) as file:
            content = file.read()
        # TensorFlow rounds CMYK to RGB differently, which should not fail the export's check.
        is_exact = decode.is_decodable(content) and Image.open(io.BytesIO(content)).mode != "CMYK"
        return {"image": content} if is_exact else None

    def _as_pixels(self, example: Example) -> dict[str, Any]:
        source = example[self.field]
        is_image = isinstance(source, np.ndarray) and source.ndim == 3
        return {"pixels": source if is_image else np.asarray(images.load(source))}

    def _array_trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        sources = [x[self.field] for x in examples] or _random_images(*self.spec.input_shape[:2])
        return [{self.field: np.asarray(images.load(source))} for source in sources]

    def _png_trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        """A large JPEG would be decoded at a smaller size, which gives slightly other pixels."""
        files = []
        for number, trial in enumerate(self._array_trials(examples, scratch)):
            files.append(scratch / f"pixels-{number}.png")
            files[-1].write_bytes(images.to_png(trial[self.field]))
        return [{self.field: file} for file in files]


def as_image(value: Any) -> np.ndarray:
    """Validates a caller's array or Pillow image, and returns its pixels."""
    if isinstance(value, Image.Image):
        value = ImageOps.exif_transpose(value)
        if value.mode[0] not in "IF":  # Converting would clip these modes of over 8 bits.
            value = value.convert("RGBA" if value.has_transparency_data else "RGB")
    pixels = as_array(value)
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if pixels.dtype != np.uint8 or not has_image_shape or not pixels.size:
        raise DataError(
            "an image must be uint8 of the shape [height, width] or [height, width, channels], "
            f"not {pixels.dtype} of {list(pixels.shape)}"
        )
    return pixels


def _random_images(height: int, width: int) -> list[np.ndarray]:
    """Returns smooth noise at the model's input size, and as a smaller and a larger image."""
    rng = np.random.default_rng(0)
    sizes = [(width, height), (width // 2 + 1, height - 1), (3 * width + 1, 2 * height)]
    noise = (Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)) for _ in sizes)
    return [np.asarray(image.resize(size)) for image, size in zip(noise, sizes, strict=True)]
