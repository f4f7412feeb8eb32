"""The bootstrap over examples."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from muster.stats.t_tests import ALPHA, Interval

_MAX_BATCH = 50
_MAX_BATCH_ITEMS = 2**22


def count_resamples(alpha: float) -> int:
    """Returns enough for 25 of them to lie beyond each end of the interval."""
    return round(50 / alpha)


def draw_weights(units: np.ndarray, resamples: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Yields batches [resample, example] of how often each example is drawn.

    Args:
        units: Each example's unit, numbered from 0. Units are drawn whole, with replacement.
        resamples: How many to draw in all.
        seed: With a fixed one, a comparison gives the same interval each time.
    """
    rng, count = np.random.default_rng(seed), int(units.max()) + 1
    batch = min(max(_MAX_BATCH_ITEMS // len(units), 1), _MAX_BATCH)
    for start in range(0, resamples, batch):
        size = min(batch, resamples - start)
        picks = rng.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        copies = np.bincount(picks.ravel(), minlength=size * count).reshape(size, count)
        yield copies[:, units].astype(np.float32)


def percentile_interval(values: np.ndarray, units: int, alpha: float = ALPHA) -> Interval | None:
    """Returns the percentile interval, or None if the statistic is often undefined.

    On a small sample the plain one is too narrow, so its level is raised as far as a t interval is
    wider than a normal one: Hesterberg's expanded percentile interval.
    """
    from scipy import special

    defined = values[~np.isnan(values)]
    if units < 2 or len(defined) < 0.95 * len(values):
        return None
    tail = special.ndtr(math.sqrt(units / (units - 1)) * special.stdtrit(units - 1, alpha / 2))
    return Interval(*np.quantile(defined, [tail, 1 - tail]).tolist())


def can_tell_apart(differing: int, alpha: float = ALPHA) -> bool:
    """Whether so many differing examples would convince a sign test, if all went the same way."""
    return 2.0 ** (1 - differing) <= alpha
