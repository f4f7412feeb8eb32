"""Identifies each example by its content, or by its path where that has not been read."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from muster.contracts import Example, Examples
from muster.data import indexing
from muster.data.formats.classification.lazy_split import LazySplit
from muster.data.formats.classification.videos import StoredVideo
from muster.data.formats.detection.dataset import BoxSplit
from muster.data.formats.keypoints.dataset import SequenceDataset
from muster.data.io import images
from muster.data.io.embedded import EmbeddedImage, ImageSource
from muster.data.io.images import ImageFile
from muster.data.lazy_images import LazyImages
from muster.data.splits import ArrayDataset
from muster.data.tf_dataset import TFDataAdapter

_INPUTS = ("input", "image", "video", "keypoints", "features", "text", "text_pair")
_TARGETS = ("label", "weight", "boxes", "masks")


class ClassPairs(NamedTuple):
    """The example `rows[i]` has the class `classes[i]`. It may have any number of them."""

    rows: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True)
class Identities:
    """What is known of each example of a split. Each attribute is None if it is not.

    Attributes:
        contents: A 64-bit hash of its input. Its label is no part of that.
        paths: Its file, followed by its position if the file holds several.
        pairs: Its classes.
    """

    contents: np.ndarray | None = None
    paths: Sequence[str] | None = None
    pairs: ClassPairs | None = None

    def take(self, indices: np.ndarray) -> Identities:
        """Returns those of some examples. The indices must ascend."""
        pairs = self.pairs
        if pairs:
            kept = np.isin(pairs.rows, indices)
            pairs = ClassPairs(np.searchsorted(indices, pairs.rows[kept]), pairs.classes[kept])
        paths = self.paths and [self.paths[index] for index in indices.tolist()]
        return Identities(None if self.contents is None else self.contents[indices], paths, pairs)


def hash_all(values: Iterable[Any]) -> np.ndarray:
    """Returns a 64-bit hash of each string, or each contiguous array."""
    parts = (os.fsencode(x) if isinstance(x, str) else x for x in values)
    return np.frombuffer(b"".join([hashlib.sha256(x).digest()[:8] for x in parts]), "<u8")


def identify(examples: Examples, classes: int, *, may_read: bool) -> Identities:
    """Returns what an index in memory tells. With `may_read`, it also reads a user's examples."""
    if isinstance(examples, LazySplit):
        rows, labels = examples.labels.list_classes()
        sources = examples.inputs.sources  # type: ignore[attr-defined]
        return Identities(None, sources.list_paths(), ClassPairs(rows, labels))
    if isinstance(examples, BoxSplit):
        return _identify_boxes(examples)
    if isinstance(examples, SequenceDataset):
        labels = np.array([examples.labels[item.label] for item in examples.items])
        contents = hash_all(item.content for item in examples.items)
        return Identities(contents, [x.where for x in examples.items], _pairs(labels, classes))
    if isinstance(examples, ArrayDataset) and (found := _identify_rows(examples, classes)):
        return found
    is_listed = isinstance(examples, list | ArrayDataset) or getattr(examples, "is_listed", False)
    is_small = len(examples) <= indexing.MAX_IMAGES
    is_opaque = isinstance(examples, TFDataAdapter) or getattr(examples, "is_generated", False)
    if not is_opaque and (is_listed or (may_read and is_small)):
        return _identify_each(examples, classes, hashes_files=may_read and is_small)
    return Identities()


def _identify_boxes(split: BoxSplit) -> Identities:
    rows, single = np.repeat(np.arange(len(split)), np.diff(split.starts)), ~split.columns["crowd"]
    pairs = ClassPairs(rows[single], split.columns["labels"][single])
    if isinstance(split.files, LazyImages):
        return Identities(None, split.files.sources.list_paths(), pairs)
    paths = [_describe_source(file.path) for file in split.files]
    return Identities(hash_all(file.sha256 for file in split.files), paths, pairs)


def _identify_rows(examples: ArrayDataset, classes: int) -> Identities | None:
    arrays = _select_inputs(examples.arrays)
    if any(array.dtype.kind not in "biuf" for array in arrays):
        return None
    hashes = [hash_all(map(_as_fed, array)) for array in arrays]
    contents = hash_all(np.stack(hashes, axis=1)) if hashes[1:] else hashes[0]
    return Identities(
        _number_repeats(contents), None, _pairs(examples.arrays.get("label"), classes)
    )


def _identify_each(examples: Examples, classes: int, *, hashes_files: bool) -> Identities:
    paths, contents, labels = list[str | None](), list[str | None](), []
    for index in range(len(examples)):
        inputs = _select_inputs(example := examples[index])
        described = [_describe(value, hashes_files) for value in inputs]
        paths.append(next((path for path, _ in described if path), None))
        hashes = [content for _, content in described if content]
        contents.append("".join(hashes) if len(hashes) == len(inputs) else None)
        found = _pairs(np.asarray(example["label"])[None], classes) if "label" in example else None
        is_crowd = np.asarray(example.get("crowd", False), bool)
        has_objects = classes and ("boxes" in example or "mask" in example)
        objects = np.ravel(example.get("labels", ()) if has_objects else ())
        labels.append(
            found.classes if found else objects[~np.broadcast_to(is_crowd, objects.shape)]
        )
    rows = np.repeat(np.arange(len(labels)), list(map(len, labels)))
    pairs = ClassPairs(rows, np.concatenate(labels).astype(int)) if len(rows) else None
    known = None if None in contents else hash_all(contents)
    if None not in paths:
        return Identities(known, list(map(str, paths)), pairs)
    return Identities(None if known is None else _number_repeats(known), None, pairs)


def _select_inputs(example: Example) -> list[Any]:
    names = [name for name in example if name.partition("/")[0] in _INPUTS]
    names = names or [name for name in example if not name.startswith(_TARGETS)]
    fields = ((name, example[name]) for name in sorted(names or example))
    # A text is no path, even if there is such a file.
    return [x.encode() if name.startswith("text") and type(x) is str else x for name, x in fields]


def _describe(value: Any, hashes_files: bool) -> tuple[str | None, str | None]:
    """Returns an input's path, and the SHA-256 of its content."""
    if isinstance(value, ImageFile):
        return _describe_source(value.path), value.sha256 if value.checked else None
    if isinstance(value, StoredVideo):
        return _describe_source(value.reader.path), value.sha256
    if isinstance(value, str | os.PathLike) and os.path.isfile(value):
        return os.path.abspath(value), images.digest(Path(value)).hex() if hashes_files else None
    if isinstance(value, str | bytes | os.PathLike):
        return None, hashlib.sha256(os.fsencode(value)).hexdigest()
    if isinstance(value, list | tuple | int | float) or hasattr(value, "__array__"):
        with suppress(ValueError, TypeError):  # It may be ragged, or hold any objects.
            if (array := np.asarray(value)).dtype != object:
                return None, hashlib.sha256(_as_fed(array).tobytes()).hexdigest()
            return None, hashlib.sha256("\0".join(array.flat).encode()).hexdigest()
    return None, None


def _as_fed(array: np.ndarray) -> np.ndarray:
    """Returns the values as a model gets them, whichever float type they were saved in."""
    return np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else None)


def _describe_source(source: ImageSource) -> str:
    return f"{source.file}, {source.position}" if isinstance(source, EmbeddedImage) else str(source)


def _number_repeats(contents: np.ndarray) -> np.ndarray:
    """Tells equal rows apart if most are repeats, as in a table of categories."""
    if 2 * len(np.unique(contents)) >= len(contents) + 1:
        return contents
    seen, numbered = Counter[int](), []
    for content in contents.tolist():
        seen[content] += 1
        numbered.append(f"{content} {seen[content]}")
    return hash_all(numbered)


def _pairs(labels: np.ndarray | None, classes: int) -> ClassPairs | None:
    """Returns None unless each label is a class index, or has a value for each class."""
    if labels is None or not classes or labels.dtype.kind not in "biuf":
        return None
    if labels.shape[1:] in ((), (1,)) and labels.dtype.kind != "f":
        rows = np.flatnonzero((labels >= 0) & (labels < classes))
        return ClassPairs(rows, labels.ravel()[rows].astype(int))
    return ClassPairs(*np.nonzero(labels >= 0.5)) if labels.shape[1:] == (classes,) else None
