"""Decodes a video file or a folder of images to upright RGB frames, one at a time.

Frames have the size of the first, shrunk until the shorter side is at most `max_side`.
"""

from __future__ import annotations

import hashlib
import struct
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from muster.contracts import limits
from muster.data.io import images
from muster.data.io.embedded import ImageSource
from muster.data.io.images import UnreadableError

if TYPE_CHECKING:
    import av

LazyFrames = Generator[Callable[[], np.ndarray]]
"""Yields a function per frame that returns its pixels, so a skipped frame is never converted."""

# The container is detected from the content. FFmpeg's other demuxers include playlists, which
# would open further files and URLs.
_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,avi,matroska,mpeg,mpegvideo,mpegts,flv,asf,ogg,gif,m4v,h264,hevc",
}
_USUAL_RATE = 25  # FFmpeg's, for a stream without times


@dataclass
class FileReader:
    """Reads a video file with PyAV."""

    path: Path
    header_frames: int = 0  # The header's frame count, once it has been read. 0 means unknown.

    def frames(self, max_side: int) -> LazyFrames:
        max_frames = limits.FRAMES.value
        with closing(self._decode(max_side)) as decoded:
            for count, (_, convert) in enumerate(decoded, 1):
                if (most := max(count, self.header_frames)) > max_frames:  # A header may have none.
                    limits.FRAMES.check(most, self.path)
                yield convert

    def stream(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yields any number of frames at their full size, each with its seconds from the first."""
        return ((seconds, convert()) for seconds, convert in self._decode(sys.maxsize))

    def _decode(self, max_side: int) -> Generator[tuple[float, Callable[[], np.ndarray]]]:
        import av

        # Before version 19, PyAV refuses a video whose title or comment is not UTF-8.
        is_old = int(av.__version__.partition(".")[0]) < 19
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if is_old else {}
        try:
            path = str(self.path.absolute())
            with av.open(path, options=_OPTIONS, **lenient) as container:
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                    raise UnreadableError("it has no video stream of a known codec")
                self.header_frames, codec = stream.frames, stream.codec_context
                limits.PIXELS.check(codec.width * codec.height, self.path)
                # FFmpeg's error concealment is deterministic only on a single thread.
                codec.thread_count = 1
                convert, start, rate = None, 0.0, float(stream.guessed_rate or _USUAL_RATE)
                for number, frame in enumerate(container.decode(stream)):
                    limits.PIXELS.check(frame.width * frame.height, self.path)
                    seconds = number / rate if frame.pts is None else frame.time
                    if convert is None:
                        convert, start = _FrameConverter(frame, stream, max_side), seconds
                    yield seconds - start, partial(convert, frame)
        except (av.FFmpegError, OSError) as error:
            raise UnreadableError(error.strerror or str(error)) from None

    def sha256(self) -> str:
        return _digest([self.path])


@dataclass(frozen=True)
class FolderReader:
    """Reads a video whose frames are the images in a folder or in a record."""

    path: ImageSource
    files: Sequence[ImageSource]

    def frames(self, max_side: int) -> LazyFrames:
        limits.FRAMES.check(len(self.files), self.path)
        size = _shrink(*_probe(self.files[0]).size, max_side)
        for file in self.files:
            yield partial(_load_frame, file, size)

    def sha256(self) -> str:
        return _digest(self.files)


FrameReader = FileReader | FolderReader


class _FrameConverter:
    """Converts frames as a player would show them: with square pixels, and rotated upright."""

    def __init__(self, first: av.VideoFrame, stream: av.VideoStream, max_side: int) -> None:
        from av.video.reformatter import VideoReformatter

        width = first.width * float(stream.sample_aspect_ratio or 1)
        self._size = _shrink(first.height, width, max_side)
        self._reformatter = VideoReformatter()
        # The display matrix sends (x, y) to (ax + cy, bx + dy).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        self._sideways = abs(b) > abs(a)
        down, across = (b, c) if self._sideways else (d, a)
        self._flip = np.s_[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        height, width = self._size
        scaled = self._reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA")
        pixels = scaled.to_ndarray()
        return (pixels.swapaxes(0, 1) if self._sideways else pixels)[self._flip].copy()


def _shrink(height: float, width: float, max_side: int) -> tuple[int, int]:
    scale = min(max_side / min(height, width), 1.0)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def _probe(file: ImageSource) -> images.ImageFile:
    try:
        return images.probe(file)
    except UnreadableError as error:
        raise UnreadableError(f"{file.name}: {error}") from None


def _load_frame(file: ImageSource, size: tuple[int, int]) -> np.ndarray:
    probed = _probe(file)
    image = images.load(probed, size[0] / probed.size[0])
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def _digest(files: Sequence[ImageSource]) -> str:
    sha = hashlib.sha256()
    for file in files:
        try:
            sha.update(images.digest(file))
        except OSError as error:
            raise UnreadableError(f"{file.name}: {error.strerror}") from None
    return sha.hexdigest()
