"""The learning rate at each step: the peak, batch-size scaling, warm-up and the chosen decay."""

from __future__ import annotations

import logging
import math

import numpy as np

from muster.compat.tf_function import tf_function
from muster.contracts import ConfigError, tf
from muster.engine import tracing
from muster.registry import schema
from muster.registry.component import Component

# Up to this many steps, calling the schedule for each costs less than tracing a loop.
_FEW_STEPS = 16

log = logging.getLogger("muster")


def ceil_steps(steps: float) -> int:
    """Rounds up to at least one step, but not for a floating-point error."""
    return max(math.ceil(steps - 1e-9), 1)


class LearningRateSchedule:
    """A function of the step alone, so it needs no state to survive a resume.

    Attributes:
        length: The schedule's length in steps, which need not be the run's.
    """

    def __init__(
        self, optimizer: Component, schedule: Component, examples_per_step: float, examples: int
    ) -> None:
        self._steps_per_epoch, self._label = examples / examples_per_step, str(schedule)
        schedule = _convert_epochs(schedule, self._steps_per_epoch)
        settings = schedule.settings
        self.length = ceil_steps(settings["total_steps"])
        self._warmup, self._warmup_from = settings["warmup_steps"], settings["warmup_from"]
        self._whole_epochs = settings["whole_epochs"]
        self._peak = optimizer.settings["learning_rate"]
        if settings["reference_batch_size"]:
            self._peak *= examples_per_step / settings["reference_batch_size"]
        if not callable(multiplier := schedule.build(self.length, self._warmup)):
            raise ConfigError(f"{schedule} must return a function of the step.")
        self._adds_warmup = not getattr(multiplier, "includes_warmup", False)
        self._multiplier = tf_function(
            lambda step: tf.reshape(tf.cast(tracing.call(multiplier, step), tf.float64), [])
        ).get_concrete_function(tf.TensorSpec([], tf.int64))
        # A schedule is a function of one step, and a call from Python costs as much as a small
        # model's step. So the graph loops over the steps.
        self._multipliers = tf_function(
            lambda steps: tf.map_fn(self._multiplier, steps, fn_output_signature=tf.float64),
            input_signature=[tf.TensorSpec([None], tf.int64)],
        )
        self(math.ceil(self._warmup))  # A bad value is refused before the run starts.

    def __call__(self, step: int) -> float:
        return self.rates(range(step, step + 1))[0]

    def rates(self, steps: range) -> list[float]:
        """Returns the learning rate of each step."""
        start, warmup = self._warmup_from, self._warmup if self._adds_warmup else 0
        multipliers = [start + (1 - start) * step / warmup for step in steps if step < warmup]
        later = list(steps[len(multipliers) :])
        if self._whole_epochs:
            epochs = (math.floor(step / self._steps_per_epoch + 1e-9) for step in later)
            later = [math.ceil(epoch * self._steps_per_epoch - 1e-9) for epoch in epochs]
        for step, multiplier in zip(later, self._evaluate(later), strict=True):
            if not 0 <= multiplier < math.inf:
                raise ConfigError(f"{self._label} gives {multiplier} at step {step}.")
            multipliers.append(multiplier)
        return [float(self._peak * multiplier) for multiplier in multipliers]

    def _evaluate(self, steps: list[int]) -> list[float]:
        with tf.device("/CPU:0"):
            if len(steps) > _FEW_STEPS:
                return list(self._multipliers(np.array(steps, np.int64)).numpy().tolist())
            return [float(self._multiplier(tf.constant(np.array(step)))) for step in steps]

    def warn_if_unsuited(self, steps: int) -> None:
        """Warns if a run of this length ends within the warm-up, or after the rate is 0."""
        if self._warmup >= steps:
            log.warning(
                "The run ends at step %d, within the warm-up (schedule.warmup_steps=%g).",
                steps,
                self._warmup,
            )
        if steps > self.length and self(steps - 1) == 0:
            log.warning(
                "The schedule ends at step %d, and the learning rate is 0 after it. To stretch "
                "it over the run, add schedule.total_steps=%d.",
                self.length,
                steps,
            )


def _convert_epochs(schedule: Component, steps_per_epoch: float) -> Component:
    """Converts each length that is given in epochs to steps."""
    in_steps: dict[str, float | list[float]] = {}
    for name, value in schedule.settings.items():
        if name.endswith("epochs") and value and not steps_per_epoch:
            raise ConfigError(
                f"schedule.{name}: batches that are fed have no epochs, and nor has a "
                "tf.data.Dataset of unknown size."
            )
        epochs = schedule.settings.get(schema.epochs_name(name) or "")
        if isinstance(epochs, list | tuple):
            in_steps[name] = [epoch * steps_per_epoch for epoch in epochs]
        elif epochs is not None:
            in_steps[name] = epochs * steps_per_epoch
    return schedule.replace(**in_steps)
