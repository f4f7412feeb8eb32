"""What `HostMetric.per_example_statistics` returns, so that `muster compare` can resample it."""

from muster.contracts.per_example import AveragePrecision, CurveArea, Ratio, RSquared, Statistic

__all__ = ["AveragePrecision", "CurveArea", "RSquared", "Ratio", "Statistic"]
