"""Dataset statistics: class counts, size distributions and duplicates between splits."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from muster.contracts import Data, DataSpec, Example, Examples
from muster.contracts.facts import Facts
from muster.data import leaks
from muster.data.formats.classification.videos import StoredVideo
from muster.data.io import images
from muster.data.io.embedded import ImageSource
from muster.data.io.images import ImageFile

_INPUT_FIELDS = ("image", "input", "video", "keypoints", "features")


def summarize(data: Data, splits: Mapping[str, Examples], limit: int | None) -> dict[str, Any]:
    """Returns the statistics of the first `limit` examples of each split, as JSON values."""
    summaries, duplicates = {}, []
    first_seen: dict[bytes | str, tuple[str, str]] = {}
    for name in dict.fromkeys(("train", "validation", "test", *splits)):
        if name not in splits or (name == "test" and splits[name] is splits["validation"]):
            continue
        summaries[name], digests = _summarize_split(data.spec, splits[name], limit)
        for digest, file in digests:
            split, other = first_seen.setdefault(digest, (name, file))
            if split != name:
                duplicates += [{"split": name, "file": file, "other_split": split, "other": other}]
    problems = [problem for problem in data.problems if not problem.kind.endswith(leaks.LEAK_KIND)]
    return {
        "input_shape": list(data.spec.input_shape),
        "classes": list(data.spec.classes),
        "splits": summaries,
        "bad_examples": sum(problem.bad for problem in problems),
        "problems": [dataclasses.asdict(problem) for problem in problems],
        "duplicates": duplicates,
    }


def get_input(example: Example) -> Any:
    """Returns the example's image, video or sequence, or None."""
    return next((example[key] for key in _INPUT_FIELDS if key in example), None)


def source_file(content: Any) -> ImageSource | None:
    """Returns the file that stores an image or a video, or None."""
    if isinstance(content, ImageFile | StoredVideo):
        return content.path if isinstance(content, ImageFile) else content.reader.path
    return Path(content) if isinstance(content, str | os.PathLike) else None


def _summarize_split(
    spec: DataSpec, examples: Examples, limit: int | None
) -> tuple[dict[str, Any], list[tuple[bytes | str, str]]]:
    """Also returns each input's digest and location, from the same single pass."""
    count, facts = min(len(examples), limit or len(examples)), Facts.of(spec)
    class_counts, measured, digests = np.zeros(len(spec.classes), int), defaultdict(list), []
    for index in range(count):
        content = get_input(example := examples[index])
        for name, value in _measure(example, content, facts).items():
            measured[name].append(value)
        if spec.classes:
            np.add.at(class_counts, _class_indices(example, len(spec.classes), facts), 1)
        if (digest := _digest(content) or _digest_record(example)) is not None:
            digests.append((digest, str(source_file(content) or f"example {index}")))
    sizes = {name: np.hstack(values) for name, values in measured.items()}
    summary: dict[str, Any] = {"examples": len(examples), "counted": count}
    if (objects := sizes.get("objects")) is not None:
        summary |= {"objects": int(objects.sum()), "without_objects": int((objects == 0).sum())}
    summary["classes"] = dict(zip(spec.classes, class_counts.tolist(), strict=True))
    summary["sizes"] = {name: _quantiles(values) for name, values in sizes.items() if len(values)}
    return summary, digests


def _measure(example: Example, content: Any, facts: Facts) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    if "video" in example or "keypoints" in example or "features" in example:
        sizes["frames"] = len(content)
    if source_file(content) or "image" in example or facts.pixels:
        size = content.size if isinstance(content, StoredVideo) else images.size_of(content)
        sizes |= {"width": size[1], "height": size[0]}
    if isinstance(example.get("text"), str):
        sizes["characters"] = len(example["text"]) + len(example.get("text_pair", ""))
    if "boxes" in example and "labels" in example:
        top, left, bottom, right = np.asarray(example["boxes"], float).reshape(-1, 4).T
        sizes |= {"objects": len(top), "box_width": right - left, "box_height": bottom - top}
    return sizes


def _class_indices(example: Example, num_classes: int, facts: Facts) -> np.ndarray:
    labels = np.ravel(example.get("labels", example.get("label", [])))
    if "labels" not in example and len(labels) == num_classes > 1:  # multi-hot, or probabilities
        labels = np.flatnonzero(labels) if facts.labels == "multi" else np.ravel(labels.argmax())
    return labels[(labels >= 0) & (labels < num_classes)].astype(int)


def _digest(content: Any) -> bytes | str | None:
    if isinstance(content, ImageFile | StoredVideo):
        return str(content.sha256)
    if file := source_file(content):
        return images.digest(file).hex()
    if isinstance(content, np.ndarray) and content.size > 1:
        return hashlib.sha256(repr(content.shape).encode() + content.tobytes()).digest()
    return None


def _digest_record(example: Example) -> bytes | None:
    """Hashes a text, or a table's row."""
    names = sorted(name for name in example if name.startswith(("text", "input/")))
    cells = [np.asarray(example[name]).tolist() for name in names]
    return hashlib.sha256(repr(cells).encode()).digest() if cells else None


def _quantiles(values: np.ndarray) -> dict[str, float]:
    quantiles = np.quantile(values, [0, 0.5, 1]).round(1).tolist()
    return dict(zip(("min", "median", "max"), quantiles, strict=True))
