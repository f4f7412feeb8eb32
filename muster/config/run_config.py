"""The validated config of a run, as frozen, typed objects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from muster.config.named_runs import NamedRun
from muster.registry.component import Component
from muster.registry.entries import RUN_GROUPS
from muster.registry.keys import SUBTASK_GROUPS, SUBTASK_KEYS
from muster.registry.shared import DataSettings, RunSettings, SubtaskSettings

TaskName = str | None
"""The name of a task in a multitask run. The only task of any other run has none."""

_TOP_LEVEL = [x.name for x in fields(RunSettings) if x.name not in ("sweep_dir", "reuse")]


@dataclass(frozen=True, kw_only=True)
class TaskConfig(SubtaskSettings):
    """One task with its model and its data source. `trains` is false under `trainer.steps=0`."""

    task: Component
    model: Component
    data: Component
    trains: bool = True

    @classmethod
    def from_dict(cls, section: Mapping[str, Any]) -> TaskConfig:
        values = {key: section[key] for key in SUBTASK_KEYS}
        values |= {group: Component.from_dict(group, section[group]) for group in SUBTASK_GROUPS}
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        sections = {group: getattr(self, group).to_dict() for group in SUBTASK_GROUPS}
        return sections | {key: getattr(self, key) for key in SUBTASK_KEYS}

    @property
    def data_settings(self) -> DataSettings:
        return DataSettings(**self.data.common_settings)


@dataclass(frozen=True, kw_only=True)
class RunConfig(RunSettings):
    """Everything that a run is built from: a component for each group, and the top-level keys."""

    task: Component
    model: Component
    data: Component
    optimizer: Component
    schedule: Component
    strategy: Component
    trainer: Component
    members: Mapping[TaskName, TaskConfig] | None = None  # A multitask run's `tasks` section.
    named_runs: Mapping[str, NamedRun] = field(default_factory=dict, compare=False)  # by key

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> RunConfig:
        """Rebuilds a config from `to_dict`'s result, as after it was sent to another process."""
        members = {name: TaskConfig.from_dict(x) for name, x in config.get("tasks", {}).items()}
        values = {key: config[key] for key in _TOP_LEVEL}
        values |= {group: Component.from_dict(group, config[group]) for group in RUN_GROUPS}
        return cls(**values, members=members or None)

    def to_dict(self) -> dict[str, Any]:
        """Returns the config in plain values, as config.yaml stores it."""
        config = {group: getattr(self, group).to_dict() for group in RUN_GROUPS}
        config |= {key: getattr(self, key) for key in _TOP_LEVEL}
        if self.members:
            config["tasks"] = {name: member.to_dict() for name, member in self.members.items()}
        return config

    @property
    def tasks(self) -> Mapping[TaskName, TaskConfig]:
        """The members of a multitask run, or else the only task."""
        tasks = self.members or {None: TaskConfig(task=self.task, model=self.model, data=self.data)}
        trains = self.trainer.settings.get("steps") != 0
        return {name: replace(task, trains=trains) for name, task in tasks.items()}

    @property
    def open_folds(self) -> int:
        """The number of folds that a sweep is to run, or 0 if the config names its own."""
        data = DataSettings(**self.data.common_settings)
        return data.folds or 0 if data.fold is None else 0


@dataclass(frozen=True)
class SweepConfig:
    """The settings that belong to a sweep, and not to any of its runs."""

    search: Component
    sweep_dir: str | None

    def to_dict(self) -> dict[str, Any]:
        return {"search": self.search.to_dict(), "sweep_dir": self.sweep_dir}
