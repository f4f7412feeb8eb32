"""Evaluates an external task with its own pipeline, step and reducers."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from muster.compat.tf_internals import call_with_autograph
from muster.contracts import DataError, tf
from muster.contracts.external import ExternalSteps
from muster.engine import tracing
from muster.engine.distribute.runtime import Runtime
from muster.engine.evaluation.metrics import DivergedError, Evaluation, check_monitor
from muster.engine.experiment import Experiment
from muster.engine.external import datasets
from muster.engine.external.metrics import read_metrics, reset_metrics, to_numbers

log = logging.getLogger("muster")


class ExternalEvaluator:
    """Every worker reads the whole split, because a reducer sees only its own worker's batches."""

    def __init__(self, experiment: Experiment, steps: ExternalSteps, runtime: Runtime) -> None:
        self._experiment, self._steps, self._devices = experiment, steps, runtime.devices
        key, size = experiment.first_task.batch_size_setting(experiment.trainer, training=False)
        runtime.devices.check_batch(key, size)
        self._step = tracing.to_graph(self._distributed_step, runtime)
        self._has_warned = False

    def evaluate(
        self, split: str, after_batch: Callable[[int, int], None], max_batches: int | None
    ) -> Evaluation:
        steps, monitor = self._steps, self._experiment.monitor
        if not steps.can_evaluate:
            self._warn_once("There is no validation data, so the run is not scored.")
            return Evaluation({monitor: None}, {}, {})
        reset_metrics(steps.evaluation_metrics)
        losses, state = self._run_batches(split, after_batch, max_batches)
        metrics = read_metrics(steps.evaluation_metrics)
        reset_metrics(steps.evaluation_metrics)  # Training shares the model's own.
        if losses:
            metrics["loss"] = loss = float(np.mean(losses))
            if not math.isfinite(loss) and max_batches is None:
                raise DivergedError(f"The loss is {loss} in evaluation.")
        if max_batches is None:
            reduced = steps.reduce(state)
        else:
            reduced = {monitor: None}
            with suppress(Exception):  # A reducer, such as BLEU's, may need the whole split.
                reduced = steps.reduce(state)
        metrics |= to_numbers(reduced)
        check_monitor(monitor, metrics)
        pictures = {
            re.sub(r"\W", "-", name): _to_pixels(np.asarray(image)[0])
            for name, image in reduced.items()
            if np.ndim(image) == 4 and self._experiment.trainer.pictures
        }
        return Evaluation(metrics, pictures, {})

    def _run_batches(
        self, split: str, after_batch: Callable[[int, int], None], max_batches: int | None
    ) -> tuple[list[float], Any]:
        """Returns the loss of each replica's batches, and the task's aggregate."""
        iterator, limit = iter(self._dataset), self._steps.evaluation_batches
        total = max_batches or (limit and limit[0] * self._devices.workers)
        losses, state, done = [], None, 0
        while done != total:
            try:
                own, outputs = self._step(iterator)
            except (StopIteration, tf.errors.OutOfRangeError):
                break
            except tf.errors.OpError as error:
                datasets.raise_if_unreadable(error, split)
                raise
            losses += [float(loss) for loss in own]
            state, done = self._steps.aggregate(state, outputs), done + 1
            after_batch(done, total or done + 1)
        else:
            if limit and not max_batches and iterator.get_next_as_optional().has_value():
                self._warn_once(
                    f"{limit[1]}={limit[0]} scores only part of the {split} data. -1 scores all."
                )
        if not done:
            raise DataError(
                f"The {split} data gives no batch. If it is smaller than one, lower "
                "trainer.eval_batch_size."
            )
        return losses, state

    @cached_property
    def _dataset(self) -> Any:
        return self._devices.strategy.distribute_datasets_from_function(self._make_dataset)

    def _make_dataset(self, context: tf.distribute.InputContext) -> tf.data.Dataset:
        if self._devices.workers > 1:
            context = tf.distribute.InputContext(num_replicas_in_sync=self._devices.replicas)
        seed = self._experiment.config.seed
        return datasets.make_dataset(self._steps, context, seed, training=False)

    def _distributed_step(self, iterator: Any) -> tuple[list[tf.Tensor], Any]:
        def replica_step(batch: Any) -> tuple[Any, Any]:
            arguments = self._steps.model, datasets.copy_structure(batch)
            converts = not tf.executing_eagerly()
            loss, outputs = call_with_autograph(self._steps.evaluate_batch, converts, *arguments)
            return [] if loss is None else [tf.reduce_mean(tf.cast(loss, tf.float32))], outputs

        results = self._devices.run(replica_step, next(iterator))
        by_replica = self._devices.strategy.experimental_local_results
        losses, outputs = tf.nest.map_structure(by_replica, results)
        return tf.nest.flatten(losses), outputs

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            log.warning("%s", message)
        self._has_warned = True


def _to_pixels(image: np.ndarray) -> np.ndarray:
    """Floats run from 0 to 1, as in TensorBoard."""
    return image if image.dtype == np.uint8 else (np.clip(image, 0, 1) * 255).astype(np.uint8)
