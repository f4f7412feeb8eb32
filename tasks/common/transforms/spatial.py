"""Flips, shifts, scaling and rotation. Boxes, masks and keypoints move with the image."""

from __future__ import annotations

import math
from typing import Annotated

import numpy as np
from annotated_types import Ge, Le, Lt

from muster import ConfigError, Example, Facts, register
from muster.bounds import Check, Fraction, Natural, Positive
from muster.data.io import resample
from muster.data.structures.keypoints import layout
from muster.tasks.common.transforms.lists import traits
from muster.transforms import Context, move_annotations, warp, window_matrix


def _check_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("expected [min,max].")
    return bounds


Range = Annotated[tuple[Positive, Positive], Check(_check_order)]
Degrees = Annotated[float, Ge(0), Le(180)]


@register.transform
@traits("image or keypoints")
def flip(
    example: Example, rng: np.random.Generator, context: Context, /, *, probability: Fraction = 0.5
) -> Example:
    """A random horizontal flip. Keypoints named as a left and right pair swap.

    Args:
        probability: The probability of a flip.
    """
    return mirror(example, context) if rng.random() < probability else example


@register.transform
@traits("image")
def vertical_flip(
    example: Example, rng: np.random.Generator, context: Context, /, *, probability: Fraction = 0.5
) -> Example:
    """A random vertical flip, as suits aerial or microscope images.

    Args:
        probability: The probability of a flip.
    """
    if rng.random() >= probability:
        return example
    size = example["image"].shape[:2]
    moved = move_annotations(example, np.array([[1, 0, 0], [0, -1, size[0]]]), size)
    return _swap_sides({**moved, "image": example["image"][::-1]}, context)


def mirror(example: Example, context: Context) -> Example:
    """Flips an image with its annotations, or a sequence of poses, horizontally."""
    if "image" not in example:
        return _swap_sides({**example, "matrix": example["matrix"] * (-1, 1)}, context)
    size = example["image"].shape[:2]
    if not example.keys().isdisjoint(("boxes", "masks", "mask", "keypoints")):
        example = move_annotations(example, np.array([[-1, 0, size[1]], [0, 1, 0]]), size)
    return _swap_sides({**example, "image": resample.mirror(example["image"])}, context)


def _swap_sides(example: Example, context: Context) -> Example:
    if "keypoints" not in example or not (joints := Facts.of(context.spec).joints):
        return example
    order = layout(tuple(joints)).mirror
    swapped = {"keypoints": example["keypoints"][..., order, :]}
    return {**example, **swapped, "visible": example["visible"][..., order]}


@register.transform
@traits("image")
def shift(example: Example, rng: np.random.Generator, /, *, pixels: Natural = 4) -> Example:
    """Pads with black, and takes a random crop of the original size, as is usual for CIFAR-10.

    Args:
        pixels: The padding on each side.
    """
    height, width = size = example["image"].shape[:2]
    if pixels >= min(size):
        raise ConfigError(f"A shift of {pixels} pixels is too large for images of {size}.")
    top, left = rng.integers(2 * pixels + 1, size=2)
    padded = np.pad(example["image"], [(pixels, pixels), (pixels, pixels), (0, 0)])
    moved = move_annotations(example, np.array([[1, 0, pixels - left], [0, 1, pixels - top]]), size)
    return {**moved, "image": padded[top : top + height, left : left + width]}


@register.transform
@traits("image")
def scale_jitter(
    example: Example, rng: np.random.Generator, context: Context, /, *, range: Range = (0.8, 1.25)
) -> Example:
    """Scales the image to fit the model's input, times a random factor, and crops or pads it.

    Args:
        range: The factor's range, in which it is log-uniform. Large-scale jitter is [0.1,2].
    """
    size, canvas = np.array(example["image"].shape[:2]), np.array(context.size)
    scale = (canvas / size).min() * np.exp(rng.uniform(*np.log(range)))
    start = rng.random(2) * np.maximum(size - canvas / scale, 0)
    return warp(
        example, window_matrix([*start, *(start + canvas / scale)], context.size), context.size
    )


@register.transform
@traits("image")
def rotate(example: Example, rng: np.random.Generator, /, *, degrees: Degrees = 15.0) -> Example:
    """A random rotation about the centre. A box without a mask grows to hold its rotated corners.

    Args:
        degrees: The largest angle, in either direction.
    """
    return warp(example, about_centre(example, rotation(rng.uniform(-degrees, degrees))))


@register.transform
@traits("image")
def affine(
    example: Example,
    rng: np.random.Generator,
    /,
    *,
    degrees: Degrees = 10.0,
    translate: Fraction = 0.1,
    scale: Range = (0.9, 1.1),
    shear: Annotated[float, Ge(0), Lt(45)] = 5.0,
) -> Example:
    """A random rotation, translation, scaling and shear, about the centre.

    Args:
        degrees: The largest angle of the rotation, in either direction.
        translate: The largest translation, as a fraction of each side.
        scale: The range of the scale factor.
        shear: The largest angle of the shear along each axis, in degrees.
    """
    along_x, along_y = np.tan(np.radians(rng.uniform(-shear, shear, 2)))
    linear = rotation(rng.uniform(-degrees, degrees)) @ [[1, along_x], [along_y, 1]]
    matrix = about_centre(example, linear * np.exp(rng.uniform(*np.log(scale))))
    matrix[:, 2] += rng.uniform(-translate, translate, 2) * example["image"].shape[1::-1]
    return warp(example, matrix)


def rotation(degrees: float) -> np.ndarray:
    """Returns the matrix of an anticlockwise rotation, with y pointing down."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cosine, sine], [-sine, cosine]])


def about_centre(example: Example, linear: np.ndarray) -> np.ndarray:
    """Returns the affine map with this linear part that leaves the image's centre in place."""
    centre = np.array(example["image"].shape[1::-1]) / 2
    return np.column_stack([linear, centre - linear @ centre])
