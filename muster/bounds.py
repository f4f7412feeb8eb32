"""Annotations for settings with a limited range, as in `width: PositiveInt = 8`."""

from muster.contracts.bounds import (
    BIASES_AND_NORMS,
    Check,
    Decay,
    Fraction,
    NamesRun,
    Natural,
    NonNegative,
    Pattern,
    Positive,
    PositiveInt,
)
from muster.contracts.buckets import PathOrUrl

__all__ = [
    "BIASES_AND_NORMS",
    "Check",
    "Decay",
    "Fraction",
    "NamesRun",
    "Natural",
    "NonNegative",
    "PathOrUrl",
    "Pattern",
    "Positive",
    "PositiveInt",
]
