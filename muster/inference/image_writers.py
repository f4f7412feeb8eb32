"""Writes a picture or a mask for each prediction. The pictures of frames become a video."""

from __future__ import annotations

import abc
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from muster.contracts import ConfigError
from muster.contracts.serving import Serving
from muster.data.io.images import is_own_png, to_png
from muster.inference.predictor import Item
from muster.inference.video_writer import VideoWriter, is_own_video
from muster.runs import storage
from muster.runs.safety.outputs import check_output

_MAX_VIDEO_SIDE = 1280


class ImageWriter(abc.ABC):
    """Numbers the files of inputs that have the same name."""

    field: ClassVar[str]

    def __init__(self, folder: str, serving: Serving, force: bool) -> None:
        self._folder, self._serving, self._force = folder, serving, force
        self._flag, self._used = f"--{self.field}s", Counter[str]()
        with explain_write_errors(self._flag, folder):
            os.makedirs(folder, exist_ok=True)

    def write(self, item: Item) -> dict[str, Any]:
        """Returns the field that names the file, for the prediction's line."""
        if (png := self._encode(item)) is None:
            return {}
        parts = [str(item.source[key]) for key in ("index", "frame") if key in item.source]
        path = self._claim_path(item, parts, ".png", is_own_png)
        with explain_write_errors(self._flag, path):
            storage.write_atomic(Path(path), png)
        return {self.field: path}

    def close(self) -> None:
        """Finishes any open file."""

    def _claim_path(
        self, item: Item, parts: Sequence[str], suffix: str, is_own: Callable[[Path], bool]
    ) -> str:
        name = "-".join([self._name(Path(os.path.abspath(item.source["file"]))), *parts])
        path = os.path.join(self._folder, number_repeats(name, self._used) + suffix)
        with explain_write_errors(self._flag, path):
            check_output(Path(path), self._flag, is_own, force=self._force)
        return path

    @abc.abstractmethod
    def _encode(self, item: Item) -> bytes | None: ...

    @abc.abstractmethod
    def _name(self, file: Path) -> str: ...


class PictureWriter(ImageWriter):
    """Appends `.png` or `.mp4` to each input's full file name, so that it is not the input's."""

    field = "picture"
    _video: tuple[str, VideoWriter] | None = None

    def write(self, item: Item) -> dict[str, Any]:
        if not item.source.get("frame"):
            self.close()
        if "frame" not in item.source:
            return super().write(item)
        example = {**item.example, "picture_side": _MAX_VIDEO_SIDE}
        if (pixels := self._serving.picture(example, item.outputs)) is None:
            return {}
        path = self._video[0] if self._video else self._claim_path(item, [], ".mp4", is_own_video)
        with explain_write_errors(self._flag, path):
            self._video = self._video or (path, VideoWriter(Path(path), pixels))
            self._video[1].write(pixels, item.source["time"])
        return {self.field: path}

    def close(self) -> None:
        if video := self._video:
            self._video = None
            with explain_write_errors(self._flag, video[0]):
                video[1].close()

    def _encode(self, item: Item) -> bytes | None:
        pixels = self._serving.picture(item.example, item.outputs)
        return None if pixels is None else to_png(pixels)

    def _name(self, file: Path) -> str:
        return file.name


class MaskWriter(ImageWriter):
    """Gives each mask its image's stem, by which the two pair up as training data."""

    field = "mask"

    def _encode(self, item: Item) -> bytes | None:
        return self._serving.encode_mask(item.example, item.outputs)

    def _name(self, file: Path) -> str:
        return file.stem


def number_repeats(name: str, used: Counter[str]) -> str:
    used[name.lower()] += 1
    return f"{name} ({count})" if (count := used[name.lower()]) > 1 else name


@contextmanager
def explain_write_errors(flag: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{flag}: cannot write {path}: {error.strerror}.") from None
