"""The training step of an external task: its gradients, and Muster's update."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from muster.compat.tf_internals import call_with_autograph
from muster.config.run_config import TaskName
from muster.contracts import ConfigError, tf
from muster.contracts.external import ExternalSteps
from muster.contracts.seeds import make_rng, seed_scope
from muster.engine import tracing
from muster.engine.evaluation.metrics import MetricValues
from muster.engine.experiment import Experiment
from muster.engine.external import datasets
from muster.engine.external.metrics import read_metrics, reset_metrics
from muster.engine.loop.feed import Feed, Feeds
from muster.engine.loop.loss import find_decayed
from muster.engine.loop.tf_data_feed import DatasetFeeder, draw_seeds
from muster.engine.loop.train_step import ReplicaStep, StepRecord, Tasks, TrainStep

if TYPE_CHECKING:
    from muster.engine.loop.train_state import TrainState

log = logging.getLogger("muster")


class ExternalTrainStep(TrainStep):
    """It is traced for the element spec of an `ExternalFeeder`, whose shapes may vary."""

    input_spec: Feeds

    @property
    def steps(self) -> ExternalSteps:
        return cast(ExternalSteps, self.models.external)

    def trace(
        self,
        tasks: Tasks,
        driver_arrays: Mapping[str, np.ndarray] | None = None,
        feeds: Feeds | None = None,
    ) -> Any:
        return super().trace(tasks, driver_arrays, self.input_spec)

    def pop_metrics(self, tasks: Iterable[TaskName]) -> MetricValues:
        values = read_metrics(self.steps.train_metrics)
        reset_metrics(self.steps.train_metrics)
        return values

    def _warn_of_hidden_state(self, ops: Iterable[str]) -> None:
        """Its resume is not exact in any case, as the feeder says."""

    def _make_replica_step(self, record: StepRecord) -> ReplicaStep:
        feed = record.inputs.feeds["train"][None]
        record.objectives["train"] = cast(Any, _MicroBatches(self.models.tasks, feed))
        return _ExternalReplicaStep(self, record, None)


class _MicroBatches:
    """What `ReplicaStep` needs of an `Objective`, if it computes no loss."""

    def __init__(self, tasks: Any, feed: Feed) -> None:
        self.tasks, self.micro_batches, self.seeds = tasks, feed.batch, tf.unstack(feed.model_seeds)


class _ExternalReplicaStep(ReplicaStep):
    _owner: ExternalTrainStep

    def _trace_once(self, function: Callable[..., Any]) -> Any:
        return tracing.jit_compile(function, self._owner.runtime)  # Its replicas may communicate.

    def _backward(
        self, loss_fn: Any, sources: list[tf.Variable], batches: Any, seed: tf.Tensor
    ) -> tuple[dict[int, tf.Tensor], dict[str, tf.Tensor], Any]:
        owner, trainer = self._owner, self._owner.experiment.trainer
        scale = owner.updater.loss_scale
        arguments = (
            self.model,
            datasets.copy_structure(batches),
            scale and tf.identity(scale.factor),
        )
        with seed_scope(seed):
            converts = not tf.executing_eagerly()
            loss, pairs = call_with_autograph(owner.steps.compute_gradients, converts, *arguments)
        known = set(map(id, owner.models.weights.values()))
        if strangers := [variable.name for _, variable in pairs if id(variable) not in known]:
            raise ConfigError(f"The task's step trains {strangers[0]}, which its model lacks.")
        positions = {id(variable): i for i, variable in enumerate(sources)}  # without the frozen
        gradients = {
            positions[id(variable)]: tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)
            for gradient, variable in pairs
            if gradient is not None and id(variable) in positions
        }
        if trainer.accumulate > 1:
            gradients = {i: gradient / trainer.accumulate for i, gradient in gradients.items()}
        pieces = trainer.accumulate * self._devices.replicas
        losses = {"loss": tf.reduce_mean(tf.cast(loss, tf.float32)) / pieces}
        if decayed := find_decayed(owner.models.trainable, self._group, trainer):
            losses["loss/l2"] = trainer.l2 / pieces * sum(map(tf.nn.l2_loss, decayed))
            losses["loss"] += losses["loss/l2"]
            for i in (positions[id(variable)] for variable in decayed):
                gradients[i] = gradients.get(i, 0.0) + trainer.l2 / pieces * sources[i]
        return gradients, losses, {}


class ExternalFeeder(DatasetFeeder):
    """Feeds the task's own batches as they are. A resume restarts them, with other seeds."""

    def __init__(self, experiment: Experiment, state: TrainState, first_step: int) -> None:
        self._step = step = cast(ExternalTrainStep, state.train_step)
        self._seed, self._first_step = experiment.config.seed, first_step
        self._accumulate, self._devices = experiment.trainer.accumulate, state.runtime.devices
        self._iterator = None
        reset_metrics(step.steps.train_metrics)
        if experiment.steps:
            self._iterator = self._devices.make_iterator(self._make_dataset)
            step.template = self._template
            spec = list(self._iterator.element_spec)
            step.input_spec = tf.nest.pack_sequence_as(self._template, spec)
        if 0 < first_step < experiment.steps:
            log.info("The training data starts again from its beginning, with other seeds.")

    def make_iterator(self) -> Any:
        return self._iterator

    def raise_error(self) -> None:
        datasets.raise_if_unreadable(sys.exception(), "training")

    def _make_dataset(self, context: tf.distribute.InputContext) -> tf.data.Dataset:
        seed = int(make_rng(self._seed, "tf.data seed", self._first_step).integers(2**31))
        batches = datasets.make_dataset(self._step.steps, context, seed, training=True)
        spec, count, batches = batches.element_spec, self._accumulate, batches.repeat()
        if count > 1:
            if not all(leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(spec)):
                raise ConfigError(f"trainer.accumulate={count}: the batches vary in shape.")
            batches = batches.batch(count, drop_remainder=True)
        self._template = {"train": {None: Feed([spec] * count, 0, 0)}}

        def to_feed(number: tf.Tensor, batch: Any) -> tuple[tf.Tensor, ...]:
            leaves = tf.nest.flatten(batch)
            if count > 1:
                leaves = [leaf[i] for i in range(count) for leaf in leaves]
            return (*leaves, *draw_seeds(self._seed, context, number, count))

        replicas = context.num_replicas_in_sync // context.num_input_pipelines
        return batches.enumerate(self._first_step * replicas).map(to_feed)
