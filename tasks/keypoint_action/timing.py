"""Chooses the frames of a sequence that the model sees."""

from __future__ import annotations

import math

import numpy as np


def kept_frames(
    length: int, stride: int, slots: int, jitter: float, rng: np.random.Generator | None
) -> np.ndarray:
    """Every `stride`-th frame, or `slots` of them spread evenly if those would be too many.

    With `rng`, up to the share `jitter` of the sequence is cut from its ends, and the rest
    plays up to `1 + jitter` times faster or slower.
    """
    start, span, step = 0.0, float(length), float(stride)
    if rng is not None and jitter:
        cut, where, speed = rng.random(3)
        span = length * (1 - jitter * cut)
        start = (length - span) * where
        step *= (1 + jitter) ** (2 * speed - 1)
    count = math.ceil(span / step)
    if count > slots:
        count, step = slots, span / slots
    kept: np.ndarray = np.minimum((start + np.arange(count) * step).astype(int), length - 1)
    return kept
