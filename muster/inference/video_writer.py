"""Writes the pictures of a video's frames as a video, one frame at a time."""

from __future__ import annotations

from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

_MARK = "Written by Muster"
_TICKS = 90_000  # in a second. Any frame rate fits, and a varying one too.


class VideoWriter:
    """An H.264 MP4 without sound, at the first picture's size."""

    def __init__(self, path: Path, first: np.ndarray) -> None:
        import av

        self._container = av.open(str(path.absolute()), "w", "mp4")
        self._container.metadata["comment"] = _MARK
        self._stream = stream = self._container.add_stream("h264")
        stream.height, stream.width = (side + side % 2 for side in first.shape[:2])
        stream.pix_fmt, stream.codec_context.time_base = "yuv420p", Fraction(1, _TICKS)
        stream.codec_context.max_b_frames = 0
        self._tick = -1

    def write(self, pixels: np.ndarray, seconds: float) -> None:
        import av

        size = self._stream.width, self._stream.height
        frame = av.VideoFrame.from_ndarray(np.asarray(ImageOps.pad(Image.fromarray(pixels), size)))
        frame.pts = self._tick = max(round(seconds * _TICKS), self._tick + 1)
        frame.time_base = Fraction(1, _TICKS)
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()


def is_own_video(path: Path) -> bool:
    import av

    with suppress(av.FFmpegError), av.open(str(path.absolute()), "r", "mp4") as container:
        return container.metadata.get("comment") == _MARK
    return False
