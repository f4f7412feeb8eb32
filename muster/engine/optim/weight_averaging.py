"""Copies of the weights that follow training: EMA, SWA, and Lookahead's slow weights."""

from __future__ import annotations

from muster.contracts import Trainer, tf
from muster.engine.model import variables
from muster.engine.model.build import ModelSet
from muster.engine.model.variables import NamedVariables
from muster.registry import register


class WeightAverages:
    """Works with any optimizer, since it needs only the weights after each update."""

    def __init__(self, trainer: Trainer, models: ModelSet) -> None:
        self._trainer, self._weights = trainer, models.weights
        has_statistics = not models.external or models.external.averages_statistics
        averaged = models.trainable | (models.batch_stats if has_statistics else {})
        self.means = _copy(averaged if trainer.average != "none" else {})
        self.slow = _copy(models.trainable if trainer.lookahead else {})

    def restart(self) -> None:
        """Sets all copies to the current weights."""
        for copies in (self.means, self.slow):
            variables.write(copies, variables.read({name: self._weights[name] for name in copies}))

    def update(self, step: tf.Tensor) -> None:
        """Updates the copies on a replica. `step` is the number of updates before the last."""
        synchronise = (step + 1) % self._trainer.lookahead_every == 0
        for name, slow in self.slow.items():
            weight = self._weights[name]
            interpolated = slow + self._trainer.lookahead_rate * (weight - slow)
            slow.assign(tf.where(synchronise, interpolated, slow))
            weight.assign(tf.where(synchronise, interpolated, weight))
        if self.means:
            rate = self._averaging_rate(step - self._trainer.average_start)
            for name, mean in self.means.items():
                weight = tf.convert_to_tensor(self._weights[name])
                mean.assign(tf.where(rate == 1, weight, mean + rate * (weight - mean)))

    def _averaging_rate(self, since_start: tf.Tensor) -> tf.Tensor:
        """Returns the share of the newest weights in the mean. It is 1 before averaging starts."""
        average = register.part("average", self._trainer.average)
        rate = tf.cast(average(tf.maximum(since_start, 0)), tf.float32)
        return tf.where(since_start < 0, 1.0, rate)


def recalibration_batches(trainer: Trainer) -> int:
    """Returns on how many batches the averaged weights get batch norm statistics of their own."""
    if trainer.average == "none":
        return 0
    return int(register.part("average", trainer.average).settings["batches"])


def _copy(weights: NamedVariables) -> NamedVariables:
    return {name: tf.Variable(x, trainable=False) for name, x in variables.read(weights).items()}
