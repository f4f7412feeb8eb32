"""Reads and writes an evaluation's per-example results: per_example.npz and predictions.npz."""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.compat import remote
from muster.contracts import DataError
from muster.contracts.per_example import AveragePrecision, CurveArea, Ratio, RSquared, Statistic
from muster.contracts.predictions import (
    ClassScores,
    DetectedObjects,
    PixelConfusions,
    PredictedValues,
    Predictions,
)
from muster.runs import storage
from muster.runs.folder import FORMAT, check_format
from muster.runs.storage import AnyPath

FILE = "per_example.npz"
PREDICTIONS_FILE = "predictions.npz"

KINDS = {kind.__name__: kind for kind in (AveragePrecision, CurveArea, Ratio, RSquared)}
PREDICTION_KINDS = {
    kind.__name__: kind for kind in (ClassScores, DetectedObjects, PixelConfusions, PredictedValues)
}


@dataclass(frozen=True, eq=False)
class ScoredExamples:
    """One task's examples in an evaluation.

    Attributes:
        prefix: What comes before the names of its metrics, in a multitask run.
        count: The number of examples.
        ids: A hash of each one's content or path, if that is known.
        groups: A key that related examples share, if the run has held groups out.
        labels: A hash of all their labels, whatever their order, if those are known.
    """

    prefix: str
    count: int
    ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    statistics: Sequence[Statistic] = ()
    labels: str | None = None


@dataclass(frozen=True, eq=False)
class PredictedExamples:
    """One task's predictions in an evaluation.

    Attributes:
        prefix: What comes before the names of its metrics, in a multitask run.
        metrics: The evaluation's, without that prefix.
        indices: Each example's position in the scored split.
        positions: Its position in the data's own split, from which a holdout or a fold is taken.
        names: Its file, if the examples have any.
    """

    prefix: str
    metrics: Mapping[str, float | None]
    indices: np.ndarray
    positions: np.ndarray
    names: Sequence[str] | None
    predictions: Sequence[Predictions]


_RECORDS = {**KINDS, **PREDICTION_KINDS} | {
    kind.__name__: kind for kind in (ScoredExamples, PredictedExamples)
}


def write(path: AnyPath, step: int, tasks: Sequence[ScoredExamples | PredictedExamples]) -> None:
    """The array `header` is JSON, in which `{"array": NAME}` stands for another array."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = _narrow(value)
            return {"array": name}
        if dataclasses.is_dataclass(value):
            fields = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
            return {"kind": type(value).__name__, **fields}
        return value.item() if isinstance(value, np.generic) else list(value)

    header = json.dumps({"format": FORMAT, "step": step, "tasks": tasks}, default=encode)
    content = io.BytesIO()
    np.savez_compressed(content, header=np.frombuffer(header.encode(), np.uint8), **arrays)
    storage.write_atomic(path, content.getvalue())


def read(path: AnyPath) -> tuple[int, list[Any]]:
    """Returns the step and the tasks. Raises DataError if the file is missing or damaged."""
    with storage.read_errors(path):
        content = remote.read_bytes(path)
    try:
        arrays = np.load(io.BytesIO(content), allow_pickle=False)

        def decode(fields: dict[str, Any]) -> Any:
            if isinstance(fields.get("array"), str):
                return arrays[fields["array"]]
            if isinstance(fields.get("kind"), str):
                return _RECORDS[fields.pop("kind")](**fields)
            return fields

        check_format(json.loads(header := arrays["header"].tobytes()), path)
        stored = json.loads(header, object_hook=decode)
        return stored["step"], stored["tasks"]
    except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged: {error}") from None


def _narrow(array: np.ndarray) -> np.ndarray:
    """Signed counts and indices take the smallest type that holds them."""
    if array.dtype.kind != "i" or not array.size or array.min() < 0:
        return array
    return array.astype(np.min_scalar_type(array.max()))
