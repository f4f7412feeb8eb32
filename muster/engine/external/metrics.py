"""Turns an external task's metrics, which may be vectors or dicts, into named numbers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from muster.contracts import keras
from muster.engine.evaluation.metrics import TAKEN_NAMES, MetricValues, to_metric_value


def read_metrics(metrics: Iterable[keras.metrics.Metric]) -> MetricValues:
    """Every worker must call it, since a result sums over all replicas."""
    return to_numbers({metric.name: metric.result() for metric in metrics})


def reset_metrics(metrics: Iterable[keras.metrics.Metric]) -> None:
    for metric in metrics:
        metric.reset_state()


def to_numbers(results: Mapping[str, Any]) -> MetricValues:
    """The items of a vector or a dict become `NAME/0` or `NAME/KEY`. A matrix is left out."""
    values: MetricValues = {}
    for name, result in results.items():
        name = f"task/{name}" if name in TAKEN_NAMES else name
        if isinstance(result, Mapping):
            values |= to_numbers({f"{name}/{key}": item for key, item in result.items()})
        elif (array := np.asarray(result)).size == 1:
            values[name] = to_metric_value(array.item())
        elif array.ndim == 1:
            values |= {f"{name}/{i}": to_metric_value(item) for i, item in enumerate(array)}
    return values
