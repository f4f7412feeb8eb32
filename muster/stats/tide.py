"""Splits a detector's lost AP50 by the kind of error, as TIDE does (Bolya et al., ECCV 2020)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from muster.contracts.predictions import DetectedObjects
from muster.stats.curves import Curve
from muster.stats.outcomes import MATCH_IOU, find_best

KINDS = ("wrong_class", "poor_box", "wrong_class_and_box", "duplicate", "background", "missed")
WRONG_CLASS, POOR_BOX, BOTH, DUPLICATE, BACKGROUND, MISSED = range(len(KINDS))
HIT = -1

_BACKGROUND_IOU = 0.1
_RECALL_LEVELS = np.arange(101) / 100


class Errors(NamedTuple):
    """Each detection's kind of error or `HIT`, and whether nothing comes near each object.

    Attributes:
        targets: The object that a detection would find if its error were fixed, or -1.
    """

    kinds: np.ndarray
    targets: np.ndarray
    is_missed: np.ndarray


def classify_errors(x: DetectedObjects) -> Errors:
    same, other = x.ious.T
    tests = {
        HIT: x.matches >= 0,
        POOR_BOX: (same >= np.float32(_BACKGROUND_IOU)) & (same <= MATCH_IOU),
        WRONG_CLASS: other >= MATCH_IOU,
        DUPLICATE: same >= MATCH_IOU,
        BACKGROUND: np.maximum(same, other) <= np.float32(_BACKGROUND_IOU),
    }
    kinds = np.select(list(tests.values()), list(tests), BOTH)
    near = np.select([kinds == POOR_BOX, kinds == WRONG_CLASS], list(x.nearest.T.astype(int)), -1)
    # Of the near misses of an object that nothing has found, only the best would find it.
    open_ones = np.flatnonzero((near >= 0) & ~np.isin(near, x.matches))
    best = open_ones[find_best(near[open_ones], x.scores[open_ones])]
    targets = np.full(len(kinds), -1)
    targets[best] = near[best]
    is_missed = ~np.isin(np.arange(len(x.object_rows)), np.concatenate([x.matches, targets]))
    return Errors(kinds, targets, is_missed)


def break_down(x: DetectedObjects, count: int) -> dict[str, float]:
    """Returns how much AP50 would rise if each kind of error alone were fixed."""
    errors, positives = classify_errors(x), np.bincount(x.object_classes, minlength=count)

    def compute_ap(fixed: int | None) -> float:
        is_fixed = errors.kinds == fixed
        mended = is_fixed & (errors.targets >= 0)
        classes = x.classes.astype(int)
        classes[mended] = x.object_classes[errors.targets[mended]]
        kept = np.flatnonzero(mended | ~(is_fixed | x.ignored))
        if fixed is not None:  # Among equal scores, TIDE then ranks the errors first.
            kept = kept[np.argsort(errors.kinds[kept] == HIT, kind="stable")]
        hits = mended | (errors.kinds == HIT)
        missed = np.bincount(x.object_classes[errors.is_missed], minlength=count)
        totals = positives - missed if fixed == MISSED else positives
        aps = []
        for label, total in enumerate(totals):
            own = kept[classes[kept] == label]
            if total or len(own):
                aps.append(Curve.of(x.scores[own], hits[own], total).interpolate(_RECALL_LEVELS))
        return float(np.mean(aps)) if aps else 0.0

    before = compute_ap(None)
    return {name: max(compute_ap(kind) - before, 0.0) for kind, name in enumerate(KINDS)}
