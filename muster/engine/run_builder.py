"""The costly parts of setting up a run."""

from __future__ import annotations

import gc
import weakref
from typing import Any

from muster.compat.gc_pause import gc_paused
from muster.config.run_config import RunConfig
from muster.engine.distribute.runtime import Runtime
from muster.engine.experiment import Experiment
from muster.engine.loop.train_state import TrainState
from muster.engine.model.frozen_features import FeatureCache
from muster.runs.query import index
from muster.runs.query.summary import RunSummary

_live_models: weakref.WeakSet[Any] = weakref.WeakSet()


class RunBuilder:
    """A sweep's subclass keeps the results from one trial to the next."""

    def __init__(self) -> None:
        self.features = FeatureCache()

    def find_earlier_runs(self, paths: list[str]) -> list[RunSummary]:
        return index.find_runs(paths) if paths else []

    def load_experiment(self, config: RunConfig) -> Experiment:
        return Experiment.load(config)

    @gc_paused()
    def build_state(self, experiment: Experiment, runtime: Runtime) -> TrainState:
        if _live_models:  # Free an earlier run's models, so that two are never held at once.
            gc.collect()
        state = TrainState(experiment, runtime)
        _live_models.update(task_model.model for task_model in state.models.tasks.values())
        return state
