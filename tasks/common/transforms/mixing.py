"""Transforms that combine examples: mosaic on the host, and Mixup and CutMix on the device."""

from __future__ import annotations

import itertools

import numpy as np

from muster import Batch, Example, Facts, register, tf
from muster.bounds import Positive
from muster.data.io import images
from muster.tasks.common.transforms.lists import traits
from muster.tasks.common.transforms.spatial import Range
from muster.transforms import OBJECT_FIELDS, Context, move_annotations, warp, window_matrix


@register.transform
@traits("image", combines=4)
def mosaic(
    example: Example, rng: np.random.Generator, context: Context, /, *, scale: Range = (0.5, 1.0)
) -> Example:
    """Four examples that meet at a random point of the model's input. Class labels mix by area.

    Args:
        scale: The range of each image's size, as a multiple of the size that fits the input.
    """
    canvas = np.array(context.size)
    point = np.clip(rng.uniform(0.25, 0.75, 2) * canvas, 1, canvas - 1).astype(int)
    sources = [example, *(context.sample(rng) for _ in range(3))]
    image, tiles, areas = np.empty((*canvas, 3), np.uint8), [], []
    for source, is_after in zip(sources, itertools.product((False, True), repeat=2), strict=True):
        start, stop = np.where(is_after, point, 0), np.where(is_after, canvas, point)
        size, space = np.array(source["image"].shape[:2]), stop - start
        factor = (canvas / size).min() * rng.uniform(*scale)
        # An image that is too small touches the point, and one that is too large is cropped.
        excess = size - space / factor
        corner = np.where(excess > 0, rng.random(2) * excess, np.where(is_after, 0, excess))
        matrix = window_matrix([*corner, *(corner + space / factor)], space.tolist())
        tile = warp(source, matrix, space.tolist())
        image[start[0] : stop[0], start[1] : stop[1]] = images.load(tile["image"])
        tiles.append(
            move_annotations(tile, np.column_stack([np.eye(2), start[::-1]]), context.size)
        )
        areas.append(np.minimum(size * factor, space).prod())
    merged = {**example, "image": image}
    if "boxes" in example:
        names = (name for name in OBJECT_FIELDS if name in tiles[0])
        merged |= {name: np.concatenate([tile[name] for tile in tiles]) for name in names}
    if "mask" in example:  # Each tile's is -1 beyond its quarter.
        merged["mask"] = np.max([tile["mask"] for tile in tiles], axis=0)
    if "label" in example:
        labels = np.array([source["label"] for source in sources])
        is_multi = Facts.of(context.spec).labels == "multi"
        label = labels.max(axis=0) if is_multi else np.average(labels, 0, areas)
        merged["label"] = label.astype(np.float32)
    return merged


@register.transform
@traits("label", "image or input", reads_files=True, mixes=True)
def mixup(example: Example, rng: np.random.Generator, /, *, alpha: Positive = 0.2) -> Example:
    """Mixup: blends pairs of a batch's examples, and their labels. It runs last, on the device.

    Args:
        alpha: The ratio is drawn from Beta(alpha, alpha), once for each batch.
    """
    return _add_mix(example, draw_mix_parameters(alpha, 0, rng), rng)


@register.transform
@traits("label", "image", reads_files=True, mixes=True)
def cutmix(example: Example, rng: np.random.Generator, /, *, alpha: Positive = 1.0) -> Example:
    """CutMix: pastes in a patch of another example. With `mixup` too, each batch picks one.

    Args:
        alpha: The patch's area is drawn from Beta(alpha, alpha), once for each batch.
    """
    return _add_mix(example, draw_mix_parameters(0, alpha, rng), rng)


def _add_mix(example: Example, draws: np.ndarray, rng: np.random.Generator) -> Example:
    return example if "mix" in example and rng.random() < 0.5 else {**example, "mix": draws}


def mix_of(example: Example, rng: np.random.Generator) -> np.ndarray:
    """Returns the example's draws, or ones that leave it as it is. Every example needs some."""
    return example["mix"] if "mix" in example else np.array([rng.random(), 1, 0, 0, 0], np.float32)


def mix_examples(batch: Batch) -> Batch:
    """Mixes a batch with `mix`, and adds the partners' labels (`other`) and lambda (`share`)."""
    if "mix" not in batch:
        return batch
    mixed, partners, ratio = mix_batch(batch["input"], batch["mix"])
    return {**batch, "input": mixed, "other": tf.gather(batch["label"], partners), "share": ratio}


def draw_mix_parameters(mixup: float, cutmix: float, rng: np.random.Generator) -> np.ndarray:
    """Returns a sort key, the mixing ratio (lambda), whether to use CutMix, and its patch centre.

    The key pairs up the examples. A batch takes the other values from its first example. With
    both methods on, half of the batches get each.
    """
    is_cutmix = bool(cutmix) and (not mixup or rng.random() < 0.5)
    alpha = cutmix if is_cutmix else mixup
    return np.array([rng.random(), rng.beta(alpha, alpha), is_cutmix, *rng.random(2)], np.float32)


def mix_batch(inputs: tf.Tensor, draws: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Applies Mixup or CutMix on the device. Returns the inputs, partner indices and lambda."""
    inputs = tf.cast(inputs, tf.float32)
    partners = tf.argsort(draws[:, 0])
    _, ratio, is_cutmix, *centre = tf.unstack(draws[0])
    keep = ratio
    if inputs.shape.rank >= 4:
        half = tf.sqrt(1 - ratio) / 2
        rows, columns = (
            tf.abs((tf.range(side, dtype=tf.float32) + 0.5) / side - middle) < half
            for side, middle in zip(inputs.shape[-3:-1], centre, strict=True)
        )
        outside = 1 - tf.cast(rows[:, None, None] & columns[:, None], tf.float32)
        keep = tf.where(is_cutmix > 0, outside, ratio)
    # The image's edge may clip the patch, so the label's weight is the area that really remains.
    return keep * inputs + (1 - keep) * tf.gather(inputs, partners), partners, tf.reduce_mean(keep)
