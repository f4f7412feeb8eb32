"""Crops that resize an image to the model's input. They decode no more of a file than they need."""

from __future__ import annotations

import math
from typing import Annotated, Any

import numpy as np
from annotated_types import Gt, Le
from PIL import Image

from muster import Example, register, tf
from muster.data.io import images, resample
from muster.tasks.common.transforms.lists import traits
from muster.tasks.common.transforms.spatial import mirror
from muster.transforms import Context, move_annotations, window_matrix

CropFraction = Annotated[float, Gt(0), Le(1)]

BICUBIC_MARGIN = 2
_MAX_LOG_ASPECT = math.log(4 / 3)


@register.transform
@traits("image", reads_files=True)
def random_resized_crop(
    example: Example,
    rng: np.random.Generator,
    context: Context,
    /,
    *,
    min_area: CropFraction = 0.35,
    flip: bool = False,
) -> Example:
    """A crop with a random place, area and aspect ratio, resized to the model's input.

    Args:
        min_area: The least area, as a fraction of the largest crop that fits.
        flip: Also flip half of the crops horizontally.
    """
    # Plain floats and a single draw: for a small image, NumPy's overhead would be most of the cost.
    flips, size = flip and rng.random() < 0.5, context.size
    height, width = images.size_of(example["image"])
    fit = max(size[0] / height, size[1] / width)
    pixels = images.load_reduced(example["image"], fit / math.sqrt(min_area))
    aspect, zoom, y, x = rng.random(4).tolist()
    stretch = math.exp((2 * _MAX_LOG_ASPECT * aspect - _MAX_LOG_ASPECT) / 2)
    side = math.sqrt(min_area + (1 - min_area) * zoom)
    rows = _to_slice(*_crop_range(size[0] / fit * side * stretch / height, y, pixels.shape[0]))
    columns = _to_slice(*_crop_range(size[1] / fit * side / stretch / width, x, pixels.shape[1]))
    window = rows.start, columns.start, rows.stop, columns.stop
    cropped = resample.resize(pixels[rows, columns], *size)
    example = _replace_image(example, cropped, window, pixels.shape[:2])
    return mirror(example, context) if flips else example


@register.transform
@traits("image", reads_files=True)
def random_crop(
    example: Example, rng: np.random.Generator, context: Context, /, *, area: CropFraction = 1.0
) -> Example:
    """A crop of one size at a random place, resized to the model's input.

    Args:
        area: The crop's area, as a fraction of the largest crop that fits.
    """
    return crop(example, context.size, area, *rng.random(2).tolist())


def _center_crop_in_graph(image: tf.Tensor, /, *, fraction: float) -> tf.Tensor:
    size = tf.shape(image)[:2]
    margin = tf.cast(tf.cast(size, tf.float64) * ((1 - fraction) / 2), tf.int32)
    return image[margin[0] : size[0] - margin[0], margin[1] : size[1] - margin[1]]


@register.transform(in_graph=_center_crop_in_graph)
@traits("image")
def center_crop(example: Example, /, *, fraction: CropFraction = 0.875) -> Example:
    """Cuts off the same margin on opposite sides, without resizing.

    Args:
        fraction: The fraction of each side to keep.
    """
    height, width = example["image"].shape[:2]
    top, left = (int(side * ((1 - fraction) / 2)) for side in (height, width))
    pixels = example["image"][top : height - top, left : width - left]
    return _replace_image(example, pixels, (top, left, height - top, width - left), (height, width))


def crop(
    example: Example,
    size: tuple[int, ...],
    area: float,
    y: float = 0.5,
    x: float = 0.5,
    *,
    bicubic: bool = False,
) -> Example:
    """Returns a crop that is resized to `size`, by default at the centre, as in evaluation.

    Args:
        example: Its `image` is anything that `images.load` takes.
        size: Height and width of the result.
        area: The crop's area as a fraction of the largest crop that fits.
        y: Its place, from 0 at the top to 1 at the bottom.
        x: Likewise from the left.
        bicubic: Whether to interpolate so, from a file that is decoded large enough to stay sharp.
    """
    height, width = images.size_of(example["image"])
    fit, side = max(size[0] / height, size[1] / width), math.sqrt(area)
    image = images.load(example["image"], fit / side * (BICUBIC_MARGIN if bicubic else 1))
    top, bottom = _crop_range(size[0] / fit * side / height, y, image.height)
    left, right = _crop_range(size[1] / fit * side / width, x, image.width)
    method = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    resized = image.resize((size[1], size[0]), method, (left, top, right, bottom))
    return _replace_image(
        example, np.asarray(resized), (top, left, bottom, right), image.size[::-1]
    )


def _replace_image(example: Example, pixels: np.ndarray, window: Any, decoded: Any) -> Example:
    """`window` is the crop's top, left, bottom and right in the image at its `decoded` size."""
    if not example.keys().isdisjoint(("boxes", "masks", "mask", "keypoints")):
        scale = np.divide(images.size_of(example["image"]), decoded)
        matrix = window_matrix(np.tile(scale, 2) * window, pixels.shape[:2])
        example = move_annotations(example, matrix, pixels.shape[:2])
    return {**example, "image": pixels}


def _to_slice(start: float, end: float) -> slice:
    """Rounds a crop to whole pixels, of which it keeps at least one."""
    stop = max(round(end), 1)
    return slice(min(round(start), stop - 1), stop)


def _crop_range(fraction: float, position: float, length: int) -> tuple[float, float]:
    """Returns the start and end of a crop along one axis. `position` runs from 0 to 1."""
    if fraction >= 1:
        return 0, length
    start = (1 - fraction) * position
    return start * length, min(start + fraction, 1) * length
