"""Scores an export on a whole split in its own runtime, with the task's metrics."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.contracts import ConfigError, DataError, MusterError, tf
from muster.contracts.serving import Signature
from muster.data.loader import prefetch
from muster.engine import tracing
from muster.engine.evaluation.metrics import MetricSet, MetricValues
from muster.engine.task_bundle import TaskBundle
from muster.inference.predictor import Predictor, stack_batches
from muster.inference.progress import show_progress
from muster.inference.tracing import Arrays, feed

Call = Callable[..., Mapping[str, Any]]


@dataclass(frozen=True)
class Score:
    """`latency_ms` is the median time of a call with one example."""

    metrics: MetricValues
    examples: int
    latency_ms: float


def run(failure: str, call: Call, inputs: Arrays) -> dict[str, np.ndarray]:
    """Returns the outputs for a batch of one, without its axis."""
    try:
        return {name: np.asarray(rows)[0, ...] for name, rows in call(**inputs).items()}
    except (tf.errors.OpError, RuntimeError) as error:
        raise MusterError(f"{failure}: {error}") from None


def score(
    predictor: Predictor, bundle: TaskBundle, label: str, calls: Iterable[tuple[Signature, Call]]
) -> Score:
    """Gives each example of the bundle's one split to the first signature that takes it."""
    ((split, examples),), calls = bundle.splits.items(), list(calls)
    serving = predictor.serving
    if not (metrics := MetricSet(serving.task.metrics(training=False), bundle, split)):
        raise ConfigError("An export has no loss, and this run has no metric to score it by.")
    find_labels = tf.function(lambda batch: predictor.postprocess(batch)[0], autograph=False)

    def load(index: int) -> tuple[Any, Call, Arrays]:
        batch = stack_batches([bundle.prepare(example := examples[index], None)], 1)[0]
        batch = {name: rows[0] for name, rows in batch.items()}
        batch["index"] = np.full_like(batch["index"], index)
        for signature, call in calls:
            if inputs := feed(predictor, signature, example):
                return batch, call, inputs
        raise DataError(f"{label} takes no input like {split} example {index}.")

    seconds = []
    loaded = prefetch(load, range(len(examples)), 1)
    with closing(loaded), show_progress(len(examples), "examples") as advance:
        for batch, call, inputs in loaded:
            start = time.perf_counter()
            outputs = run(f"{label} fails", call, inputs)
            seconds.append(time.perf_counter() - start)
            row = tracing.call(serving.restore_predictions, outputs)
            predictions = tf.nest.map_structure(lambda x: np.asarray(x)[None], row)
            metrics.update((tf.nest.map_structure(np.asarray, find_labels(batch)), predictions))
            advance()
    return Score(metrics.result(), len(examples), 1000 * statistics.median(seconds))
