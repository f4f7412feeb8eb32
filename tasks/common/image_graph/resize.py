"""Pillow's bilinear and bicubic resizing in a graph, with bit-identical results."""

from __future__ import annotations

from typing import Any

from muster import tf

_ONE = 1 << 22  # Pillow's filter weights are fixed-point numbers.


def image_size(pixels: tf.Tensor) -> tf.Tensor:
    """Returns the height and width, as float64."""
    return tf.cast(tf.shape(pixels)[-3:-1], tf.float64)


def resize(
    pixels: tf.Tensor, size: Any, window: tuple[Any, Any] | None = None, *, bicubic: bool = False
) -> tf.Tensor:
    """Resizes uint8 [height, width, channel] as `Image.resize` does with `BILINEAR` or `BICUBIC`.

    `window` crops first, and is ((top, left), (bottom, right)).
    """
    size = tf.cast(size, tf.int32)
    start, stop = (tf.cast(corner, tf.float32) for corner in window or ([0, 0], image_size(pixels)))
    columns = _resize_rows(tf.transpose(pixels, [1, 0, 2]), size[1], start[1], stop[1], bicubic)
    return _resize_rows(tf.transpose(columns, [1, 0, 2]), size[0], start[0], stop[0], bicubic)


def _resize_rows(
    rows: tf.Tensor, count: tf.Tensor, start: tf.Tensor, stop: tf.Tensor, bicubic: bool
) -> tf.Tensor:
    length = tf.shape(rows)[0]
    step = tf.cast(stop - start, tf.float64) / tf.cast(count, tf.float64)
    width = tf.maximum(step, 1.0)  # Downscaling widens the filter, which antialiases.
    support = 2 * width if bicubic else width
    centres = tf.cast(start, tf.float64) + (tf.cast(tf.range(count), tf.float64) + 0.5) * step
    first = tf.maximum(tf.cast(centres - support + 0.5, tf.int32), 0)
    end = tf.minimum(tf.cast(centres + support + 0.5, tf.int32), length)
    taps = first + tf.range(tf.reduce_max(end - first))[:, None]
    x = tf.abs((tf.cast(taps, tf.float64) - centres + 0.5) * (1 / width))
    weights = (_cubic(x) if bicubic else tf.nn.relu(1 - x)) * tf.cast(taps < end, tf.float64)
    weights = tf.cast(tf.sign(weights) / 2 + weights / tf.reduce_sum(weights, 0) * _ONE, tf.int32)
    taps = tf.minimum(taps, length - 1)

    def apply_tap(tap: Any) -> tf.Tensor:
        return tf.cast(tf.gather(rows, taps[tap]), tf.int32) * weights[tap][:, None, None]

    # One tap at a time, since all at once would take eight times a large photo's memory.
    _, total = tf.while_loop(
        lambda tap, _: tap < tf.shape(taps)[0],
        lambda tap, total: (tap + 1, total + apply_tap(tap)),
        (1, apply_tap(0) + _ONE // 2),
        parallel_iterations=1,
    )
    # It is clipped first, since ONNX shifts only unsigned numbers.
    return tf.cast(tf.bitwise.right_shift(tf.clip_by_value(total, 0, 255 * _ONE), 22), tf.uint8)


def _cubic(x: tf.Tensor) -> tf.Tensor:
    """Keys's kernel with a = -0.5, at distances that are not negative."""
    outer = (((x - 5) * x + 8) * x - 4) * -0.5 * tf.cast(x < 2, x.dtype)
    return tf.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
