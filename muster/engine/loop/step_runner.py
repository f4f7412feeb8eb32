"""Decides how many steps run without the host, and runs them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from muster.contracts import ConfigError, Driver
from muster.engine.experiment import Experiment
from muster.engine.external.train_step import ExternalFeeder
from muster.engine.fed.batches import driver_batches
from muster.engine.loop import tf_data_feed
from muster.engine.loop.feed import BatchFeeder, Feeder
from muster.engine.loop.inputs import dataset_batches
from muster.engine.loop.loop_state import LoopState
from muster.engine.loop.train_state import TrainState
from muster.engine.loop.train_step import StepOutput, Tasks

# A signal is noticed only between loops. In a loop this long, the host's share is negligible.
LOOP_SECONDS = 2.0
# The first steps may find their batches ready, and so understate how long the next ones take.
_GROWTH = 8


class StepRunner:
    """Runs the remaining steps: in device loops, or one at a time if each needs the host.

    Attributes:
        feeder: Where their batches come from.
    """

    def __init__(
        self,
        experiment: Experiment,
        state: TrainState,
        progress: LoopState,
        driver: Driver,
        schedule_steps: int,
    ) -> None:
        self._state, self._driver, self._devices = state, driver, state.runtime.devices
        setting, obstacle = (
            experiment.trainer.steps_per_loop,
            _find_obstacle(experiment, state, driver),
        )
        if obstacle and setting not in ("auto", 1):
            raise ConfigError(f"trainer.steps_per_loop={setting}: {obstacle}. Leave it at auto.")
        # A batch of one needs no padding, so its shape may change, which only the host can follow.
        may_vary = setting in ("auto", 1) and experiment.examples_per_step == 1
        self._on_device = not (obstacle or may_vary)
        self._max_length = experiment.trainer.log_every if setting == "auto" else int(setting)
        self._length = self._longest = 1
        self.feeder = _make_feeder(experiment, state, progress, driver, schedule_steps)

    def agree_on_length(self, at_most: int) -> int:
        """Returns the length of the next loop, which is the shortest that any worker wants."""
        if not self._on_device or self._max_length == 1:
            return 1
        shortfall = self._max_length - min(self._length, at_most)
        return self._max_length - self._devices.all_reduce_max(shortfall)

    def run(
        self, steps: range, tasks: Sequence[Tasks], rates: np.ndarray
    ) -> Iterator[StepOutput[float]]:
        """Yields the scalars of each step. `rates` has a row for each, and a column per update."""
        self._state.mark_changed()
        if not self._on_device:
            feeds = self.feeder.next_feeds()
            given: Mapping[str, np.ndarray] = self._driver.given(steps[0])
            yield self._state.train_step(feeds, rates[0].tolist(), given)
            return
        loop = self._state.device_loop
        if loop.train_dataset is None:
            loop.train_dataset = self.feeder.make_iterator()
        try:
            yield from loop.run(tasks, rates)
        except Exception:
            self.feeder.raise_error()
            raise

    def record_time(self, count: int, seconds: float) -> None:
        """Sizes the next loop by the last one."""
        self._longest = max(self._longest, count)
        fitting = int(LOOP_SECONDS * count / max(seconds, 1e-9))
        self._length = max(min(fitting, _GROWTH * self._longest, self._max_length), 1)

    def close(self) -> None:
        self.feeder.close()
        if self._on_device:
            self._state.device_loop.train_dataset = None


def _find_obstacle(experiment: Experiment, state: TrainState, driver: Driver) -> str | None:
    """Returns why every step needs the host, if it does."""
    hooks = ("given", "batch", "after_step")
    if state.runtime.eager:
        return "with trainer.eager=true there is no graph to loop in"
    if any(getattr(getattr(driver, x), "__func__", None) is not getattr(Driver, x) for x in hooks):
        return f"{experiment.config.trainer} works on the host between all steps"
    if any(metrics.needs_host for metrics in state.train_step.metrics.values()):
        return "the task has a HostMetric for training, which sees every step"
    is_streamed = experiment.first_task.is_streamed or experiment.is_external
    if state.runtime.devices.is_remote and not is_streamed:
        return "a TPU pod's hosts run no Python, so only a tf.data source can feed a loop there"
    return None


def _make_feeder(
    experiment: Experiment,
    state: TrainState,
    progress: LoopState,
    driver: Driver,
    schedule_steps: int,
) -> Feeder:
    if experiment.is_external:
        return ExternalFeeder(experiment, state, progress.step)
    runtime, template = state.runtime, state.train_step.template
    batches = driver_batches(experiment, state, driver, progress.step)
    if batches is None:
        if experiment.first_task.is_streamed:
            return tf_data_feed.DatasetFeeder(experiment, state, progress.step)
        shard = runtime.devices.shard
        batches = dataset_batches(experiment, shard, state.inputs, progress, schedule_steps)
    elif (workers := experiment.trainer.input_workers) not in ("auto", 0):
        raise ConfigError(
            f"trainer.input_workers={workers}: {experiment.config.trainer} makes its own batches."
        )
    return BatchFeeder(batches, progress.step, template, experiment, runtime.devices)
