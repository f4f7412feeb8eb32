"""Validates images of any mode, and decodes them to RGB through the image cache."""

from __future__ import annotations

import dataclasses
import errno
import functools
import hashlib
import io
import math
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from muster.contracts import DataError, Problem, limits
from muster.contracts.buckets import BucketPath
from muster.contracts.data import BadExampleError
from muster.contracts.limits import LimitError
from muster.data.io import embedded, files, image_cache, pixels, resample
from muster.data.io.embedded import ImageSource

FIRST_RELEASE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
)
SUFFIXES = (
    *FIRST_RELEASE_SUFFIXES,
    *(".jfif", ".jpe", ".pjpeg", ".avif", ".jp2", ".j2k", ".jpx", ".apng", ".pbm", ".pnm"),
)
UNREADABLE = "unreadable image, left out"
LASTING_ERRORS = (None, errno.ENOENT, errno.EACCES, errno.ELOOP, errno.EISDIR, errno.EINVAL)
"""Any other failure of the system may pass. A resume would then not skip the same examples."""

# The format is detected from the content. Pillow's other plugins include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
_PIL_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError, struct.error),
    RuntimeError,  # from the AVIF decoder
)
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_MAX_ROWS_LOST = 0.1  # The share of a JPEG's height that may be missing.
_MAX_VERIFIED = 2**17

_verified: dict[str, object] = {}  # The stamp that each file had when its hash last matched.

warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Muster has a limit.


class UnreadableError(DataError):
    """An image, a video or a mask is damaged. Unlike a LimitError, this may be skipped."""


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image whose size is known."""

    path: ImageSource
    size: tuple[int, int]  # The height and width of the image that `load` returns.
    sha256: str
    sideways: bool = False  # Whether its EXIF orientation swaps height and width.
    upright: bool = True  # Whether `load` applies that orientation.
    checked: bool = True  # If not, only its header was read, and `sha256` is of its name and stamp.
    ends_early: bool = False  # Whether it is a JPEG that lacks its last bytes.
    pixel_range: pixels.Range | None = None  # `data.pixel_range`
    is_flat: bool = False  # Whether all its pixels are the same.
    levels: pixels.Range | None = None  # Its lowest and highest value, if it has over 8 bits.
    loses_contrast: bool = False  # Whether it would do so in 8 bits, without `pixel_range`.


def probe(path: ImageSource) -> ImageFile:
    """Decodes an image once to validate it. Raises UnreadableError with the reason."""
    try:
        with embedded.open_source(path) as content:
            try:
                found = _examine(content, path)
            except OSError as error:
                if "truncated" not in str(error) or not _lacks_jpeg_end(content):
                    raise
                found = _examine_truncated(content, path)
        return dataclasses.replace(found, sha256=digest(path).hex())
    except UnidentifiedImageError:
        raise UnreadableError("not an image of a known format") from None
    except _PIL_ERRORS as error:
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None


def _examine(content: io.BufferedIOBase, path: ImageSource, *, drafts: bool = True) -> ImageFile:
    with open_header(content, path) as image:
        width, height = image.size
        if drafts:
            image.draft(None, (1, 1))  # A JPEG is still read to its end, but at an eighth the size.
        with pixels.decoding(image):
            # Pillow turns a TIFF upright by itself, and reports the size after that.
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            sideways = orientation in (5, 6, 7, 8) and image.format != "TIFF"
            levels = pixels.find_levels(image)
            is_flat = levels[0] == levels[1] if levels else pixels.is_flat(image)
        if is_flat and image.format == "JPEG" and image.size != (width, height):
            return _examine(content, path, drafts=False)
        size, loses = (height, width), bool(levels and pixels.loses_contrast(levels, image.mode))
    size = size[::-1] if sideways else size
    return ImageFile(path, size, "", sideways, is_flat=is_flat, levels=levels, loses_contrast=loses)


def _examine_truncated(content: io.BufferedIOBase, path: ImageSource) -> ImageFile:
    """Accepts a JPEG if little is missing. The decoder fills that part with grey."""
    with open_header(_with_jpeg_end(content), path) as image:
        grey = np.asarray(image.convert("L"))[::-1]
    is_filler = (grey.min(axis=1) >= 127) & (grey.max(axis=1) <= 129)
    lost = np.append(is_filler, False).argmin() / len(grey)
    if lost > _MAX_ROWS_LOST:
        raise OSError(f"image file is truncated, and {lost:.0%} of it is missing")
    return dataclasses.replace(_examine(_with_jpeg_end(content), path), ends_early=True)


def _lacks_jpeg_end(content: io.BufferedIOBase) -> bool:
    content.seek(0)
    if content.read(2) != _JPEG_START:
        return False
    content.seek(-2, os.SEEK_END)
    if content.read(2) == _JPEG_END:
        return False
    content.seek(0)  # Many cameras write other data after the end.
    return (whole := content.read()).rfind(_JPEG_END) < whole.rfind(_JPEG_SCAN)


def _with_jpeg_end(content: io.BufferedIOBase) -> io.BytesIO:
    content.seek(0)
    return io.BytesIO(content.read() + _JPEG_END)


def digest(path: ImageSource) -> bytes:
    """Returns the SHA-256 of a file's bytes. Raises OSError."""
    with embedded.open_source(path) as file:
        return hashlib.file_digest(file, "sha256").digest()


def size_of(source: Any) -> tuple[int, int]:
    """Returns the height and width of an ImageFile, a path or an array."""
    if isinstance(source, np.ndarray):
        return source.shape[0], source.shape[1]
    return _to_image_file(source).size


def load(source: Any, scale: float = 1.0) -> Image.Image:
    """Returns an ImageFile, a path or an array as an RGB image. Do not modify it in place.

    `scale` is the largest scale at which it will be used. A file is decoded no larger than that.
    """
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8:
            raise DataError(f"An image array must be uint8, from 0 to 255, not {source.dtype}.")
        plain = source[..., 0] if source.shape[2:] == (1,) else source
        return pixels.to_rgb(Image.fromarray(plain))
    file = _to_image_file(source)
    height, width = file.size
    if scale < 1:
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
    key = file.sha256, file.upright, file.pixel_range, height, width
    if (cached := (cache := image_cache.get_cache()).get(key)) is not None:
        return Image.fromarray(cached)
    with _open_for_decoding(file) as (_, opened):
        image = _decode(file, opened, height, width)
        if image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BILINEAR)
    if not cache.is_full:
        cache.put(key, np.asarray(image))
    return image


def load_reduced(source: Any, scale: float) -> np.ndarray:
    """Like `load`, but faster: it returns an array, which is shrunk only by a power of two.

    A JPEG is decoded at that size at once, and the caller's crop is the only other resampling.
    """
    if isinstance(source, np.ndarray):
        is_rgb = source.dtype == np.uint8 and source.shape[2:] == (3,)
        return source if is_rgb else np.asarray(load(source))
    file, factor = _to_image_file(source), 2 ** max(math.floor(-math.log2(scale)), 0)
    key, cache = (file.sha256, file.upright, file.pixel_range, factor), image_cache.get_cache()
    if (array := cache.get(key)) is None:
        height, width = (-(-side // factor) for side in file.size)
        with _open_for_decoding(file) as (content, opened):
            array = _decode_plain_jpeg(content, opened, height, width)
            if array is None:
                array = np.asarray(_decode(file, opened, height, width))
        array = resample.resize(array, height, width)
        cache.put(key, array)
    return array


def to_png(array: np.ndarray | Image.Image) -> bytes:
    """Encodes a uint8 array in RGB, or an image in its mode, as a PNG that names its maker."""
    buffer, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_text("Software", "Muster")
    image = array if isinstance(array, Image.Image) else load(array)
    image.save(buffer, "PNG", compress_level=3, pnginfo=info)
    return buffer.getvalue()


def to_jpeg_or_png(source: Any) -> bytes:
    """Returns the pixels of `load` as a file: a plain JPEG's own bytes, and otherwise a PNG."""
    if not isinstance(source, np.ndarray):
        with _open_for_decoding(file := _to_image_file(source)) as (content, image):
            is_turned = file.upright and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            is_plain = image.format == "JPEG" and image.mode in ("L", "RGB") and not is_turned
            if is_plain and not _lacks_jpeg_end(content):
                if not file.checked:
                    _probe_or_skip(file.path)
                content.seek(0)
                return content.read()
    return to_png(load(source))


def is_own_png(path: Path) -> bool:
    """Returns whether `to_png` wrote the file, and nothing has saved it again since."""
    with suppress(DataError, *_PIL_ERRORS), open_header(path, path) as image:
        if image.format == "PNG" and image.info == {"Software": "Muster"}:
            return True
        if image.format != "PNG" or image.mode != "RGB":
            return False
        unnamed = io.BytesIO()  # The first release wrote no name, but had this rare compression.
        image.save(unnamed, "PNG", compress_level=3)
        return not image.info and unnamed.getvalue() == path.read_bytes()
    return False


def _to_image_file(source: Any) -> ImageFile:
    if isinstance(source, ImageFile):
        return source
    try:
        return _probe_once(source, os.stat(source).st_mtime_ns)
    except (UnreadableError, OSError) as error:
        raise DataError(f"Cannot read the image {source}: {error}.") from None


@functools.cache
def _probe_once(path: str | Path, _mtime: int) -> ImageFile:
    return probe(Path(path))


def open_header(content: Any, path: ImageSource) -> Image.Image:
    """Opens an image without decoding it, and checks its size against the pixel limit."""
    # Pillow has a lower limit of its own, which would refuse a phone's largest photos.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.PIXELS.value)
    try:
        image = Image.open(content, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise LimitError(f"{path}: this image is too large. {limits.PIXELS.advice}") from None
    limits.PIXELS.check(image.width * image.height, path)
    return image


@contextmanager
def _open_for_decoding(file: ImageFile) -> Iterator[tuple[io.BufferedIOBase, Image.Image]]:
    try:
        with embedded.open_source(file.path) as content:
            if file.checked:
                _check_unchanged(file, content)
            elif _lacks_jpeg_end(content):
                file = dataclasses.replace(file, ends_early=_probe_or_skip(file.path).ends_early)
            complete = _with_jpeg_end(content) if file.ends_early else content
            with open_header(complete, file.path) as opened:
                yield complete, opened
    except _PIL_ERRORS as error:
        if file.checked or getattr(error, "errno", None) not in LASTING_ERRORS:
            raise UnreadableError(f"Cannot read the image {file.path} any more: {error}.") from None
        raise BadExampleError(Problem(UNREADABLE, str(file.path), str(error))) from None


def _probe_or_skip(path: ImageSource) -> ImageFile:
    try:
        return probe(path)
    except UnreadableError as error:
        raise BadExampleError(Problem(UNREADABLE, str(path), str(error))) from None


def _check_unchanged(file: ImageFile, content: io.BufferedIOBase) -> None:
    """Hashes a local file on its first read, and again only if its stamp has changed."""
    container, part = embedded.cache_key(file.path)
    name = f"{container}{part}{file.sha256}"
    stamp = None if isinstance(container, BucketPath) else files.stamp(container)
    if stamp is None or _verified.get(name) != stamp:
        if hashlib.sha256(content.read()).hexdigest() != file.sha256:
            raise UnreadableError(
                f"The image {file.path} has changed since Muster checked it, so the results would "
                "not be those of the recorded data."
            )
        if len(_verified) > _MAX_VERIFIED:
            _verified.clear()
        _verified[name] = stamp


def _decode(file: ImageFile, opened: Image.Image, height: int, width: int) -> Image.Image:
    """Decodes to at least this size: a JPEG at the smallest such scale, and most others whole."""
    size = (height, width) if file.sideways and file.upright else (width, height)
    opened.draft(None, size)
    with pixels.decoding(opened):
        image = opened
        if pixels.is_huge(opened.size):
            image = pixels.narrow_to_rgb(opened, size[0], file.pixel_range)
        if file.upright:
            ImageOps.exif_transpose(image, in_place=True)
        return pixels.to_rgb(image, file.pixel_range) if image is opened else image


def _decode_plain_jpeg(
    content: io.BufferedIOBase, opened: Image.Image, height: int, width: int
) -> np.ndarray | None:
    """Decodes straight into an array, without the GIL. Returns None if Pillow must do it."""
    import simplejpeg

    is_turned = opened.getexif().get(ExifTags.Base.Orientation, 1) != 1
    if opened.format != "JPEG" or opened.mode not in ("RGB", "L") or is_turned:
        return None
    content.seek(0)
    with suppress(ValueError):  # It refuses flaws that Pillow, and so `probe`, lets pass.
        return np.asarray(
            simplejpeg.decode_jpeg(content.read(), min_height=height, min_width=width)
        )
    return None
