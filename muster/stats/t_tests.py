"""Student's t intervals for means over seeds or folds, and for differences between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

ALPHA = 0.05


class Interval(NamedTuple):
    """A confidence interval, with the two-sided p-value for a true value of 0 if there is one."""

    low: float
    high: float
    p_value: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def variance(values: Sequence[float]) -> float:
    """Returns the sample variance. That of the `statistics` module is 50 times slower."""
    centre = mean(values)
    return math.fsum((value - centre) ** 2 for value in values) / (len(values) - 1)


def one_sample(
    values: Sequence[float], alpha: float = ALPHA, test_to_train: float = 0.0
) -> Interval | None:
    """Returns the interval of the mean. Given paired differences, this is the paired t-test.

    Args:
        values: With fewer than two, or if all are the same, there is no interval.
        alpha: One minus the confidence level.
        test_to_train: For resampled splits, the ratio of their sizes. Nadeau and Bengio's
            correction then widens the interval, since the training sets overlap.
    """
    if len(values) < 2:
        return None
    error = math.sqrt(variance(values) * (1 / len(values) + test_to_train))
    return _to_interval(mean(values), error, len(values) - 1, alpha)


def two_samples(a: Sequence[float], b: Sequence[float], alpha: float = ALPHA) -> Interval | None:
    """Returns Welch's interval of mean(b) - mean(a). A lone value borrows the other's variance."""
    fewer, more = sorted((a, b), key=len)
    if len(more) < 2:
        return None
    if len(fewer) == 1:
        squared_error, freedom = variance(more) * (1 + 1 / len(more)), len(more) - 1.0
    else:
        terms = [(variance(x) / len(x), len(x) - 1) for x in (a, b)]
        squared_error = sum(term for term, _ in terms)
        freedom = squared_error**2 / (sum(term**2 / count for term, count in terms) or 1)
    return _to_interval(mean(b) - mean(a), math.sqrt(squared_error), freedom, alpha)


def _to_interval(centre: float, error: float, freedom: float, alpha: float) -> Interval | None:
    from scipy import special  # scipy.stats would take a second to import.

    if error <= 1e-12 * max(abs(centre), 1):  # Equal scores say nothing about the spread.
        return None
    half = error * float(special.stdtrit(freedom, 1 - alpha / 2))
    p_value = 2 * float(special.stdtr(freedom, -abs(centre) / error))
    return Interval(centre - half, centre + half, p_value)
