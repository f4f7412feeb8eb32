"""What an update minimises: its micro-batches with their targets, and their total loss."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from muster.config.run_config import TaskName
from muster.contracts import Batch, ConfigError, Losses, Trainer, tf
from muster.contracts.seeds import seed_scope
from muster.engine import tracing
from muster.engine.distribute.runtime import Runtime
from muster.engine.loop.feed import Feed
from muster.engine.model.build import ModelSet, TaskModel
from muster.engine.model.forward import check_losses
from muster.engine.optim.param_groups import ParamGroup

TaskBatches = Mapping[TaskName, Batch]
"""A micro-batch of each task that trains in the step."""


class Objective:
    """The objective of one step's batches, on one replica.

    Attributes:
        tasks: The tasks that train in the step.
        micro_batches: Their micro-batches, with targets.
        seeds: The model's random seed for each micro-batch.
    """

    def __init__(
        self, trainer: Trainer, models: ModelSet, runtime: Runtime, feeds: Mapping[TaskName, Feed]
    ) -> None:
        self._trainer, self._models, self._devices = trainer, models, runtime.devices
        self._pieces = trainer.accumulate * self._devices.replicas
        self.tasks = {name: model for name, model in models.tasks.items() if name in feeds}
        self.seeds = tf.unstack(feeds[next(iter(self.tasks))].model_seeds)
        self.micro_batches: list[dict[TaskName, Batch]] = [{} for _ in self.seeds]
        for name, task_model in self.tasks.items():
            add_targets = tracing.jit_compile(_targets_function(task_model), runtime)
            for i, batches in enumerate(self.micro_batches):
                batch = {field: rows[i] for field, rows in feeds[name].batch.items()}
                batches[name] = add_targets(batch, feeds[name].target_seeds[i])
        self._divisors = {name: self._sum_counts(name) for name in self.tasks}

    def scale_losses(
        self, losses: Losses, batches: TaskBatches, group: ParamGroup
    ) -> dict[str, tf.Tensor]:
        """Returns scalars that add up, over micro-batches and replicas, to the global losses."""
        scaled: dict[str, tf.Tensor] = {}
        total = tf.constant(0.0)
        for name, task_model in self.tasks.items():
            bundle, task, start = task_model.bundle, task_model.task, task_model.bundle.prefix
            terms = {k.removeprefix(start): v for k, v in losses.items() if k.startswith(start)}
            means, weights = self._means(name, terms, batches[name], group), task.loss_weights()
            subtotal = sum((weights.get(k, 1.0) * v for k, v in means.items()), tf.constant(0.0))
            scaled |= {f"{start}loss": subtotal} | {f"{start}loss/{k}": v for k, v in means.items()}
            # With task sampling, the weight is already in the sampling probability.
            total += subtotal * (bundle.config.weight if len(self.tasks) > 1 else 1.0)
        for term, value in self._regularization_losses(group).items():
            scaled[f"loss/{term}"] = value / self._pieces
            total += scaled[f"loss/{term}"]
        return scaled | {"loss": total}

    def _sum_counts(self, name: TaskName) -> dict[str, tf.Tensor]:
        """Returns the divisor of each counted loss. XLA could not all-reduce it in the pass."""
        counts = [tracing.call(self.tasks[name].task.counts, b[name]) for b in self.micro_batches]
        sums = {
            loss: sum(tf.reduce_sum(tf.cast(c[loss].per_example, tf.float32)) for c in counts)
            for loss in counts[0]
        }
        totals = self._devices.all_reduce_sum(sums)
        return {loss: total + counts[0][loss].plus for loss, total in totals.items()}

    def _means(
        self, name: TaskName, losses: Losses, batch: Batch, group: ParamGroup
    ) -> dict[str, tf.Tensor]:
        divisors, minimises = self._divisors[name], group.update.minimises
        if unknown := set(filter(minimises, divisors)) - losses.keys():
            raise ConfigError(f"The task counts a loss {min(unknown)!r}, but has {list(losses)}.")
        examples = float(batch["index"].shape[0] * self._pieces)
        return {
            loss: tf.math.divide_no_nan(tf.reduce_sum(values), divisors.get(loss, examples))
            for loss, values in check_losses(
                losses, batch, self.tasks[name].task, minimises
            ).items()
        }

    def _regularization_losses(self, group: ParamGroup) -> dict[str, tf.Tensor]:
        losses = {}
        if added := self._models.regularization_losses(self.tasks):
            losses["regularization"] = sum(tf.reduce_mean(tf.cast(x, tf.float32)) for x in added)
        if decayed := find_decayed(self._models.trainable_of(self.tasks), group, self._trainer):
            losses["l2"] = group.update.l2 * sum(map(tf.nn.l2_loss, decayed))
        return losses


def find_decayed(
    trainable: Mapping[str, tf.Variable], group: ParamGroup, trainer: Trainer
) -> list[tf.Variable]:
    """Returns the variables to which the group's L2 regularization applies, if it has any."""
    excluded, names = trainer.l2_exclude, group.names if group.update.l2 else ()
    return [
        variable
        for name, variable in trainable.items()
        if name in names and not (excluded and re.search(excluded, name))
    ]


def _targets_function(task_model: TaskModel) -> Callable[[Batch, tf.Tensor], Batch]:
    task, model = task_model.task, task_model.model

    def add_targets(batch: Batch, seed: tf.Tensor) -> Batch:
        with seed_scope(seed):
            return dict(tracing.call(task.targets, model, batch, training=True))

    return add_targets
