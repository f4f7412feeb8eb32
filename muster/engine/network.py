"""Builds the model, and readies any Keras model for the engine."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from muster.contracts import Batch, ConfigError, DataSpec, Task, Trainer, keras, next_seed, tf
from muster.engine import variables
from muster.engine.runtime import Runtime
from muster.engine.variables import Named
from muster.registry import entries

log = logging.getLogger("muster")


class Network:
    """A model, with its variables sorted by how they change.

    Attributes:
        model: The Keras model.
        weights: All of its variables.
        trainable: Those that the optimizer updates.
        statistics: Those that each replica moves by itself, as batch norm does.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        task: Task,
        trainer: Trainer,
        spec: DataSpec,
        runtime: Runtime,
        sample: Batch,
    ) -> None:
        keras.backend.clear_session()  # so that layers are numbered from 0 again
        keras.utils.set_random_seed(config["seed"])
        with runtime.devices.strategy.scope():
            self.model = _checked(entries.build(config, "model", spec), config["model"]["name"])
            if not self.model.built or not getattr(self.model, "inputs", None):
                # A subclassed model makes its variables when it is first called.
                task.forward(
                    self.model, task.targets(self.model, sample, training=False), training=False
                )
        self.layers = list(self.model._flatten_layers())
        counters = {
            id(v) for m in self.layers if isinstance(m, keras.metrics.Metric) for v in m.weights
        }
        self.weights = variables.by_name(v for v in self.model.weights if id(v) not in counters)
        self.trainable = self._unfrozen(trainer.freeze)
        self.statistics = self._statistics()
        self.batch_norms = [
            layer
            for layer in self.layers
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        ]
        if trainer.sync_batch_norm:
            self._synchronise(runtime.devices.replicas)
        for layer in self.layers:
            if hasattr(layer, "_random_generator"):
                object.__setattr__(layer, "_random_generator", _step_generator()())

    def decayed(self, exclude: str | None) -> list[tf.Variable]:
        """The trainable variables that a pattern does not spare."""
        return [
            v for name, v in self.trainable.items() if not (exclude and re.search(exclude, name))
        ]

    def _among(self, chosen: list[tf.Variable]) -> Named:
        ids = set(map(id, chosen))
        return {name: variable for name, variable in self.weights.items() if id(variable) in ids}

    def _unfrozen(self, pattern: str | None) -> Named:
        trainable = self._among(self.model.trainable_variables)
        if pattern is None:
            return trainable
        frozen = {
            id(self.weights[n]) for n in variables.matching(self.weights, pattern, "trainer.freeze")
        }
        for layer in self.layers:
            # A batch norm whose scale and offset are frozen keeps its statistics too.
            is_norm = isinstance(layer, keras.layers.BatchNormalization)
            if is_norm and frozen.issuperset(map(id, layer.trainable_weights or layer.weights)):
                layer.trainable = False
        left = {name: v for name, v in trainable.items() if id(v) not in frozen}
        log.info(
            "trainer.freeze leaves %d of %d trainable variables (%s of %s parameters).",
            len(left),
            len(trainable),
            f"{variables.size(left.values()):,}",
            f"{variables.size(trainable.values()):,}",
        )
        return left

    def _statistics(self) -> Named:
        return self._among(
            [
                variable
                for layer in self.layers
                if layer.trainable
                for variable in layer._non_trainable_weights
                if variable.aggregation == tf.VariableAggregation.MEAN
            ]
        )

    def _synchronise(self, replicas: int) -> None:
        if not self.batch_norms:
            raise ConfigError("trainer.sync_batch_norm=true: the model trains no batch norm.")
        if replicas > 1:
            for layer in self.batch_norms:
                layer.synchronized, layer.fused = True, False


def _checked(model: Any, name: str) -> keras.Model:
    if isinstance(model, keras.Model):
        return model
    raise ConfigError(f"model={name} returned {wrong_kind(model, 'keras.Model')}")


def wrong_kind(value: Any, wanted: str) -> str:
    """The end of a message about an object of the wrong class, which may be Keras 3's."""
    if any(cls.__module__.startswith("keras.") for cls in type(value).__mro__):
        return (
            f"a Keras 3 {type(value).__name__}, but Muster runs on Keras 2 (tf_keras).\n"
            "  Replace `import keras` and `tf.keras` with `from muster import keras`."
        )
    return f"a {type(value).__name__}, not a {wanted}."


@cache
def _step_generator() -> type:
    from tf_keras.src.backend import RandomGenerator

    class StepGenerator(RandomGenerator):  # type: ignore[misc]
        """Replaces the hidden state of Keras's dropout and noise layers with the step's seeds."""

        def __init__(self) -> None:
            super().__init__(seed=0, rng_type="stateless")

        def make_seed_for_stateless_op(self) -> tf.Tensor:
            return next_seed()

    return StepGenerator
