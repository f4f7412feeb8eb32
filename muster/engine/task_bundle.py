"""A task together with its data. A multitask run has several."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from muster.config.run_config import TaskConfig, TaskName
from muster.contracts import (
    ConfigError,
    Data,
    DataSpec,
    Example,
    Examples,
    FedTask,
    Problem,
    Task,
    Trainer,
)
from muster.contracts.hooks import PredictsOnTiles
from muster.data.holdout.splitter import Holdout, Splitter
from muster.data.loader import TaskPrepare
from muster.data.tf_dataset import TFDataAdapter, TFDataFunction
from muster.engine.datasets import bad_examples, data_sources

RESERVED = "reserved"
"""The split that `Trainer.reserved` sets aside from the training data."""
UNSEEN = "not trained on"
"""The scored split without the examples that the starting weights were trained on."""


def prefix(name: str | None) -> str:
    """Returns the prefix of the metrics and variables of a named task or action."""
    return f"{name}/" if name else ""


@dataclass(frozen=True)
class TaskBundle:
    """One task, ready to be trained or evaluated.

    Attributes:
        found_problems: The bad examples that reading has turned up since the run began, in order.
        splitter: Knows the source's own splits, and the identities of their examples.
        trained_on: How many of the scored examples the starting weights were trained on.
        with_features: The splits whose examples have been given their frozen features.
        names_by_split: The files of the scored examples, which outlast the splitter's memory.
    """

    name: TaskName
    config: TaskConfig
    task: Task
    data: Data
    splits: Mapping[str, Examples]
    found_problems: dict[Problem, None] = dataclasses.field(default_factory=dict)
    splitter: Splitter = dataclasses.field(default_factory=lambda: Splitter({}))
    trained_on: int = 0
    with_features: dict[str, Examples] = dataclasses.field(default_factory=dict)
    names_by_split: dict[str, list[str] | None] = dataclasses.field(default_factory=dict)

    @classmethod
    def create(
        cls,
        name: TaskName,
        config: TaskConfig,
        data: Data,
        splits: Mapping[str, Examples],
        splitter: Splitter,
        earlier: DataSpec | None = None,
    ) -> TaskBundle:
        """Builds the task, and lets it survey the splits. `earlier` belongs to its weights."""
        task = config.task.build()
        known = earlier.facts if earlier else {}
        facts = {**data.spec.facts, **{k: known[k] for k in task.learned_facts if k in known}}
        if isinstance(task, PredictsOnTiles) and task.is_tiled:
            if config.eval_batches:
                raise ConfigError("eval_batches: with tiles, every image is scored whole.")
            if any(isinstance(split, TFDataFunction) for split in splits.values()):
                raise ConfigError("task.tile_size: a tf.data function makes its own inputs.")
        spec = task.survey(dataclasses.replace(data.spec, facts=facts), splits)
        data = dataclasses.replace(data, spec=spec)
        try:
            json.dumps(dict(data.spec.facts))
        except TypeError as error:
            raise ConfigError(f"The data spec's facts must fit in JSON: {error}.") from None
        return cls(name, config, task, data, splits, splitter=splitter)

    @classmethod
    def for_training(
        cls,
        name: TaskName,
        config: TaskConfig,
        source: Any,
        known: DataSpec | None = None,
        earlier: DataSpec | None = None,
    ) -> TaskBundle:
        """Checks `source`, which the data entry has returned, and gives it a validation split."""
        data, splitter = data_sources.standardise(config, source, known)
        bad_examples.report(data, config, name)
        splits = data_sources.hold_out(config, splitter)
        return cls.create(name, config, data, splits, splitter, earlier)

    @property
    def prefix(self) -> str:
        return prefix(self.name)

    @property
    def spec(self) -> DataSpec:
        return self.data.spec

    @property
    def data_name(self) -> str:
        return self.data.description or self.config.data.name

    @property
    def holdout(self) -> Holdout:
        return data_sources.read_holdout(self.config)

    @property
    def is_streamed(self) -> bool:
        """Whether each host builds its training data itself, from a tf.data function."""
        return isinstance(self.splits.get("train"), TFDataFunction)

    @property
    def has_own_inputs(self) -> bool:
        """Whether the task reads data of an unknown size itself, and the splits stand in for it."""
        return self.config.data.task_method is not None

    @cached_property
    def train_lengths(self) -> np.ndarray | None:
        train = self.splits["train"]
        is_indexed = not isinstance(train, TFDataAdapter | TFDataFunction)
        return self.task.measure_lengths(train, self.spec) if is_indexed else None

    def examples_to_load(self, split: str) -> Examples:
        return self.with_features.get(split, self.splits[split])

    def sizes(self, trainer: Trainer) -> dict[str, int]:
        """Returns the number of examples that a training run uses of each split."""
        train = self.splits["train"]
        size = train.size if isinstance(train, TFDataFunction) else len(train)
        sizes = {
            "train": 0 if isinstance(self.task, FedTask) or self.has_own_inputs else size,
            "validation": self.evaluated_size("validation", trainer),
        }
        return sizes | {RESERVED: len(self.splits[RESERVED])} if trainer.reserved() else sizes

    def evaluated_size(self, split: str, trainer: Trainer) -> int:
        """Returns how many examples of a split an evaluation reads, or 0 if that is unknown."""
        if self.has_own_inputs:
            return 0
        size, batches = len(self.splits[split]), self.config.eval_batches
        return min(size, batches * self.batch_size(trainer, training=False)) if batches else size

    def batch_size(self, trainer: Trainer, *, training: bool) -> int:
        return self.batch_size_setting(trainer, training=training)[1]

    def batch_size_setting(self, trainer: Trainer, *, training: bool) -> tuple[str, int]:
        """Returns the key that sets this task's batch size, and its value."""
        if not training and trainer.eval_batch_size:
            return "trainer.eval_batch_size", trainer.eval_batch_size
        if self.config.batch_size:
            return f"tasks.{self.name}.batch_size", self.config.batch_size
        return "trainer.batch_size", trainer.batch_size

    def prepare(self, example: Example, rng: np.random.Generator | None) -> Example:
        return TaskPrepare(self.task, self.spec)(example, rng)
