"""Each example's prediction beside its truth, from which `muster analyze` explains the errors.

They are plain arrays, so reading them needs neither TensorFlow nor the task's code. Examples are
numbered in the order of the metric's updates, and classes as in the `DataSpec`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

_MAX_DENSE_CLASSES = 100
_LOWEST_KEPT = 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class Predictions:
    """The base class of the kinds in this module.

    Attributes:
        examples: The number of examples.
    """

    _example_fields: ClassVar[Sequence[str]] = ()
    _object_fields: ClassVar[Sequence[str]] = ()

    examples: int

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins those of several batches or folds, and numbers their examples through."""
        counts = [part.examples for part in parts]
        objects = [len(getattr(part, "object_rows", ())) for part in parts]
        joined: dict[str, Any] = {"examples": sum(counts)}
        for name in (x.name for x in fields(cls) if x.name != "examples"):
            columns = [getattr(part, name) for part in parts]
            if name in (*cls._example_fields, *cls._object_fields):
                starts = np.cumsum([0, *(counts if name in cls._example_fields else objects)])
                columns = [
                    np.where(x >= 0, x + start, -1)
                    for x, start in zip(columns, starts, strict=False)
                ]
            if any(column is None for column in columns):
                joined[name] = None
            elif isinstance(first := columns[0], Predictions):
                joined[name] = first.concatenate(columns)
            else:
                joined[name] = np.concatenate(columns) if isinstance(first, np.ndarray) else first
        return cls(**joined)


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassScores(Predictions):
    """A classifier's probabilities, as a sparse table. Make one with `of_tables`.

    Attributes:
        is_multi_label: Whether an example has any number of classes, and not exactly one.
        rows: The example of each entry, ascending. The other arrays are as long.
        classes: The entry's class.
        scores: Its probability.
        positives: Whether the example is labelled with that class.
    """

    _example_fields = ("rows",)

    is_multi_label: bool
    rows: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    positives: np.ndarray

    @classmethod
    def of_tables(cls, labels: Any, probabilities: Any, *, is_multi_label: bool = False) -> Self:
        """Takes class indices or label vectors, and probabilities as [example, class].

        With over 100 classes, it keeps a probability below 0.001 only for a label or a top class.
        """
        labels, scores = np.asarray(labels), np.asarray(probabilities, np.float32)
        columns = np.arange(scores.shape[1])
        if labels.ndim == 2:
            labels = labels >= 0.5 if is_multi_label else labels.argmax(axis=1)
        positives = labels if labels.ndim == 2 else labels[:, None] == columns
        lowest = _LOWEST_KEPT if len(columns) > _MAX_DENSE_CLASSES else 0
        is_top = columns == scores.argmax(axis=1)[:, None]
        rows, classes = np.nonzero(positives | is_top | (scores >= lowest))
        return cls(
            examples=len(scores),
            is_multi_label=is_multi_label,
            rows=rows,
            classes=classes,
            scores=scores[rows, classes],
            positives=positives[rows, classes],
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class DetectedObjects(Predictions):
    """Detections and objects, matched by COCO's rules at an IoU of 0.5.

    Boxes are (ymin, xmin, ymax, xmax) in pixels. Crowds and difficult objects are left out. Where
    an array holds the number of an object, -1 stands for none.

    Attributes:
        compared: What the overlaps are of: `boxes` or `masks`.
        rows: The example of each detection, ascending.
        classes: Each detection's class.
        scores: Its score.
        boxes: Its box.
        matches: The object that it has found.
        ignored: Whether it lies on a crowd or a difficult object, and is neither right nor wrong.
        nearest: [detection, 2]: the object that it overlaps most, of its class and of any other.
        ious: The same shape: those two overlaps.
        object_rows: The example of each object, ascending.
        object_classes: Each object's class.
        object_boxes: Its box.
        object_areas: Its area in pixels.
    """

    _example_fields = ("rows", "object_rows")
    _object_fields = ("matches", "nearest")

    compared: str
    rows: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    matches: np.ndarray
    ignored: np.ndarray
    nearest: np.ndarray
    ious: np.ndarray
    object_rows: np.ndarray
    object_classes: np.ndarray
    object_boxes: np.ndarray
    object_areas: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class PixelConfusions(Predictions):
    """Each image's confusion matrix, as a sparse table.

    Attributes:
        rows: The example of each entry.
        truths: The entry's true class.
        classes: Its predicted class.
        counts: Its number of pixels.
        mapped: Some examples, such as the worst.
        maps: [mapped example, (truth, prediction), y, x]: their masks at one small size, with 0
            for ignored pixels and with classes counted from 1.
        sample: The probabilities of a random sample of the pixels, if they are known.
    """

    _example_fields = ("rows", "mapped")

    rows: np.ndarray
    truths: np.ndarray
    classes: np.ndarray
    counts: np.ndarray
    mapped: np.ndarray
    maps: np.ndarray
    sample: ClassScores | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class PredictedValues(Predictions):
    """A regression's results.

    Attributes:
        labels: [example, output].
        predictions: The same.
        names: The outputs' names, if they have any.
    """

    labels: np.ndarray
    predictions: np.ndarray
    names: Sequence[str] = ()
