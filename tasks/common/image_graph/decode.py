"""Decodes an image in a graph, to the same pixels as `muster.data.io.images.load`."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from muster import tf
from muster.data.io.pixels import Range
from muster.tasks.common.image_graph import exif
from muster.tasks.common.image_graph.resize import image_size, resize

ImageAndSize: TypeAlias = tuple["tf.Tensor", "tf.Tensor"]
"""RGB pixels of uint8, and the full image's height and width after EXIF rotation, as float64."""

# The magic bytes of the formats that TensorFlow decodes as Pillow does, with "." for any byte.
# TensorFlow reads a BMP's palette as shades of grey, and a GIF's transparency as black.
_MAGIC = {
    "jpeg": b"\xff\xd8",
    "png": b"\x89PNG",
    "webp": b"RIFF....WEBP",
    "bmp": b"BM" + b"." * 26 + b"\x18\0",
}
_GREY_16_BIT_PNG = b"." * 24 + b"\x10\0"
_RATIOS = (1, 2, 4, 8)  # by which a JPEG can be shrunk as it is decoded


def is_decodable(content: bytes) -> bool:
    """Returns whether `from_file` accepts a file's content. Runs on the host."""
    return any(re.match(magic, content, re.DOTALL) for magic in _MAGIC.values())


def from_file(
    content: tf.Tensor, scale: Callable[[tf.Tensor], tf.Tensor], pixel_range: Range | None = None
) -> ImageAndSize:
    """Decodes a file, applies its EXIF orientation, and shrinks it if `scale(size)` is below 1."""
    octets = tf.io.decode_raw(content, tf.uint8)
    is_format = {name: _starts_with(octets, magic) for name, magic in _MAGIC.items()}
    check = tf.debugging.Assert(
        tf.reduce_any(list(is_format.values())),
        ["Not a JPEG, PNG, WebP or 24-bit BMP. Decode it, and use the signature `pixels`."],
    )
    with tf.control_dependencies([check]):
        content, octets = tf.identity(content), tf.identity(octets)
    code = exif.read_orientation(content, octets)

    def orient(size: tf.Tensor) -> tf.Tensor:
        return tf.where(exif.is_transposed(code), tf.reverse(size, [0]), size)

    def decode_jpeg() -> ImageAndSize:
        """As in Pillow's draft mode, the decoder halves the size as often as the scale allows."""
        size = orient(tf.cast(tf.io.extract_jpeg_shape(content)[:2], tf.float64))
        max_ratio = tf.reduce_min(size // shrink_size(size, scale))
        halvings = tf.reduce_sum(tf.cast(max_ratio >= _RATIOS[1:], tf.int32))
        decode = partial(tf.io.decode_jpeg, content, 3, dct_method="INTEGER_ACCURATE")
        return tf.switch_case(halvings, [partial(decode, ratio=n) for n in _RATIOS]), size

    def decode_other() -> ImageAndSize:
        pixels = tf.cond(
            is_format["png"],
            lambda: _decode_png(content, octets, pixel_range or (0, 65535)),
            lambda: tf.raw_ops.DecodeImage(contents=content, expand_animations=False),
        )
        pixels = to_rgb(tf.ensure_shape(pixels, [None, None, None]))
        return pixels, orient(image_size(pixels))

    pixels, size = tf.cond(is_format["jpeg"], decode_jpeg, decode_other)
    pixels = tf.ensure_shape(exif.apply_orientation(pixels, code), [None, None, 3])
    return resize(pixels, shrink_size(size, scale)), size


def shrink_size(size: tf.Tensor, scale: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Returns the size at which `images.load` gives a file."""
    return tf.maximum(tf.round(size * tf.minimum(scale(size), 1.0)), 1.0)


def to_grey(pixels: tf.Tensor) -> tf.Tensor:
    """Converts RGB to one channel, with Pillow's fixed-point weights."""
    luma = tf.reduce_sum(tf.cast(pixels, tf.int32) * [19595, 38470, 7471], -1, keepdims=True)
    return tf.cast((luma + 2**15) // 2**16, tf.uint8)


def _starts_with(octets: tf.Tensor, magic: bytes) -> tf.Tensor:
    head = tf.pad(octets[: len(magic)], [[0, len(magic)]])[: len(magic)]
    expected = tf.constant(list(magic), tf.uint8)
    return tf.reduce_all((head == expected) | (expected == ord(".")))


def _decode_png(content: tf.Tensor, octets: tf.Tensor, pixel_range: Range) -> tf.Tensor:
    def grey_16_bit() -> tf.Tensor:
        (low, high), levels = pixel_range, tf.io.decode_png(content, 1, tf.uint16)
        scaled = (tf.cast(levels, tf.float64) - low) * (255 / (high - low))
        return tf.cast(tf.round(tf.clip_by_value(scaled, 0, 255)), tf.uint8)

    # If a file of under 8 bits has no alpha, asking for 4 channels gives near-transparent pixels.
    head = tf.strings.split([content], "IDAT", maxsplit=1).values[:1]
    has_alpha = (octets[25] >= 4) | (tf.size(tf.strings.split(head, "tRNS").values) > 1)
    rgb, rgba = (partial(tf.io.decode_png, content, channels) for channels in (3, 4))
    return tf.case([(_starts_with(octets, _GREY_16_BIT_PNG), grey_16_bit), (has_alpha, rgba)], rgb)


def to_rgb(pixels: tf.Tensor) -> tf.Tensor:
    """Composites any alpha channel over white, and repeats a grey channel."""
    channels = tf.shape(pixels)[2]

    def composite() -> tf.Tensor:
        colour, alpha = (tf.cast(x, tf.int32) for x in (pixels[..., :-1], pixels[..., -1:]))
        return tf.cast((colour * alpha + 255 * (255 - alpha) + 127) // 255, tf.uint8)

    opaque = tf.cond(channels % 2 == 0, composite, lambda: pixels)
    rgb = tf.broadcast_to(opaque, tf.concat([tf.shape(pixels)[:2], [3]], 0))
    return tf.ensure_shape(rgb, [None, None, 3])
