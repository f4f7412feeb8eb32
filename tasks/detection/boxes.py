"""Box geometry, matching and coding on the device, with static shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from muster.contracts import Batch, tf

BACKGROUND = -1
IGNORED = -2

_LARGEST_LOG_RATIO = math.log(1000 / 16)


def iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Intersection over union of two sets of boxes whose leading axes broadcast."""
    return iou_of_sides(tf.unstack(first, axis=-1), tf.unstack(second, axis=-1))


def iou_of_sides(first: Sequence[tf.Tensor], second: Sequence[tf.Tensor]) -> tf.Tensor:
    """The same, of boxes that are given as their tops, lefts, bottoms and rights."""
    (a_top, a_left, a_bottom, a_right), (b_top, b_left, b_bottom, b_right) = first, second
    height = tf.nn.relu(tf.minimum(a_bottom, b_bottom) - tf.maximum(a_top, b_top))
    width = tf.nn.relu(tf.minimum(a_right, b_right) - tf.maximum(a_left, b_left))
    both = height * width
    areas = (a_bottom - a_top) * (a_right - a_left) + (b_bottom - b_top) * (b_right - b_left)
    return tf.math.divide_no_nan(both, areas - both)


def match(
    anchors: tf.Tensor, objects: tf.Tensor, present: tf.Tensor, positive: float, negative: float
) -> tf.Tensor:
    """For each image and anchor: the index of its object, BACKGROUND or IGNORED.

    Args:
        anchors: [anchor, 4], or [image, anchor, 4].
        objects: [image, object, 4], padded.
        present: [image, object], false for the padding.
        positive: The overlap from which an anchor belongs to its best object.
        negative: The overlap below which it is background.
    """
    objects = tf.where(present[..., None], objects, 0.0)  # A point overlaps nothing.
    overlaps = iou(objects[:, :, None], anchors[..., None, :, :])
    images, count, places = overlaps.shape
    best = tf.reduce_max(overlaps, axis=1)
    # The first of the best. On a CPU, argmax takes twice as long over an axis that is not the last.
    numbers = tf.range(count, dtype=tf.float32)[:, None]
    nearest = tf.reduce_min(tf.where(overlaps == best[:, None], numbers, float(count)), axis=1)
    nearest = tf.cast(nearest, tf.int32)
    matches = tf.where(best >= positive, nearest, tf.where(best < negative, BACKGROUND, IGNORED))
    # Each object also claims its best anchor. Of two that claim the same, the first wins.
    favourite = tf.argmax(overlaps, axis=2, output_type=tf.int32)
    claimant = tf.math.unsorted_segment_min(
        tf.where(present, tf.range(count), count),
        favourite + places * tf.range(images)[:, None],
        images * places,
    )
    claimant = tf.reshape(claimant, [images, places])
    return tf.where(claimant < count, claimant, matches)


def assigned(batch: Batch, regions: tf.Tensor, matches: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each region's label, BACKGROUND or IGNORED, and the code that moves it onto its object."""
    positive = matches >= 0
    codes = encode(matched(batch["boxes"], matches), regions)
    labels = tf.where(positive, matched(batch["labels"], matches), matches)
    return labels, tf.where(positive[..., None], codes, 0.0)


def matched(values: tf.Tensor, matches: tf.Tensor) -> tf.Tensor:
    """The value of each region's object. A region without one gets the first object's."""
    return tf.gather(values, tf.maximum(matches, 0), batch_dims=1)


def encode(boxes: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    """Boxes as the shift of each anchor's centre, in anchor sizes, and the log of its stretch."""
    (centre, size), (anchor_centre, anchor_size) = _centred(boxes), _centred(anchors)
    stretch = tf.math.log(tf.maximum(size, 1e-8) / anchor_size)
    return tf.concat([(centre - anchor_centre) / anchor_size, stretch], axis=-1)


def decode(codes: tf.Tensor, anchors: tf.Tensor) -> tf.Tensor:
    """The inverse of `encode`, with the stretch capped."""
    anchor_centre, anchor_size = _centred(anchors)
    centre = anchor_centre + codes[..., :2] * anchor_size
    half = tf.exp(tf.minimum(codes[..., 2:], _LARGEST_LOG_RATIO)) * anchor_size / 2
    return tf.concat([centre - half, centre + half], axis=-1)


def clipped(boxes: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """[image, ..., box, 4] cut to each image's height and width, given as [image, ..., 2]."""
    return tf.minimum(tf.nn.relu(boxes), tf.concat([size, size], axis=-1)[..., None, :])


def _centred(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
