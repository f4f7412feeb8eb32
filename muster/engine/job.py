"""A config with its task, trainer and data: all of a run that needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.contracts import ConfigError, Data, DataSpec, Example, Examples, Problem, Task, Trainer
from muster.contracts.errors import some
from muster.data.splits import standardise, with_validation
from muster.engine.rate import whole_steps
from muster.registry import entries

log = logging.getLogger("muster")


@dataclass(frozen=True)
class Job:
    """What is to be trained or evaluated."""

    config: Mapping[str, Any]
    task: Task
    trainer: Trainer
    data: Data
    splits: Mapping[str, Examples]

    @classmethod
    def create(cls, config: Mapping[str, Any], data: Data, splits: Mapping[str, Examples]) -> Job:
        task = entries.build(config, "task")
        data = dataclasses.replace(data, spec=task.survey(data.spec, splits))
        try:
            json.dumps(dict(data.spec.facts))
        except TypeError as error:
            raise ConfigError(f"The data spec's facts must fit in JSON: {error}.") from None
        return cls(config, task, entries.build(config, "trainer"), data, splits)

    @classmethod
    def for_training(cls, config: Mapping[str, Any], source: Any) -> Job:
        """`source` is what the configured data source has returned."""
        data, splits = checked_data(source, config)
        settings = config["data"]
        return cls.create(
            config, data, with_validation(splits, settings["holdout"], settings["holdout_seed"])
        )

    @property
    def spec(self) -> DataSpec:
        return self.data.spec

    @property
    def data_name(self) -> str:
        return self.data.description or str(self.config["data"]["name"])

    @property
    def sizes(self) -> dict[str, int]:
        """The examples that a training run uses."""
        return {name: len(self.splits[name]) for name in ("train", "validation")}

    @property
    def per_update(self) -> int:
        return self.trainer.batch_size * self.trainer.accumulate

    @property
    def eval_batch_size(self) -> int:
        return self.trainer.eval_batch_size or self.trainer.batch_size

    @property
    def steps(self) -> int:
        epochs = self.trainer.epochs or 0
        return self.trainer.steps or whole_steps(
            epochs * len(self.splits["train"]) / self.per_update
        )

    @property
    def monitor(self) -> str:
        return monitored(self.task, self.trainer, self.spec)[0]

    @property
    def goal(self) -> str | None:
        return monitored(self.task, self.trainer, self.spec)[1]

    def prepare(self, example: Example, rng: np.random.Generator | None) -> Example:
        return self.task.prepare(example, self.spec, rng)

    def with_config(self, config: Mapping[str, Any]) -> Job:
        """The same task and data, under other settings of the loop."""
        return dataclasses.replace(self, config=config, trainer=entries.build(config, "trainer"))


def monitored(task: Task, trainer: Trainer, spec: DataSpec | None = None) -> tuple[str, str | None]:
    """The figure that picks the best checkpoint, and its goal if that is known.

    Where the right figure depends on the data, the task's `survey` names it in the spec.
    """
    monitor = trainer.monitor or (spec and spec.facts.get("monitor")) or next(iter(task.scores))
    is_loss = monitor.split("/")[0] == "loss"
    return monitor, trainer.goal or task.scores.get(monitor, "min" if is_loss else None)


def checked_data(source: Any, config: Mapping[str, Any]) -> tuple[Data, dict[str, Examples]]:
    """Checks what a source has returned, and reports what is wrong in its files."""
    data, splits = standardise(source, config["data"]["name"])
    _report(data.problems)
    return data, splits


def _report(problems: Sequence[Problem]) -> None:
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem.kind].append(f"{problem.file} ({problem.detail})")
    for kind, places in by_kind.items():
        rest = " All are listed in data.json." if len(places) > 5 else ""
        log.warning("%d x %s: %s.%s", len(places), kind, some(places), rest)
