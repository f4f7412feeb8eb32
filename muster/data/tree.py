"""One walk over a data folder, and text as people save it."""

from __future__ import annotations

import codecs
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

from muster.contracts import DataError
from muster.data import images
from muster.data.splits import split_named

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MAP_FOLDER = re.compile(
    r"(?!.*(image|img))(panoptic.*|stuff.*|segmentation(class|object).*|masks?)", re.IGNORECASE
)


class Tree:
    """The files below a folder, without hidden ones and archivers' strays."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = sorted(_walk(root, (os.path.realpath(root),)))
        self._images: dict[str, list[Path]] = defaultdict(list)
        for path in self.with_suffix(*images.SUFFIXES):
            self._images[_fold(path.stem)].append(path)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def name(self, path: Path) -> str:
        """The path from the root, for messages."""
        return os.path.relpath(path, self.root)

    def split_of(self, path: Path, classes: Container[str] = ()) -> str | None:
        """The split that the nearest folder above a file is named after, below the root.

        Folders named after `classes` do not count, since a class may be called "training dog".
        """
        folders = (name for name in Path(self.name(path)).parts[-2::-1] if name not in classes)
        return next(filter(None, map(split_named, folders)), None)

    def image(self, written: str, near: Path, split: str | None) -> Path | None:
        """The image that an annotation file means, wherever it is and whatever its extension.

        Of several with one name, the best agrees with the path as written, then lies in the
        split's folder, then lies closest to the annotations.

        Args:
            written: A file name or a path, with an image's extension or none.
            near: The annotation file.
            split: The split that it describes.
        """
        parts = [_fold(part) for part in re.split(r"[\\/]+", written.strip())]
        stem, suffix = os.path.splitext(parts[-1])
        found = self._images.get(stem if suffix in images.SUFFIXES else parts[-1], [])
        if suffix != ".png":  # Then a label map of the same name is never the image.
            found = [path for path in found if not self._is_map(path)]
        if len(found) < 2:
            return found[0] if found else None

        def fit(path: Path) -> tuple[int, ...]:
            folders = [_fold(part) for part in path.parts[-2::-1]]
            return (
                _shared(folders, parts[-2::-1]),
                not self._is_map(path),
                split is not None and self.split_of(path) == split,
                _shared(path.parts[:-1], near.parts[:-1]),
                path.parent == near.parent,
                _fold(path.suffix) == suffix,
                not re.search("segmentation|mask|panoptic|label", self.name(path.parent).lower()),
                path.name in written,
            )

        best, second = sorted(found, key=fit, reverse=True)[:2]
        if fit(best) == fit(second) and best.read_bytes() != second.read_bytes():
            raise DataError(
                f"{near}: the image {written!r} could be {self.name(best)} or "
                f"{self.name(second)}. Remove one, or name the folder in the annotation."
            )
        return best

    def _is_map(self, path: Path) -> bool:
        folders = Path(self.name(path)).parts[:-1]
        return path.suffix.lower() == ".png" and any(map(_MAP_FOLDER.fullmatch, folders))


def read_text(path: Path) -> str:
    """UTF-8 text, or what its byte-order mark says that it is."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    declared = re.match(rb"""\s*<\?xml[^>]*encoding=["']([\w.-]+)["']""", content)
    encoding = next((name for bom, name in _BOMS if content.startswith(bom)), None)
    if encoding is None and declared and not declared[1].lower().startswith(b"utf"):
        encoding = declared[1].decode()
    try:
        return content.decode(encoding or "utf-8-sig")
    except LookupError:
        raise DataError(f"{path}, line 1: unknown encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: this is not {encoding or 'UTF-8'} text. Save it as UTF-8."
        ) from None


def number(value: Any) -> float:
    """A finite number, also one written as text. Raises ValueError otherwise."""
    text = value
    if isinstance(value, str) and re.fullmatch(r"\s*-?\d+,(\d{1,2}|\d{4,})\s*", value):
        text = value.replace(",", ".")  # A decimal comma. "1,234" could be either, so fails.
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(text)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{value!r} is not a number")


def flag(value: Any) -> bool:
    """A yes or no, as annotation tools write it. Raises ValueError otherwise."""
    word = str(value).strip().lower()
    if word in ("1", "1.0", "true", "yes"):
        return True
    if word in ("0", "0.0", "false", "no", "", "none", "unspecified"):
        return False
    raise ValueError(f"{value!r} is neither 0 nor 1")


def class_name(value: Any) -> str:
    """A class name, the same however its accents are encoded. Raises ValueError if empty."""
    name = "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
    if not name:
        raise ValueError("the class name is empty")
    return name


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many leading parts two paths have in common."""
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _walk(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    try:
        children = list(os.scandir(folder))
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from None
    for child in children:
        if child.name.startswith(".") or child.name == "__MACOSX":
            continue
        if child.is_dir():
            if (real := os.path.realpath(child.path)) not in above:  # A link may lead back up.
                yield from _walk(Path(child.path), (*above, real))
        elif child.is_file():
            yield Path(child.path)
