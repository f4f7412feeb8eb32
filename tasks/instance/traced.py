"""Masks in an exported graph: pasted into the image, and written as COCO's compressed RLE."""

from __future__ import annotations

from collections.abc import Callable

from muster.contracts import tf

_DIGITS = 7  # of five bits, for a run of up to 2^34 pixels


def pasted(square: tf.Tensor, box: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """As `masks.pasted`."""
    weights, box = [], tf.cast(box, tf.float64)
    for axis, cells in enumerate(square.shape):
        low, high, pixels = box[axis], box[axis + 2], tf.cast(tf.range(size[axis]), tf.float64)
        points = (pixels + 0.5 - low) / tf.maximum(high - low, 1e-6) * cells - 0.5
        near = tf.nn.relu(1 - tf.abs(points[:, None] - tf.range(cells, dtype=tf.float64)))
        inside = (pixels >= tf.floor(low)) & (pixels < high)
        weights.append(tf.cast(tf.where(inside[:, None], near, 0), tf.float32))
    return tf.matmul(weights[0] @ square, weights[1], transpose_b=True) > 0.5


def encoded(mask: tf.Tensor) -> tf.Tensor:
    """The `counts` of a mask's RLE, as a string.

    Runs go down the columns, and start with background. From the fourth on, each is stored less
    the last but one. A number is signed, in digits of five bits with a sixth for "more follow".
    """
    flat = tf.reshape(tf.transpose(mask), [-1])
    changes = tf.where(flat != tf.concat([[False], flat[:-1]], 0))[:, 0]
    edges = tf.concat([[0], changes, [tf.size(flat, tf.int64)]], 0)
    runs = edges[1:] - edges[:-1]
    numbers = runs - tf.pad(runs[1:], [[3, 0]])[: tf.size(runs)]
    rest = tf.bitwise.right_shift(numbers[:, None], 5 * tf.range(_DIGITS, dtype=tf.int64))
    more = (rest < -16) | (rest > 15)
    written = tf.pad(more[:, :-1], [[0, 0], [1, 0]], constant_values=True)
    codes = tf.cast(rest % 32, tf.int32) + 32 * tf.cast(more, tf.int32) + 48
    return tf.strings.unicode_encode(tf.boolean_mask(codes, written), "UTF-8")


def each_encoded(mask: Callable[[tf.Tensor], tf.Tensor], count: tf.Tensor, slots: int) -> tf.Tensor:
    """The RLE of so many masks, padded with "". Only one is at the image's size at a time."""
    found = tf.map_fn(
        lambda place: tf.cond(place < count, lambda: encoded(mask(place)), lambda: tf.constant("")),
        tf.range(slots),
        parallel_iterations=1,
        fn_output_signature=tf.TensorSpec([], tf.string),
    )
    return tf.ensure_shape(found, [slots])
