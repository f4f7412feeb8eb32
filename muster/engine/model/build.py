"""Builds the model of each task, and adapts any Keras model to the engine."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from muster.compat import keras3, keras_internals
from muster.compat.tf_internals import variable_id
from muster.config.run_config import TaskName
from muster.contracts import ConfigError, Task, keras, next_seed, tf
from muster.contracts.external import ExternalSteps
from muster.contracts.seeds import preserve_global_rngs
from muster.data.loader import EvalBatches, ShardSpec
from muster.engine.distribute.runtime import Runtime
from muster.engine.experiment import Experiment
from muster.engine.external.build import start_steps
from muster.engine.model import loaded_runs, variables
from muster.engine.model.variables import NamedVariables
from muster.engine.model.weight_sharing import WeightSharing
from muster.engine.task_bundle import TaskBundle

log = logging.getLogger("muster")


@dataclass(frozen=True)
class TaskModel:
    """The model of one task.

    Attributes:
        task: The result of `Task.for_model`.
        weights: The model's variables, by the model's own names for them.
        run_names: The name that each of those has in the run's checkpoints.
    """

    bundle: TaskBundle
    task: Task
    model: keras.Model
    weights: NamedVariables
    run_names: Mapping[str, str]

    @property
    def layers(self) -> list[keras.layers.Layer]:
        return keras_internals.flatten_layers(self.model)

    def names_of(self, subset: Iterable[tf.Variable]) -> list[str]:
        """Returns the run's names for some of the model's variables."""
        ids = set(map(id, subset))
        return [self.run_names[name] for name, v in self.weights.items() if id(v) in ids]


class ModelSet:
    """All models of a run, with their variables sorted by how they change.

    Attributes:
        tasks: The model of each task.
        first: That of the first or only task.
        weights: Every variable once, by the run's names.
        trainable: The variables that an optimizer updates.
        batch_stats: The variables that the forward pass updates, such as batch norm's statistics.
        batch_norms: The batch-norm layers that are not frozen.
        loaded_runs: The digest of each other run's weights that a component has loaded.
        external: The steps of an `ExternalTask`, if the run has one.
        pretrained: The origins of the pretrained weights that were loaded.

    Args:
        experiment: The tasks and their data.
        runtime: The devices.
        training: Whether the models will be trained.
        guest: Whether they are loaded beside whatever the process is doing, which goes on.
    """

    def __init__(
        self,
        experiment: Experiment,
        runtime: Runtime,
        *,
        training: bool = False,
        guest: bool = False,
    ) -> None:
        config, trainer, devices = experiment.config, experiment.trainer, runtime.devices
        sharing = WeightSharing(config.task.build().share if config.members else None)
        with ExitStack() as stack:
            if guest:
                stack.enter_context(preserve_global_rngs())
                stack.enter_context(keras_internals.fresh_session(config.seed))
            else:
                keras_internals.clear_session()
                keras.utils.set_random_seed(config.seed)
            if not (guest and tf.distribute.has_strategy()):  # Then it joins that run's replicas.
                stack.enter_context(devices.strategy.scope())
            self.loaded_runs = stack.enter_context(loaded_runs.collect())
            self.tasks: dict[TaskName, TaskModel]
            self.external: ExternalSteps | None = None
            if experiment.is_external:
                self.external = start_steps(experiment, training=training)
                self.tasks = {None: _adopt(experiment.first_task, self.external.model)}
            else:
                self.tasks = {n: _build(b, sharing, training) for n, b in experiment.tasks.items()}
        sharing.check({name: set(model.run_names.values()) for name, model in self.tasks.items()})
        self.first = next(iter(self.tasks.values()))
        self.pretrained: list[dict[str, str]] = []
        self.weights: NamedVariables = {}
        for task_model in self.tasks.values():
            for name, variable in task_model.weights.items():
                self.weights.setdefault(task_model.run_names[name], variable)

        self._frozen: set[str] = set()
        if trainer.freeze is not None:
            self._freeze(trainer.freeze)
        self.trainable = self.trainable_of(self.tasks)
        self.batch_stats = self.batch_stats_of(self.tasks)
        layers = [layer for task_model in self.tasks.values() for layer in task_model.layers]
        self.batch_norms = [layer for layer in filter(_is_batch_norm, layers) if layer.trainable]
        if trainer.sync_batch_norm and not self.batch_norms:
            raise ConfigError("trainer.sync_batch_norm=true: the model trains no batch norm.")
        if trainer.sync_batch_norm and devices.replicas > 1:
            for layer in self.batch_norms:
                layer.synchronized, layer.fused = True, False
        for layer in layers:
            keras_internals.use_stateless_seeds(layer, next_seed)
            if devices.kind == "CPU" and layer.compute_dtype == "bfloat16":
                _convolve_small_inputs_in_float32(layer)

    def trainable_of(self, tasks: Iterable[TaskName]) -> NamedVariables:
        """Returns the variables that these tasks train."""
        models = [self.tasks[task] for task in tasks]
        names = (name for m in models for name in m.names_of(m.model.trainable_variables))
        return {name: self.weights[name] for name in names if name not in self._frozen}

    def batch_stats_of(self, tasks: Iterable[TaskName]) -> NamedVariables:
        """Returns the moving statistics that the forward passes of these tasks update."""
        batch_stats: NamedVariables = {}
        for task_model in (self.tasks[task] for task in tasks):
            moving = (
                variable
                for layer in task_model.layers
                for variable in keras_internals.direct_weights(layer, trainable=False)
                if layer.trainable and variable.aggregation == tf.VariableAggregation.MEAN
            )
            batch_stats |= {name: self.weights[name] for name in task_model.names_of(moving)}
        return batch_stats

    def regularization_losses(self, tasks: Iterable[TaskName]) -> list[tf.Tensor]:
        """Returns the models' `losses` after a forward pass. A shared layer counts only once."""
        losses, seen = [], set[str]()
        for task_model in (self.tasks[task] for task in tasks):
            losses += task_model.model.losses
            for layer in filter(keras_internals.direct_regularizers, task_model.layers):
                names = task_model.names_of(keras_internals.direct_weights(layer, trainable=True))
                if names and seen.issuperset(names):
                    repeated = (call() for call in keras_internals.direct_regularizers(layer))
                    losses += [-loss for loss in repeated if loss is not None]
            seen |= set(task_model.run_names.values())
        return losses

    def _freeze(self, pattern: str) -> None:
        before = self.trainable_of(self.tasks)
        self._frozen = set(variables.match_names(self.weights, pattern, "trainer.freeze"))
        for task_model in self.tasks.values():
            # A batch norm whose scale and offset are frozen keeps its statistics too.
            for layer in filter(_is_batch_norm, task_model.layers):
                names = task_model.names_of(layer.trainable_weights or layer.weights)
                if self._frozen.issuperset(names):
                    layer.trainable = False
        after = self.trainable_of(self.tasks)
        log.info(
            "trainer.freeze leaves %d of %d trainable variables (%s of %s parameters).",
            len(after),
            len(before),
            f"{variables.count_parameters(after):,}",
            f"{variables.count_parameters(before):,}",
        )


def _build(bundle: TaskBundle, sharing: WeightSharing, training: bool) -> TaskModel:
    task, component = bundle.task, bundle.config.model
    first = EvalBatches(next(iter(bundle.splits.values())), bundle.prepare, 1, ShardSpec())[0]
    sample = {name: tf.constant(rows[0]) for name, rows in first.items()}

    def call_model() -> None:
        task.forward(model, task.targets(model, sample, training=False), training=False)

    with sharing.scope(bundle.name), keras3.track_variables() as of_keras3:
        try:
            model = keras3.as_keras2(component.build(bundle.spec))
            if not isinstance(model, keras.Model):
                wrong_type = describe_wrong_type(model, "keras.Model")
                raise ConfigError(f"{component} returned {wrong_type}")
            if not model.built or not getattr(model, "inputs", None):
                call_model()  # A subclassed model creates its variables when it is first called.
        except keras3.UnsupportedError as error:
            raise ConfigError(
                f"{component} has a Keras 3 model that cannot train: {error}."
            ) from None
    if untracked := _find_untracked(model, of_keras3, call_model):
        raise ConfigError(
            f"{component} uses a Keras 3 layer in a Keras 2 model, so {untracked[0].name} would "
            "not be trained or saved.\n  Wrap the layer, as in muster.from_keras3(layer)(x), or "
            "return a model that is all Keras 3."
        )
    weights = _name_weights(model)
    if older := [name for name, variable in weights.items() if not sharing.has_created(variable)]:
        raise ConfigError(
            f"{component}: {older[0]} was made before the run, so neither the seed nor the "
            "strategy applies to it. Build or load the whole model inside the registered function."
        )
    names = {name: name if sharing.is_shared(name) else bundle.prefix + name for name in weights}
    task = task.for_model(model, bundle.spec, sample)
    if training:
        task = task.for_training(model, bundle.spec)
    return TaskModel(bundle, task, model, weights, names)


def _adopt(bundle: TaskBundle, model: keras.Model) -> TaskModel:
    weights = _name_weights(model)
    return TaskModel(bundle, bundle.task, model, weights, {name: name for name in weights})


def _name_weights(model: keras.Model) -> NamedVariables:
    layers = keras_internals.flatten_layers(model)
    of_metrics = {id(v) for x in layers if isinstance(x, keras.metrics.Metric) for v in x.weights}
    return variables.by_name(v for v in model.weights if id(v) not in of_metrics)


def _find_untracked(
    model: keras.Model, created: Sequence[tf.Variable], call_model: Callable[[], None]
) -> list[tf.Variable]:
    """Returns those of the variables that the model reads, but does not have among its weights."""
    # A subclassed model lists the variables of Keras 3 too, but cannot train them.
    tracked = {variable_id(x) for x in model.weights if isinstance(x, tf.Variable)}
    if not (suspects := [x for x in created if x.trainable and variable_id(x) not in tracked]):
        return []
    graph = tf.function(call_model, autograph=False).get_concrete_function().graph
    read = {x.name for x in graph.variables}
    return [variable for variable in suspects if variable.name in read]


def _is_batch_norm(layer: keras.layers.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization)


def _convolve_small_inputs_in_float32(layer: keras.layers.Layer) -> None:
    """In bfloat16, oneDNN gives a wrong gradient to a kernel that is larger than its input."""
    if (convolution_op := getattr(layer, "convolution_op", None)) is None:
        return

    def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        sides = inputs.shape[-1 - layer.rank : -1]
        if all(side is None or side >= k for side, k in zip(sides, layer.kernel_size, strict=True)):
            return convolution_op(inputs, kernel)
        wide = (tf.cast(tf.convert_to_tensor(x), tf.float32) for x in (inputs, kernel))
        return tf.cast(convolution_op(*wide), inputs.dtype)

    layer.convolution_op = convolve


def describe_wrong_type(value: Any, expected: str) -> str:
    """Returns the end of a message about an object of the wrong class, which may be Keras 3's."""
    if any(cls.__module__.startswith("keras.") for cls in type(value).__mro__):
        return (
            f"a Keras 3 {type(value).__name__}, but here Muster takes only Keras 2 (tf_keras).\n"
            "  Replace `import keras` and `tf.keras` with `from muster import keras`."
        )
    return f"a {type(value).__name__}, not a {expected}."
