"""Schedules: a multiplier of the learning rate for each step. The engine adds the warm-up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated

from annotated_types import Ge, Gt, Lt, MinLen

from muster.contracts import Schedule, tf
from muster.contracts.bounds import Fraction, NonNegative, Positive
from muster.registry import register


@register.schedule
def constant() -> Schedule:
    """The peak rate throughout."""
    return lambda step: tf.constant(1.0)


@register.schedule
def cosine(total_steps: int, warmup_steps: float, /, *, floor: Fraction = 0.0) -> Schedule:
    """Half a cosine wave, from the end of the warm-up to the last step.

    Args:
        floor: Multiplier at the end, and after it.
    """
    return lambda step: _wave(1.0, floor, _progress(step, warmup_steps, total_steps))


@register.schedule
def cosine_restarts(
    total_steps: int,
    warmup_steps: float,
    /,
    *,
    period_steps: Positive | None = None,
    period_growth: Annotated[float, Ge(1)] = 1.0,
    peaks: Annotated[Sequence[Positive], MinLen(1)] = (1.0,),
    floor: Fraction = 0.0,
) -> Schedule:
    """Cosine decay that jumps back up at the start of each period.

    Args:
        period_steps: Length of the first period. Null is a third of what follows the warm-up.
        period_growth: Each period is this many times as long as the one before.
        peaks: Multiplier at the start of each period. The last one serves for all later ones.
        floor: Multiplier at the end of each period.
    """
    first = period_steps or max(total_steps - warmup_steps, 1) / 3

    def multiplier(step: tf.Tensor) -> tf.Tensor:
        spans = tf.maximum(_real(step) - warmup_steps, 0.0) / first
        if period_growth == 1:
            number = _whole(spans)
            progress = spans - number
        else:
            number = _whole(tf.math.log1p(spans * (period_growth - 1)) / math.log(period_growth))
            length = _real(period_growth) ** number
            progress = (spans - (length - 1) / (period_growth - 1)) / length
        peak = tf.gather(_real(peaks), tf.minimum(tf.cast(number, tf.int32), len(peaks) - 1))
        return _wave(peak, floor, progress)

    return multiplier


@register.schedule
def stepwise(
    total_steps: int,
    /,
    *,
    boundary_steps: Sequence[NonNegative] | None = None,
    factor: Positive = 0.1,
) -> Schedule:
    """Drops by a factor at each boundary. For drops at equal intervals, see `exponential`.

    Args:
        boundary_steps: The first step after each drop. Null is at 2/3 and 8/9 of the length.
        factor: What each drop multiplies the rate by.
    """
    bounds = (
        [total_steps * 2 / 3, total_steps * 8 / 9] if boundary_steps is None else boundary_steps
    )
    return lambda step: _real(factor) ** tf.reduce_sum(_real(_real(step) + _TINY >= _real(bounds)))


@register.schedule
def polynomial(total_steps: int, /, *, power: Positive = 0.9, floor: Fraction = 0.0) -> Schedule:
    """The share of the run that is left, to a power.

    Args:
        power: The exponent. 1 decays in a straight line.
        floor: Multiplier at the end, and after it.
    """
    return lambda step: floor + (1 - floor) * (1 - _progress(step, 0, total_steps)) ** power


@register.schedule
def exponential(
    total_steps: int,
    /,
    *,
    factor: Positive = 0.1,
    period_steps: Positive | None = None,
    staircase: bool = False,
) -> Schedule:
    """Shrinks by the same factor in each period.

    Args:
        factor: What one period multiplies the rate by.
        period_steps: The period. Null is half of the length.
        staircase: Drop at the end of each period, not smoothly.
    """

    def multiplier(step: tf.Tensor) -> tf.Tensor:
        periods = _real(step) / (period_steps or total_steps / 2)
        return _real(factor) ** (_whole(periods) if staircase else periods)

    return multiplier


@register.schedule
def one_cycle(
    total_steps: int,
    /,
    *,
    rise: Annotated[float, Gt(0), Lt(1)] = 0.3,
    start: Fraction = 0.04,
    floor: Fraction = 4e-6,
) -> Schedule:
    """Rises to the peak along a cosine, then falls along another. Momentum does not cycle.

    Args:
        rise: Share of the length spent rising.
        start: Multiplier at step 0.
        floor: Multiplier at the end, and after it.
    """
    top = rise * total_steps
    return lambda step: tf.where(
        _real(step) < top,
        _wave(start, 1.0, _progress(step, 0, top)),
        _wave(1.0, floor, _progress(step, top, total_steps)),
    )


# A boundary given in epochs may come out a rounding error above the step that it means.
_TINY = 1e-9


def _real(value: object) -> tf.Tensor:
    """In float64, since float32 cannot tell steps apart beyond 16 million."""
    return tf.cast(value, tf.float64) if tf.is_tensor(value) else tf.constant(value, tf.float64)


def _whole(value: tf.Tensor) -> tf.Tensor:
    return tf.floor(value + _TINY)


def _progress(step: tf.Tensor, first: float, last: float) -> tf.Tensor:
    return tf.clip_by_value((_real(step) - first) / max(last - first, _TINY), 0.0, 1.0)


def _wave(start: tf.Tensor | float, end: float, progress: tf.Tensor) -> tf.Tensor:
    return end + (start - end) * (1 + tf.cos(math.pi * progress)) / 2
