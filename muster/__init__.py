"""Muster, an experiment runner for TensorFlow. These names are the whole public API."""

from muster.cli.api import list_runs, main, train
from muster.contracts import (
    Batch,
    ConfigError,
    Count,
    Data,
    DataError,
    DataSpec,
    Example,
    HostMetric,
    Losses,
    Metrics,
    MusterError,
    Schedule,
    Step,
    Task,
    Trainer,
    keras,
    next_seed,
    tf,
)
from muster.registry import register

__all__ = [
    "Batch",
    "ConfigError",
    "Count",
    "Data",
    "DataError",
    "DataSpec",
    "Example",
    "HostMetric",
    "Losses",
    "Metrics",
    "MusterError",
    "Schedule",
    "Step",
    "Task",
    "Trainer",
    "keras",
    "list_runs",
    "main",
    "next_seed",
    "register",
    "tf",
    "train",
]
