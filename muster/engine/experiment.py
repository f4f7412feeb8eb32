"""A config with its trainer, tasks and data: all of a run that needs no TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from muster.config.run_config import RunConfig, TaskName
from muster.contracts import ConfigError, FedTask, Task, Trainer
from muster.contracts.external import ExternalTask
from muster.contracts.facts import Facts
from muster.contracts.seeds import make_rng
from muster.engine import actions
from muster.engine.datasets import data_sources
from muster.engine.external import tf_checkpoints
from muster.engine.optim.lr_schedule import LearningRateSchedule, ceil_steps
from muster.engine.task_bundle import TaskBundle, prefix
from muster.registry import entries
from muster.runs.folder import RecordedData


@dataclass(frozen=True)
class Experiment:
    """What is to be trained or evaluated."""

    config: RunConfig
    tasks: Mapping[TaskName, TaskBundle]

    @classmethod
    def load(
        cls,
        config: RunConfig,
        sources: dict[str, Any] | None = None,
        recorded: Mapping[TaskName, RecordedData] | None = None,
    ) -> Experiment:
        """Reads and splits the data of each task, for training.

        Tasks with the same data settings share a source. `sources` holds those already read, by
        `source_key`, and gets the new ones. `recorded` is what earlier trials have found in them.
        """
        sources, tasks = {} if sources is None else sources, {}
        tf_checkpoints.check_warm_start(config)
        recorded = data_sources.find_recorded(config) or recorded or {}
        for name, task in config.tasks.items():
            key, known = data_sources.source_key(task), recorded.get(name)
            held = getattr(sources.get(key), "fingerprint", None)
            if key not in sources or (known and held not in (None, known.fingerprint)):
                sources[key] = data_sources.read(task, recorded=known)
            specs = known and known.spec, data_sources.find_spec_of_weights(config, name)
            bundle = TaskBundle.for_training(name, task, sources[key], *specs)
            tasks[name] = actions.reserve_split(bundle, config)
        if len(tasks) > 1 and any(bundle.is_streamed for bundle in tasks.values()):
            raise ConfigError(f"{config.task}: a tf.data function can feed only a single task.")
        return cls(config, tasks)

    @cached_property
    def trainer(self) -> Trainer:
        trainer: Trainer = self.config.trainer.build()
        return trainer

    @cached_property
    def updates(self) -> list[actions.Update]:
        """The optimizer updates of a step. The main one is first."""
        return actions.list_updates(self.config, self.trainer)

    @property
    def first_task(self) -> TaskBundle:
        return next(iter(self.tasks.values()))

    @property
    def is_fed(self) -> bool:
        """Whether the batches come from a driver or a caller, and not from a data set."""
        return isinstance(self.first_task.task, FedTask)

    @property
    def is_external(self) -> bool:
        return isinstance(self.first_task.task, ExternalTask)

    @property
    def scores_examples(self) -> bool:
        """Whether an evaluation has a result for each example."""
        return not (self.is_fed or self.is_external)

    @property
    def is_fold(self) -> bool:
        """Whether the run is one fold of a cross-validation."""
        return bool(self.config.data.common_settings.get("folds"))

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of examples in each split, over all tasks."""
        sizes = [bundle.sizes(self.trainer) for bundle in self.tasks.values()]
        return {split: sum(counts[split] for counts in sizes) for split in sizes[0]}

    @property
    def classes(self) -> list[str]:
        return [b.prefix + name for b in self.tasks.values() for name in b.spec.classes]

    @cached_property
    def examples_per_step(self) -> float:
        """The global batch size times `accumulate`. For tasks that take turns, their mean."""
        sizes = [b.batch_size(self.trainer, training=True) for b in self.tasks.values()]
        return self.trainer.accumulate * len(self._sample(0, 0, 1)) * sum(sizes) / len(sizes)

    @cached_property
    def steps_per_epoch(self) -> float:
        return self.sizes["train"] / self.examples_per_step

    @cached_property
    def steps(self) -> int:
        if self.trainer.epochs and not self.steps_per_epoch and not self.is_fed:
            raise ConfigError(
                "trainer.epochs: the size of the training data is unknown. Set trainer.steps, or "
                "end the tf.data.Dataset with `assert_cardinality` and no `repeat`."
            )
        if self.trainer.steps is not None:
            return self.trainer.steps
        steps = ceil_steps((self.trainer.epochs or 0) * self.steps_per_epoch)
        fewest, most = self.trainer.step_limits or (steps, steps)
        return min(max(steps, fewest), most)

    @cached_property
    def scores(self) -> dict[str, str]:
        """The goal of each metric that the tasks offer for choosing the best checkpoint."""
        return list_scores({name: bundle.task for name, bundle in self.tasks.items()})

    @property
    def monitor(self) -> str:
        """The metric that chooses the best checkpoint."""
        first = self.first_task
        default = Facts.of(first.spec).monitor or next(iter(first.task.scores))
        return self.trainer.monitor or first.prefix + default

    @property
    def goal(self) -> str:
        return find_goal(self.monitor, self.scores, self.trainer)

    @property
    def headline_metrics(self) -> list[str]:
        """The validation metrics that a log line shows."""
        names = [b.prefix + name for b in self.tasks.values() for name in list(b.task.scores)[:2]]
        return list(dict.fromkeys([self.monitor, *names, f"unseen/{self.monitor}"]))

    def build_schedules(self) -> list[LearningRateSchedule]:
        """Returns the learning-rate schedule of each update. `total_steps` must be resolved."""
        return [
            LearningRateSchedule(
                update.optimizer, update.schedule, self.examples_per_step, self.sizes["train"]
            )
            for update in self.updates
        ]

    def sample_tasks(self, step: int, schedule_steps: int) -> tuple[TaskName, ...]:
        """Returns the tasks that train in a step. A sampler may anneal over the schedule."""
        if len(self.tasks) == 1:
            return tuple(self.tasks)
        epochs = ceil_steps(schedule_steps / self.steps_per_epoch)
        return self._sample(step, min(int(step / self.steps_per_epoch + 1e-9), epochs - 1), epochs)

    def _sample(self, step: int, epoch: int, epochs: int) -> tuple[TaskName, ...]:
        if len(self.tasks) == 1:
            return tuple(self.tasks)
        weights = {str(name): bundle.config.weight for name, bundle in self.tasks.items()}
        rng = make_rng(self.config.seed, "tasks", step)
        return tuple(self.trainer.draw(weights, rng, epoch, epochs))


def list_scores(tasks: Mapping[TaskName, Task]) -> dict[str, str]:
    """Returns the tasks' `scores`, under the names that a run logs them by."""
    return {
        prefix(n) + name: goal for n, task in tasks.items() for name, goal in task.scores.items()
    }


def find_goal(monitor: str, scores: Mapping[str, str], trainer: Trainer) -> str:
    """Returns whether the monitored metric should rise (`max`) or fall (`min`)."""
    if goal := trainer.goal or scores.get(monitor):
        return goal
    if "loss" in monitor.split("/")[:2]:  # as users name one: loss/box, or detection/loss
        return "min"
    metric = entries.find_part("metric", monitor.rpartition("/")[2])
    if metric and "goal" in metric.options:
        return str(metric.options["goal"])
    raise ConfigError(f"trainer.monitor={monitor}: add trainer.goal=max or trainer.goal=min.")
