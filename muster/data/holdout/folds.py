"""Divides examples into stratified folds that change little as the data grows."""

from __future__ import annotations

import numpy as np

from muster.contracts import DataError
from muster.data.holdout.identity import ClassPairs
from muster.data.holdout.sides import draw_uniform

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def assign_folds(keys: np.ndarray, pairs: ClassPairs | None, folds: int, seed: int) -> np.ndarray:
    """Returns each example's fold. Those with equal keys form a unit, which stays together.

    Each class's units are put in the order of their hashes, and that row is cut into equal parts.
    An added unit therefore moves only the units beside the cuts of its own class.
    """
    distinct, units, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if len(distinct) < folds:
        raise DataError(
            f"data.folds={folds}: the data has only {len(distinct)} different examples or groups."
        )
    draws = draw_uniform(distinct, seed)
    assigned = _cut(draws, _find_strata(units, pairs), sizes, folds)
    if len(np.unique(assigned)) < folds:  # The units are few, and unequal.
        assigned = draws.argsort().argsort() * folds // len(draws)
    return np.asarray(assigned[units])


def _find_strata(units: np.ndarray, pairs: ClassPairs | None) -> np.ndarray:
    """Returns each unit's rarest class plus one, or 0 if it has none."""
    strata = np.zeros(units.max() + 1, np.int64)
    if pairs and len(pairs.rows):
        classes = pairs.classes.astype(np.int64)
        order = np.lexsort((classes, np.bincount(classes)[classes]))
        labelled, rarest = np.unique(units[pairs.rows[order]], return_index=True)
        strata[labelled] = classes[order[rarest]] + 1
    return strata


def _cut(draws: np.ndarray, strata: np.ndarray, sizes: np.ndarray, folds: int) -> np.ndarray:
    order = np.lexsort((draws, strata))
    strata, sizes, totals = strata[order], sizes[order], np.bincount(strata, sizes)
    starts = sizes.cumsum() - sizes - (totals.cumsum() - totals)[strata]
    # Each class rounds its cuts differently, so that the remainders spread over the folds.
    phases = (0.5 + strata * _GOLDEN_RATIO) % 1
    assigned = np.empty(len(order), np.int64)
    assigned[order] = (starts + phases * sizes) * folds // totals[strata]
    return assigned
