"""The training step, with the one gradient tape. Everything here is traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.contracts import Batch, ConfigError, Gradients, Losses, Trainer, keras, tf
from muster.contracts.seeds import seeded, stream
from muster.data.pipeline import Arrays, Share
from muster.engine import tracing
from muster.engine.network import Network, Part
from muster.engine.runtime import Runtime
from muster.engine.update import Updater

Batches = Mapping[str, Batch]
"""A micro-batch of each member that takes part in the step."""


def with_keys(batch: Arrays, seed: int, name: str, position: int, share: Share) -> dict[str, Any]:
    """A batch with two random keys for each micro-batch: for its targets, and for the model."""
    shape = (share.total, *batch["index"].shape[1:-1], 2, 2)
    keys = stream(seed, name, position).integers(2**30, size=shape, dtype=np.int32)
    return {"batch": batch, "keys": keys[share.first : share.first + share.count]}


@dataclass(frozen=True)
class TrainStep:
    """Runs the trainer's step on every replica. It is traced once for each set of members.

    Attributes:
        measured: The members whose training metrics need their predictions.
    """

    trainer: Trainer
    network: Network
    updater: Updater
    runtime: Runtime
    measured: frozenset[str]

    def __call__(self, feeds: Mapping[str, Any], rate: tf.Tensor) -> tuple[Any, Any]:
        """Returns the figures to log, and each member's labels and predictions."""
        devices = self.runtime.devices
        self.updater.rate.assign(rate)
        figures, measures = devices.run(self._on_replica, feeds)
        return devices.first(figures), devices.gather(measures)

    def _on_replica(self, feeds: Mapping[str, Any]) -> tuple[Any, Any]:
        step = ReplicaStep(self, feeds)
        tracing.call(self.trainer.step, step)
        if "gradient_norm" not in step.figures or "loss" not in step.figures:
            raise ConfigError(
                "A trainer's step must call `gradients`, with update_stats, and `apply`."
            )
        return step.figures, step.measures


class ReplicaStep:
    """One replica's part in a step: the two primitives that a trainer composes.

    A loss function gets a lone task's batch. Under a task group it gets a batch for each member
    that takes part, by name, and returns losses named as `member/loss`.
    """

    def __init__(self, owner: TrainStep, feeds: Mapping[str, Any]) -> None:
        self.figures: dict[str, tf.Tensor] = {}
        self.measures: dict[str, Any] = {}
        self._owner, self._network, self._devices = owner, owner.network, owner.runtime.devices
        self._parts = {name: part for name, part in owner.network.parts.items() if name in feeds}
        self._latest_measures: dict[str, Any] = {}
        self._pieces = owner.trainer.accumulate * self._devices.replicas
        self._keys = [keys[1] for keys in tf.unstack(feeds[next(iter(self._parts))]["keys"])]
        self._batches: list[dict[str, Batch]] = [{} for _ in self._keys]
        for name, part in self._parts.items():
            targets = tracing.compiled(self._targets(part), owner.runtime)
            for i, batches in enumerate(self._batches):
                given = {field: rows[i] for field, rows in feeds[name]["batch"].items()}
                batches[name] = targets(given, feeds[name]["keys"][i, 0])
        self._divisors = {name: self._count(part) for name, part in self._parts.items()}

    @property
    def model(self) -> keras.Model:
        return next(iter(self._parts.values())).model

    def task_losses(self, batch: Any) -> Losses:
        named: dict[str, tf.Tensor] = {}
        for name, part in self._parts.items():
            task, own = part.task, batch[name] if name else batch
            outputs = tracing.forward(task, part.model, own, training=True)
            if name in self._owner.measured:
                self._latest_measures[name] = tracing.call(
                    task.postprocess, part.model, own, outputs
                )
            losses = tracing.checked_losses(tracing.call(task.losses, own, outputs), own, task)
            named |= {part.member.prefix + key: values for key, values in losses.items()}
        return named

    def gradients(
        self,
        loss_fn: Callable[[Batch], Losses],
        variables: Sequence[tf.Variable] | None = None,
        update_stats: bool = True,
    ) -> Gradients:
        own = self._network.trainable_of(self._parts).values()
        sources = list(own if variables is None else variables)
        statistics = list(self._network.statistics_of(self._parts).values())
        before = [] if update_stats else [tf.identity(variable) for variable in statistics]
        backward = self._reusable(lambda batch, key: self._backward(loss_fn, sources, batch, key))

        sums: Any = None
        measures = []
        for batches, key in zip(self._batches, self._keys, strict=True):
            # One after another, or accumulating would save no memory.
            with tf.control_dependencies(tf.nest.flatten(sums) if sums else []):
                *piece, measure = backward(*tf.nest.map_structure(tf.identity, (batches, key)))
            sums = piece if sums is None else tf.nest.map_structure(tf.add, sums, piece)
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

    @staticmethod
    def _targets(part: Part) -> Callable[[Batch, tf.Tensor], Batch]:
        def targets(batch: Batch, key: tf.Tensor) -> Batch:
            with seeded(key):
                return dict(tracing.call(part.task.targets, part.model, batch, training=True))

        return targets

    def _count(self, part: Part) -> dict[str, tf.Tensor]:
        """What each counted loss is divided by, summed out here since XLA cannot all-reduce."""
        counts = [tracing.call(part.task.counts, b[part.member.name]) for b in self._batches]
        sums = {
            name: sum(tf.reduce_sum(tf.cast(c[name].per_example, tf.float32)) for c in counts)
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
        loss_fn: Callable[..., Losses],
        sources: list[tf.Variable],
        batches: Batches,
        key: tf.Tensor,
    ) -> tuple[dict[int, tf.Tensor], dict[str, tf.Tensor], Any]:
        """One micro-batch's share of the scaled gradients, by position, and of the losses."""
        scale = self._owner.updater.loss_scale
        self._latest_measures = {}
        with seeded(key), tf.GradientTape() as tape:
            split = {
                name: self._devices.partitioned(b, training=True) for name, b in batches.items()
            }
            shares = self._shares(tracing.call(loss_fn, split.get("", split)), batches)
            objective = shares["loss"] * scale.factor if scale else shares["loss"]
        found = tape.gradient(objective, sources)
        gradients = {i: tf.convert_to_tensor(g) for i, g in enumerate(found) if g is not None}
        if not gradients:
            raise ConfigError("The loss does not depend on any trainable variable.")
        return gradients, shares, self._latest_measures

    def _shares(self, losses: Losses, batches: Batches) -> dict[str, tf.Tensor]:
        """Parts that add up, over micro-batches and replicas, to the whole batch's losses."""
        shares: dict[str, tf.Tensor] = {}
        total = tf.constant(0.0)
        for name, part in self._parts.items():
            start = part.member.prefix
            own = {k.removeprefix(start): v for k, v in losses.items() if k.startswith(start)}
            means = self._means(part, own, batches[name])
            weights = part.task.loss_weights()
            subtotal = sum((weights.get(k, 1.0) * v for k, v in means.items()), tf.constant(0.0))
            shares |= {f"{start}loss": subtotal} | {f"{start}loss/{k}": v for k, v in means.items()}
            # A member that trains alone in its step has had its weight in being drawn.
            total += subtotal * (part.member.weight if len(self._parts) > 1 else 1.0)
        for name, penalty in self._penalties().items():
            shares[f"loss/{name}"] = penalty / self._pieces
            total += shares[f"loss/{name}"]
        return shares | {"loss": total}

    def _means(self, part: Part, losses: Losses, batch: Batch) -> dict[str, tf.Tensor]:
        divisors = self._divisors[part.member.name]
        if stray := divisors.keys() - losses.keys():
            raise ConfigError(f"The task counts a loss {min(stray)!r}, but has {list(losses)}.")
        examples = float(batch["index"].shape[0] * self._pieces)
        return {
            name: tf.math.divide_no_nan(tf.reduce_sum(values), divisors.get(name, examples))
            for name, values in tracing.checked_losses(losses, batch, part.task).items()
        }

    def _penalties(self) -> dict[str, tf.Tensor]:
        trainer, found = self._owner.trainer, {}
        if own := self._network.penalties(self._parts):
            found["regularization"] = sum(tf.reduce_mean(tf.cast(x, tf.float32)) for x in own)
        if trainer.l2 and (decayed := self._network.decayed(self._parts, trainer.l2_exclude)):
            found["l2"] = trainer.l2 * sum(map(tf.nn.l2_loss, decayed))
        return found

    def _equalise(self, statistics: list[tf.Variable]) -> None:
        """Gives all replicas the same statistics, so that one replica's state is the run's."""
        if self._devices.replicas > 1:
            totals = self._devices.total(statistics)
            for variable, total in zip(statistics, totals, strict=True):
                variable.assign(total / self._devices.replicas)
