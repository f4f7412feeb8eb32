"""Keeps result.json up to date."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from muster.engine.callbacks.base import LoopCallback, Status
from muster.engine.callbacks.checkpoint import Checkpointer
from muster.engine.callbacks.metric_writer import MetricWriter
from muster.engine.callbacks.throughput import ThroughputMeter
from muster.engine.experiment import Experiment
from muster.engine.loop.loop_state import LoopState
from muster.engine.loop.train_state import TrainState
from muster.engine.model import variables
from muster.runs.folder import FORMAT
from muster.runs.writers.background import BackgroundWriter


@dataclass
class ResultWriter(LoopCallback):
    """Queues each result behind the checkpointer's work, so it names only stored weights."""

    experiment: Experiment
    train_state: TrainState
    progress: LoopState
    checkpointer: Checkpointer
    meter: ThroughputMeter
    background: BackgroundWriter
    writer: MetricWriter | None

    def start(self) -> None:
        """Writes the first result, which marks the folder as one that can be resumed."""
        self.after_loop(self.progress.step)
        if self.writer:
            self.background.wait(self.background.submit(self.writer.files.flush_result))

    def after_loop(self, step: int, *, save: bool = False) -> None:
        if self.writer:
            self.background.submit(partial(self._update, self.writer, self._describe("running")))

    def finish(self, status: Status, **details: str) -> dict[str, Any]:
        """Waits for all writes, and returns the last result. The chief also writes it."""
        self.background.close()
        self.background.check()
        result = self._describe(status, **details)
        if self.writer:
            self.writer.finish(result)
        return result

    def record_failure(self, status: Status, error: str) -> None:
        """Writes as much as it can, and raises nothing that would hide the `error`."""
        self.background.close()
        if self.writer:
            with suppress(OSError):
                self.writer.finish(self._describe(status, error=error), need_logs=False)

    def _update(self, writer: MetricWriter, result: dict[str, Any]) -> None:
        """Runs in the background, where the checkpoints that were queued earlier are stored."""
        writer.files.set_result(result | {"weights_sha256": self.checkpointer.weights_sha256})

    def _describe(self, status: Status, **details: str) -> dict[str, Any]:
        experiment, progress = self.experiment, self.progress
        best = {"value": progress.best_value, "step": progress.best_step, "goal": experiment.goal}
        trained_on = sum(bundle.trained_on for bundle in experiment.tasks.values())
        return {
            "format": FORMAT,
            "status": status,
            "step": progress.step,
            "steps": experiment.steps,
            "metrics": dict(progress.metrics),
            "best": {"metric": experiment.monitor, **best},
            "best_metrics": dict(progress.best_metrics),
            "examples": experiment.sizes,
            **({"trained_on": trained_on} if trained_on else {}),
            **({"per_example_results": False} if experiment.is_external else {}),
            "classes": experiment.classes,
            "parameters": self._parameters,
            "weights_sha256": self.checkpointer.weights_sha256,
            "timing": dict(self.meter.timing),
            **({"stop_reason": progress.stop_reason} if progress.stop_reason else {}),
            **details,
        }

    @cached_property
    def _parameters(self) -> int:
        return variables.count_parameters(self.train_state.models.weights)
