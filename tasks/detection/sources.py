"""Data sources for detection."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge

from muster import ConfigError, Data, DataSpec, Facts, register
from muster.bounds import PathOrUrl, PositiveInt
from muster.data import indexing
from muster.data.discovery.paths import PathSetting
from muster.data.formats.detection import autodetect
from muster.data.formats.detection.annotations import BoxFormat
from muster.data.formats.detection.dataset import BoxIndex
from muster.data.formats.detection.registered import RegisteredFormat
from muster.data.structures.boxes import box_areas
from muster.data.synthetic import digits

Side = Annotated[int, Ge(32)]
ImageSize = Side | tuple[Side, Side] | Literal["auto"]

_MAX_AUTO_SIZE, _MAX_SIZE_FOR_OBJECTS = 384, 1024


@register.data
def boxes(
    trained: DataSpec | None,
    /,
    *,
    path: PathOrUrl | None = None,
    annotations: PathSetting = None,
    images: PathSetting = None,
    image_size: ImageSize = "auto",
    object_size: PositiveInt | None = None,
    format: Literal["auto"] | Annotated[str, register.choice("annotation_format")] = "auto",
) -> Data:
    """Images with bounding boxes, in an auto-detected format. Without a path, the digit scenes.

    Args:
        path: The dataset's folder, or one annotation file.
        annotations: The annotation file or folder, or one per split: {train:a.json,val:b.json}.
        images: The image folder, or one per split, if the images are not beside the annotations.
        image_size: The model's input size, as one number or [height,width]. `auto` follows the
            images' aspect ratio, with at most 384 pixels on the longer side.
        object_size: Lets an `auto` size grow until nine in ten objects are this many pixels wide
            and high, up to the images' own size or 1024.
        format: A plug-in's annotation format, whose settings are then `data.format.*`. `auto`
            detects the format among Muster's and all of those, with their default settings.
    """
    if not (path or annotations or images):
        if format != "auto":
            raise ConfigError(f"data.format={format}: this needs data.path.")
        return scenes(image_size=image_size)
    formats = dict(autodetect.FORMATS) if format == "auto" else {}
    for name in register.names("annotation_format") if format == "auto" else [format]:
        formats[str(name)] = RegisteredFormat(register.part("annotation_format", name)())
    return read_boxes(path, formats, image_size, trained, annotations, images, object_size)


def _register_format(entry: str, name: str, reader: BoxFormat) -> None:
    def source(
        trained: DataSpec | None,
        /,
        *,
        path: PathOrUrl,
        annotations: PathSetting = None,
        images: PathSetting = None,
        image_size: ImageSize = "auto",
    ) -> Data:
        """Bounding boxes in the {} format, even if the folder holds others too.

        Args:
            path: The dataset's folder, or one annotation file.
            annotations: As for `data=boxes`.
            images: As for `data=boxes`.
            image_size: As for `data=boxes`.
        """
        return read_boxes(path, {name: reader}, image_size, trained, annotations, images)

    source.__doc__ = str(source.__doc__).format(name)
    register.data(name=entry)(source)


for _entry, _format in autodetect.FORMATS_BY_SOURCE.items():
    _register_format(_entry, *_format)


@register.data
def scenes(
    *, train: PositiveInt = 20000, validation: PositiveInt = 200, image_size: ImageSize = "auto"
) -> Data:
    """Built-in synthetic scenes of handwritten digits. Validation uses held-out digits.

    Args:
        train: Number of training scenes.
        validation: Number of validation scenes.
        image_size: The model's input size. `auto` is 128, the size of the scenes.
    """
    shape = _input_shape(digits.SIDE if image_size == "auto" else image_size)
    facts = Facts(max_objects=digits.MAX_DIGITS, mirrors=False)
    spec = DataSpec(shape, digits.CLASSES, facts=facts.to_dict())
    sizes = {"train": train, "validation": validation}
    splits = {name: digits.Scenes(name, size) for name, size in sizes.items()}
    return Data(spec, splits, "digit scenes", fingerprint=f"digit-scenes-1-{train}-{validation}")


def read_boxes(
    path: Path | None,
    formats: Mapping[str, BoxFormat],
    image_size: ImageSize,
    trained: DataSpec | None,
    annotations: PathSetting,
    images: PathSetting,
    object_size: int | None = None,
) -> Data:
    """Reads the dataset at `path`, which must be in exactly one of `formats`."""
    if not (path or annotations):
        raise ConfigError("data.images: this needs data.annotations or data.path.")
    index, description = autodetect.read(path, annotations, images, formats, trained)
    if image_size == "auto" and trained:
        shape = _input_shape(trained.input_shape[:2])
    elif image_size == "auto":
        limit = _find_size_for_objects(index, object_size) if object_size else _MAX_AUTO_SIZE
        shape = _input_shape(_auto_size(index.sizes(), limit))
    else:
        shape = _input_shape(image_size)
    spec = DataSpec(shape, tuple(index.class_ids), tuple(index.class_ids.values()))
    if indexing.was_lazy(index.fingerprint) and not any(x.masks for x in index.splits.values()):
        # The task would otherwise walk over every example to count them.
        spec = Facts(max_objects=max(x.max_objects() for x in index.splits.values())).add_to(spec)
    guesses = {"data.image_size": list(shape[:2])} if image_size == "auto" else {}
    return Data(spec, index.splits, description, index.fingerprint, index.problems, guesses)


def _input_shape(size: int | tuple[int, ...]) -> tuple[int, ...]:
    return (size, size, 3) if isinstance(size, int) else (*size, 3)


def _find_size_for_objects(index: BoxIndex, object_size: int) -> float:
    """Returns the longer side at which the small objects of the training split have that size."""
    split = index.splits.get("train") or next(iter(index.splits.values()))
    longer = np.repeat(split.sizes().max(axis=1), np.diff(split.starts))
    shares = np.sqrt(box_areas(split.columns["boxes"])) / longer
    needed = object_size / np.quantile(shares, 0.1) if len(shares) else 0
    return float(np.clip(needed, _MAX_AUTO_SIZE, _MAX_SIZE_FOR_OBJECTS))


def _auto_size(sizes: np.ndarray, limit: float) -> tuple[int, ...]:
    """Returns a height and width that nine in ten images fill along their longer side."""
    longer = sizes.max(axis=1, keepdims=True)
    shape = np.quantile(sizes / longer, 0.9, axis=0) * min(np.median(longer), limit)
    return tuple(32 * math.ceil(side / 32 - 1e-6) for side in shape)
