"""Writes a PNG for each prediction: a picture to look at, or a mask."""

from __future__ import annotations

import abc
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from muster.contracts import ConfigError
from muster.contracts.serving import Serving
from muster.data.io.images import is_own_png, to_png
from muster.inference.predictor import Item
from muster.runs import storage
from muster.runs.safety.outputs import check_output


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
        name = self._name(Path(os.path.abspath(item.source["file"])))
        name += f"-{item.source['index']}" if "index" in item.source else ""
        self._used[name.lower()] += 1
        count = self._used[name.lower()]
        path = os.path.join(self._folder, f"{name} ({count}).png" if count > 1 else f"{name}.png")
        with explain_write_errors(self._flag, path):
            check_output(Path(path), self._flag, is_own_png, force=self._force)
            storage.write_atomic(Path(path), png)
        return {self.field: path}

    @abc.abstractmethod
    def _encode(self, item: Item) -> bytes | None: ...

    @abc.abstractmethod
    def _name(self, file: Path) -> str: ...


class PictureWriter(ImageWriter):
    """Appends `.png` to each input's full file name, so that it is not the input's."""

    field = "picture"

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


@contextmanager
def explain_write_errors(flag: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{flag}: cannot write {path}: {error.strerror}.") from None
