"""Lets a sweep's worker reuse the data and the traced train step from one trial to the next."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from muster.config.run_config import RunConfig, TaskName
from muster.contracts import Problem
from muster.data.loader import Arrays
from muster.data.tf_dataset import TFDataAdapter
from muster.engine.datasets.data_sources import source_key
from muster.engine.distribute.runtime import Runtime
from muster.engine.experiment import Experiment
from muster.engine.loop.train_state import TrainState
from muster.engine.resume import ChangedDataError
from muster.engine.run_builder import RunBuilder
from muster.runs.folder import RunFolder
from muster.runs.query.summary import RunSummary


class TrialCache(RunBuilder):
    """Holds the latest trial's data sets and its train state.

    Attributes:
        same_data_as: The folder of a trial from an earlier launch, which has read the same data.
    """

    def __init__(self) -> None:
        super().__init__()
        self.same_data_as: str | None = None
        self._sources: dict[str, Any] = {}
        self._found_problems: dict[TaskName, dict[Problem, None]] = {}
        self._state: TrainState | None = None
        self._state_key: str | None = None
        self._untrained: tuple[Arrays, Arrays] = ({}, {})
        self._earlier: list[RunSummary] | None = None

    def find_earlier_runs(self, paths: list[str]) -> list[RunSummary]:
        """Searches only once, since all trials of a sweep look in the same places."""
        if self._earlier is None:
            self._earlier = super().find_earlier_runs(paths)
        return self._earlier

    def load_experiment(self, config: RunConfig) -> Experiment:
        """Reuses each data set whose settings are the same."""
        keys = set(map(source_key, config.tasks.values()))
        if self._sources.keys() != keys:
            self._sources = {key: self._sources[key] for key in keys & self._sources.keys()}
            self._state = None
        earlier = RunFolder(Path(self.same_data_as)) if self.same_data_as else None
        recorded = {name: earlier.data(name) for name in config.tasks} if earlier else {}
        experiment = Experiment.load(config, self._sources, recorded)
        for name, (_, before) in recorded.items():
            if (now := experiment.tasks[name].data.fingerprint) != before:
                raise ChangedDataError(
                    f"The data's images or labels differ from those of the trial "
                    f"{self.same_data_as}:\n  fingerprint: {before} -> {now}\n"
                    "  Restore the data, or start a new sweep."
                )
        splits = [split for bundle in experiment.tasks.values() for split in bundle.splits.values()]
        if any(isinstance(split, TFDataAdapter) for split in splits):
            self._sources = {}  # A tf.data.Dataset remembers how often it has shuffled.
        tasks = {}
        for name, bundle in experiment.tasks.items():  # A reused evaluator reports to its own dict.
            (found := self._found_problems.setdefault(name, {})).clear()
            tasks[name] = dataclasses.replace(bundle, found_problems=found)
        return dataclasses.replace(experiment, tasks=tasks)

    def build_state(self, experiment: Experiment, runtime: Runtime) -> TrainState:
        """Reuses the state if only the learning rate differs, which is an input of the step."""
        config: dict[str, Any] = experiment.config.to_dict() | {"run_dir": None, "schedule": None}
        config["optimizer"]["learning_rate"] = None
        key = json.dumps(config)
        if self._state and key == self._state_key and self._state.train_step.is_reproducible:
            self._state.restore(*self._untrained)
            return self._state
        self._state = None  # so that its memory is free for the new one
        self._state, self._state_key = super().build_state(experiment, runtime), key
        self._untrained = self._state.raw_snapshot()
        return self._state
