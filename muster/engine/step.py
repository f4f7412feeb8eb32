"""The training step, with the one gradient tape. Everything here is traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.contracts import Batch, ConfigError, Gradients, Losses, Task, Trainer, tf
from muster.contracts.seeds import seeded, stream
from muster.data.pipeline import Arrays, Share
from muster.engine import tracing
from muster.engine.network import Network
from muster.engine.runtime import Runtime
from muster.engine.update import Updater


def with_keys(batch: Arrays, seed: int, name: str, position: int, share: Share) -> dict[str, Any]:
    """A batch with two random keys for each micro-batch: for its targets, and for the model."""
    shape = (share.total, *batch["index"].shape[1:-1], 2, 2)
    keys = stream(seed, name, position).integers(2**30, size=shape, dtype=np.int32)
    return {"batch": batch, "keys": keys[share.first : share.first + share.count]}


@dataclass(frozen=True)
class TrainStep:
    """Runs the trainer's step on every replica.

    Attributes:
        measured: Whether the task has training metrics, which need its predictions.
    """

    task: Task
    trainer: Trainer
    network: Network
    updater: Updater
    runtime: Runtime
    measured: bool

    def __call__(self, feed: Mapping[str, Any], rate: tf.Tensor) -> tuple[Any, Any]:
        """Returns the figures to log, and the labels and predictions of the whole batch."""
        devices = self.runtime.devices
        self.updater.rate.assign(rate)
        figures, measures = devices.run(self._on_replica, feed)
        return devices.first(figures), devices.gather(measures)

    def _on_replica(self, feed: Mapping[str, Any]) -> tuple[Any, Any]:
        step = ReplicaStep(self, feed)
        tracing.call(self.trainer.step, step)
        if "gradient_norm" not in step.figures or "loss" not in step.figures:
            raise ConfigError(
                "A trainer's step must call `gradients`, with update_stats, and `apply`."
            )
        return step.figures, step.measures


class ReplicaStep:
    """One replica's part in a step: the two primitives that a trainer composes."""

    def __init__(self, owner: TrainStep, feed: Mapping[str, Any]) -> None:
        self.model = owner.network.model
        self.figures: dict[str, tf.Tensor] = {}
        self.measures: Any = ()
        self._owner, self._task, self._devices = owner, owner.task, owner.runtime.devices
        self._latest_measures: Any = ()
        self._parts = owner.trainer.accumulate * self._devices.replicas
        self._keys = [keys[1] for keys in tf.unstack(feed["keys"])]
        targets = tracing.compiled(self._targets, owner.runtime)
        self._batches = [
            targets({name: rows[i] for name, rows in feed["batch"].items()}, feed["keys"][i, 0])
            for i in range(owner.trainer.accumulate)
        ]
        self._divisors = self._count()

    def task_losses(self, batch: Batch) -> Losses:
        outputs = tracing.forward(self._task, self.model, batch, training=True)
        if self._owner.measured:
            self._latest_measures = tracing.call(self._task.postprocess, self.model, batch, outputs)
        losses: Losses = tracing.call(self._task.losses, batch, outputs)
        return losses

    def gradients(
        self,
        loss_fn: Callable[[Batch], Losses],
        variables: Sequence[tf.Variable] | None = None,
        update_stats: bool = True,
    ) -> Gradients:
        network = self._owner.network
        sources = list(network.trainable.values() if variables is None else variables)
        statistics = list(network.statistics.values())
        before = [] if update_stats else [tf.identity(variable) for variable in statistics]
        backward = self._reusable(lambda batch, key: self._backward(loss_fn, sources, batch, key))

        sums: Any = None
        measures = []
        for batch, key in zip(self._batches, self._keys, strict=True):
            # One after another, or accumulating would save no memory.
            with tf.control_dependencies(tf.nest.flatten(sums) if sums else []):
                *part, measure = backward(*tf.nest.map_structure(tf.identity, (batch, key)))
            sums = part if sums is None else tf.nest.map_structure(tf.add, sums, part)
            measures.append(measure)
        gradients, losses = self._devices.total(sums)

        if update_stats:
            self.figures |= losses
            self.measures = tf.nest.map_structure(lambda *rows: tf.concat(rows, 0), *measures)
            self._equalise(statistics)
        for variable, value in zip(statistics, before, strict=False):
            variable.assign(value)
        scale = self._owner.updater.loss_scale
        return [
            (g / scale.factor if scale else g, sources[i]) for i, g in sorted(gradients.items())
        ]

    def apply(self, gradients: Gradients) -> None:
        self.figures |= self._owner.updater.apply(gradients)

    def _targets(self, batch: Batch, key: tf.Tensor) -> Batch:
        with seeded(key):
            return dict(tracing.call(self._task.targets, self.model, batch, training=True))

    def _count(self) -> dict[str, tf.Tensor]:
        """What each counted loss is divided by, summed out here since XLA cannot all-reduce."""
        counts = [tracing.call(self._task.counts, batch) for batch in self._batches]
        sums = {
            name: tf.add_n(
                [tf.reduce_sum(tf.cast(c[name].per_example, tf.float32)) for c in counts]
            )
            for name in counts[0]
        }
        return {name: n + counts[0][name].plus for name, n in self._devices.total(sums).items()}

    def _reusable(self, function: Callable[..., Any]) -> Any:
        """Traces the function once for all micro-batches, where replicas need not meet in it."""
        runtime, trainer = self._owner.runtime, self._owner.trainer
        if runtime.xla:
            return tracing.compiled(function, runtime)
        inline = trainer.accumulate == 1 or trainer.sync_batch_norm or self._devices.kind == "TPU"
        return function if inline else tracing.graph(function, runtime)

    def _backward(
        self,
        loss_fn: Callable[[Batch], Losses],
        sources: list[tf.Variable],
        batch: Batch,
        key: tf.Tensor,
    ) -> tuple[dict[int, tf.Tensor], dict[str, tf.Tensor], Any]:
        """One micro-batch's share of the scaled gradients, by position, and of the losses."""
        scale = self._owner.updater.loss_scale
        self._latest_measures = ()
        with seeded(key), tf.GradientTape() as tape:
            losses = tracing.call(loss_fn, self._devices.partitioned(batch, training=True))
            shares = self._shares(tracing.checked_losses(losses, batch, self._task), batch)
            objective = shares["loss"] * scale.factor if scale else shares["loss"]
        found = tape.gradient(objective, sources)
        gradients = {i: tf.convert_to_tensor(g) for i, g in enumerate(found) if g is not None}
        if not gradients:
            raise ConfigError("The loss does not depend on any trainable variable.")
        return gradients, shares, self._latest_measures

    def _shares(self, losses: Losses, batch: Batch) -> dict[str, tf.Tensor]:
        """Parts that add up, over micro-batches and replicas, to the whole batch's losses."""
        trainer = self._owner.trainer
        if stray := self._divisors.keys() - losses.keys():
            raise ConfigError(f"The task counts a loss {min(stray)!r}, but has {list(losses)}.")
        examples = float(batch["index"].shape[0] * self._parts)
        shares = {
            name: tf.math.divide_no_nan(tf.reduce_sum(values), self._divisors.get(name, examples))
            for name, values in losses.items()
        }
        if own := self.model.losses:
            penalties = [tf.reduce_mean(tf.cast(loss, tf.float32)) for loss in own]
            shares["regularization"] = tf.add_n(penalties) / self._parts
        if trainer.l2 and (decayed := self._owner.network.decayed(trainer.l2_exclude)):
            shares["l2"] = trainer.l2 * tf.add_n(list(map(tf.nn.l2_loss, decayed))) / self._parts
        weights = self._task.loss_weights()
        total = sum((weights.get(name, 1.0) * v for name, v in shares.items()), tf.constant(0.0))
        return {"loss": total} | {f"loss/{name}": share for name, share in shares.items()}

    def _equalise(self, statistics: list[tf.Variable]) -> None:
        """Gives all replicas the same statistics, so that one replica's state is the run's."""
        if self._devices.replicas > 1:
            totals = self._devices.total([tf.identity(variable) for variable in statistics])
            for variable, total in zip(statistics, totals, strict=True):
                variable.assign(total / self._devices.replicas)
