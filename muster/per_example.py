"""What a `HostMetric` keeps of each example, for `muster compare` and `muster analyze`."""

from muster.contracts.per_example import AveragePrecision, CurveArea, Ratio, RSquared, Statistic
from muster.contracts.predictions import (
    ClassScores,
    DetectedObjects,
    PixelConfusions,
    PredictedValues,
    Predictions,
)

__all__ = [
    "AveragePrecision",
    "ClassScores",
    "CurveArea",
    "DetectedObjects",
    "PixelConfusions",
    "PredictedValues",
    "Predictions",
    "RSquared",
    "Ratio",
    "Statistic",
]
