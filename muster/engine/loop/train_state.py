"""The variables and traced functions of a training run, and their values as arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from muster.contracts import tf
from muster.data.loader import Arrays
from muster.engine.distribute.runtime import Runtime
from muster.engine.evaluation.evaluator import Evaluator
from muster.engine.evaluation.metrics import DivergedError
from muster.engine.experiment import Experiment
from muster.engine.external.train_step import ExternalTrainStep
from muster.engine.loop.train_step import TrainStep
from muster.engine.model import variables
from muster.engine.model.batch_norm import Recalibrator
from muster.engine.model.build import ModelSet
from muster.engine.model.forward import make_predict
from muster.engine.optim.updater import Updater
from muster.engine.optim.weight_averaging import recalibration_batches
from muster.engine.workers.pool import InputPool

if TYPE_CHECKING:
    from muster.engine.loop.device_loop import DeviceLoop


class TrainState:
    """The models, optimizers and metrics. It knows nothing of the run folder or the step count.

    Attributes:
        inputs: Prepares the batches. Whoever has used it must close it.
        predict: Runs the first task's model on arrays.
        recalibrate: Measures the batch-norm statistics again, on a number of training batches.
    """

    def __init__(self, experiment: Experiment, runtime: Runtime) -> None:
        self._trainer, self.runtime = experiment.trainer, runtime
        for bundle in experiment.tasks.values():
            runtime.devices.check_batch(*bundle.batch_size_setting(self._trainer, training=True))
        self.models = ModelSet(experiment, runtime, training=True)
        self.updater = Updater(experiment, self.models, runtime)
        self.inputs = InputPool(self._trainer.input_workers, runtime.threads)
        self.evaluator = Evaluator(experiment, "validation", self.models, runtime, self.inputs)
        kind = ExternalTrainStep if experiment.is_external else TrainStep
        self.train_step = kind(experiment, self.models, self.updater, runtime)
        self.predict = make_predict(self.models.first.task, self.models.first.model, runtime)
        self.recalibrate = Recalibrator(experiment, self.models, runtime)
        self._averaged: dict[str, tf.Tensor] | None = None

    @cached_property
    def device_loop(self) -> DeviceLoop:
        from muster.engine.loop.device_loop import DeviceLoop

        return DeviceLoop(self.train_step)

    def mark_changed(self) -> None:
        """Call this before a step, which outdates the weights that were last evaluated."""
        self._averaged = None

    @contextmanager
    def evaluation_weights(self, prepare: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Swaps the EMA or SWA weights, if the run keeps any, into the model for the block.

        Args:
            prepare: May change those weights first. A snapshot at this step has the changes too.
        """
        means = self.updater.averages.means
        weights = {name: self.models.weights[name] for name in means}
        raw = _hold(weights)
        try:
            variables.write(weights, self._averaged or _hold(means))
            if self._averaged is None and (batches := recalibration_batches(self._trainer)):
                # The mean of distant weights needs other statistics than any of them had.
                self.recalibrate(batches)
            prepare()
            self._averaged = _hold(weights)
            yield
        finally:
            variables.write(weights, raw)

    def raw_snapshot(self) -> tuple[Arrays, Arrays]:
        """Returns the weights as they are trained, and all other state."""
        return variables.read(self.models.weights), self._read_state()

    def snapshot(self) -> tuple[Arrays, Arrays]:
        """Returns the weights as they are evaluated, and all other state. Each is copied once."""
        state = self._read_state()
        with self.evaluation_weights():
            weights = variables.read(self.models.weights)
        check_finite({k: v for k, v in (weights | state).items() if not k.startswith("metric/")})
        return weights, state

    def restore(self, weights: Mapping[str, np.ndarray], state: Mapping[str, np.ndarray]) -> None:
        """Goes back to a snapshot."""
        self._averaged = None
        for metrics in self.train_step.metrics.values():
            metrics.restore(state)
        variables.write(self.models.weights, weights)
        variables.write(self._raw_weights() | self.updater.state(), state)

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Sets the model's variables, and restarts the averages from them."""
        self._averaged = None
        variables.write(self.models.weights, weights)
        self.updater.averages.restart()

    def _read_state(self) -> Arrays:
        state = self._raw_weights()
        for metrics in self.train_step.metrics.values():
            state |= metrics.state()
        return variables.read(state | self.updater.state())

    def _raw_weights(self) -> variables.NamedVariables:
        """Where a snapshot's weights are averages, its state holds the trained ones."""
        return {f"raw/{name}": self.models.weights[name] for name in self.updater.averages.means}


def _hold(named: variables.NamedVariables) -> dict[str, tf.Tensor]:
    """Returns the values on their device, where TensorFlow copies one only if it is changed."""
    return {name: variables.local_copies(x)[0].value() for name, x in named.items()}


def check_finite(arrays: Arrays) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise DivergedError(f"The variable {name} is no longer finite.")
