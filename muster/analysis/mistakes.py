"""Ranks labels by how confidently the model disagrees with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from muster.contracts.predictions import (
    ClassScores,
    DetectedObjects,
    PixelConfusions,
    PredictedValues,
    Predictions,
)
from muster.stats import tide
from muster.stats.outcomes import find_best

_CONFIDENT = 0.5
_OUTLIER = 4  # robust standard deviations


class Suspect(NamedTuple):
    """A label to review.

    Attributes:
        row: Its example.
        suspicion: From 0 to 1. What it measures depends on the kind of prediction.
        is_likely: Whether the model disagrees confidently.
        box: Where in the image, for an object.
    """

    row: int
    label: Any
    suggested: Any
    suspicion: float
    is_likely: bool
    box: Sequence[float] = ()


def rank_suspects(predictions: Predictions, classes: Sequence[str]) -> list[Suspect]:
    """The most suspect come first."""
    if isinstance(predictions, ClassScores):
        find = _doubt_label_sets if predictions.is_multi_label else _doubt_labels
        suspects = find(predictions, classes)
    elif isinstance(predictions, DetectedObjects):
        suspects = _doubt_objects(predictions, classes)
    elif isinstance(predictions, PixelConfusions):
        suspects = _doubt_masks(predictions, classes)
    else:
        assert isinstance(predictions, PredictedValues)
        suspects = _doubt_values(predictions)
    return sorted(suspects, key=lambda suspect: -suspect.suspicion)


def _doubt_labels(x: ClassScores, classes: Sequence[str]) -> list[Suspect]:
    """The margin of the best other class over the label, as in confident learning."""
    own, top = np.flatnonzero(x.positives), find_best(x.rows, x.scores)
    rivals = np.where(x.positives, 0, x.scores)
    margins = (rivals[find_best(x.rows, rivals)] - x.scores[own]).tolist()
    return [
        Suspect(row, classes[label], classes[best], (1 + margin) / 2, margin >= _CONFIDENT)
        for row, (label, best, margin) in enumerate(
            zip(x.classes[own], x.classes[top], margins, strict=True)
        )
    ]


def _doubt_label_sets(x: ClassScores, classes: Sequence[str]) -> list[Suspect]:
    """Each example's class whose probability is furthest from its label."""
    gaps, suspects = np.abs(x.scores - x.positives), []
    for row, entry in enumerate(find_best(x.rows, gaps)):
        name, gap = classes[x.classes[entry]], float(gaps[entry])
        label, opposite = (name, f"not {name}") if x.positives[entry] else (f"not {name}", name)
        is_likely = 2 * gap - 1 >= _CONFIDENT
        suspects.append(Suspect(row, label, opposite if gap > 0.5 else label, gap, is_likely))
    return suspects


def _doubt_objects(x: DetectedObjects, classes: Sequence[str]) -> list[Suspect]:
    """Detections on no object or on one of another class, which score as the hits do.

    Scores differ by detector and class, so the suspicion is the share of the class's hits that
    score lower.
    """
    kinds, suspects = tide.classify_errors(x).kinds, []
    is_stray = np.isin(kinds, [tide.WRONG_CLASS, tide.BOTH, tide.BACKGROUND]) & ~x.ignored
    for label, name in enumerate(classes):
        hits = np.sort(x.scores[(kinds == tide.HIT) & (x.classes == label)])
        for i in np.flatnonzero(is_stray & (x.classes == label) & (x.scores > hits.min(initial=1))):
            share = float(np.searchsorted(hits, x.scores[i]) / (len(hits) + 1))
            is_labelled = kinds[i] == tide.WRONG_CLASS
            truth = classes[x.object_classes[x.nearest[i, 1]]] if is_labelled else None
            box = x.boxes[i].astype(float).round(1).tolist()
            suspects.append(Suspect(int(x.rows[i]), truth, name, share, share >= _CONFIDENT, box))
    return suspects


def _doubt_masks(x: PixelConfusions, classes: Sequence[str]) -> list[Suspect]:
    """The share of an image's labelled pixels that its largest confusion takes."""
    totals, wrong = np.bincount(x.rows, x.counts), np.flatnonzero(x.truths != x.classes)
    largest = wrong[find_best(x.rows[wrong], x.counts[wrong].astype(int))]
    shares = (x.counts[largest] / totals[x.rows[largest]]).tolist()
    # A poor model confuses much of every image, which says nothing about its label.
    usual = np.median(shares + [0] * (x.examples - len(shares)))
    lowest = float(max(_CONFIDENT / 2, 3 * usual))
    return [
        Suspect(int(x.rows[i]), classes[x.truths[i]], classes[x.classes[i]], share, share >= lowest)
        for i, share in zip(largest, shares, strict=True)
    ]


def _doubt_values(x: PredictedValues) -> list[Suspect]:
    """Each example's largest residual, against the median one of its output."""
    errors = np.abs(x.predictions - x.labels)
    sizes = errors / np.maximum(1.4826 * np.median(errors, axis=0), 1e-12)
    suspects = []
    for row, output in enumerate(sizes.argmax(axis=1)):
        size, pair = float(sizes[row, output]), (x.labels[row, output], x.predictions[row, output])
        label, suggested = (float(f"{value:.7g}") for value in pair)
        suspects.append(Suspect(row, label, suggested, size / (size + _OUTLIER), size >= _OUTLIER))
    return suspects
