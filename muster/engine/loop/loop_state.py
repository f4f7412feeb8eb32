"""The counters and running sums of the training loop. Each checkpoint holds a copy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from muster.config.run_config import TaskName
from muster.contracts import DataError
from muster.engine.evaluation.metrics import DivergedError, MetricValues
from muster.engine.experiment import Experiment
from muster.engine.loop.train_step import StepOutput

# A dynamic loss scale has fallen to 1 well before this.
_MAX_SKIPS_IN_A_ROW = 30
# The keys in checkpoint.json that differ from the fields' names.
_STORED_KEYS = {
    "task_steps": "taken",
    "unlogged_tasks": "fresh",
    "score_to_beat": "mark",
    "evaluations_without_gain": "stale",
}
# A release's files lack these.
_OPTIONAL = ("stop_reason", "lr_scale", "scalars", "callbacks", "best_metrics")


@dataclass
class LoopState:
    """All that a resumed loop needs beside the variables.

    Attributes:
        step: The steps taken. The position in the data and all randomness follow from it.
        task_steps: The steps that each task has trained in.
        unlogged_tasks: The tasks that have trained since the last log row.
        rows: The rows written to metrics.jsonl.
        sums: The sum of each loss and gradient norm since the last log row.
        counts: The number of steps in each of those sums.
        skipped: The float16 steps that were skipped because of an overflow.
        skipped_in_a_row: The same, since the last step that was not skipped.
        evaluated_step: The step of the last evaluation.
        metrics: The results of the last evaluation.
        best_step: The step of the best evaluation.
        best_value: Its score.
        best_metrics: All its results.
        score_to_beat: For early stopping, the last score that gained `trainer.min_delta`.
        evaluations_without_gain: The evaluations since that score.
        ended_early_at: The length that the run had when it stopped early, if it did.
        stop_reason: Why a callback has stopped the run at this step, if one has.
        lr_scale: The factor by which callbacks have scaled the learning rates.
        scalars: What callbacks have logged for the next row.
        callbacks: The state of each of the user's callbacks, as of the last checkpoint.
    """

    step: int = 0
    task_steps: dict[TaskName, int] = field(default_factory=dict)
    unlogged_tasks: list[TaskName] = field(default_factory=list)
    rows: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    skipped: int = 0
    skipped_in_a_row: int = 0
    evaluated_step: int | None = None
    metrics: MetricValues = field(default_factory=dict)
    best_step: int | None = None
    best_value: float | None = None
    best_metrics: MetricValues = field(default_factory=dict)
    score_to_beat: float | None = None
    evaluations_without_gain: int = 0
    ended_early_at: int | None = None
    stop_reason: str | None = None
    lr_scale: float = 1.0
    scalars: MetricValues = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> LoopState:
        stored = {**{name: getattr(cls(), name) for name in _OPTIONAL}, **stored}
        if missing := {_STORED_KEYS.get(name, name) for name in vars(cls())} - stored.keys():
            raise DataError(f"The checkpoint.json of step {stored['step']} lacks {min(missing)!r}.")
        state = cls(**{name: stored[_STORED_KEYS.get(name, name)] for name in vars(cls())})
        state.task_steps = {task or None: steps for task, steps in state.task_steps.items()}
        state.unlogged_tasks = [task or None for task in state.unlogged_tasks]
        return state

    def to_json(self) -> dict[str, Any]:
        """Returns a copy for checkpoint.json, where a task without a name is stored as ""."""
        values = dataclasses.asdict(self) | {
            "task_steps": {task or "": steps for task, steps in self.task_steps.items()},
            "unlogged_tasks": [task or "" for task in self.unlogged_tasks],
        }
        return {_STORED_KEYS.get(name, name): value for name, value in values.items()}

    def add_step(
        self, output: StepOutput[float], tasks: Collection[TaskName], *, with_total: bool = True
    ) -> None:
        """Counts a step, or raises DivergedError. Tasks that take turns log no total loss."""
        losses = {name: x for name, x in output.losses.items() if with_total or name != "loss"}
        if diverged := [name for name, value in losses.items() if not math.isfinite(value)]:
            name = min(diverged, key=lambda name: ("loss/" not in name, name))  # a term, if any
            term = name.replace("loss/", "", 1)
            raise DivergedError(f"The loss {term!r} is {losses[name]} in step {self.step + 1}.")
        norms = {name: x for name, x in output.gradient_norms.items() if math.isfinite(x)}
        overflowed = len(norms) < len(output.gradient_norms)
        if overflowed and output.loss_scale is None:
            raise DivergedError(f"The gradient is not finite in step {self.step + 1}.")
        self.skipped += overflowed
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if overflowed else 0
        if self.skipped_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            raise DivergedError(
                f"The float16 gradient has overflowed {_MAX_SKIPS_IN_A_ROW} times in a row, up to "
                f"step {self.step + 1}, with a loss scale of {output.loss_scale:g}."
            )
        self.step, self.stop_reason = self.step + 1, None
        self.task_steps |= {task: self.task_steps.get(task, 0) + 1 for task in tasks}
        self.unlogged_tasks = sorted({*self.unlogged_tasks, *tasks}, key=str)
        for name, value in (losses | norms).items():
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def pop_means(self) -> dict[str, float]:
        """Returns the mean losses and gradient norms since the last call, and resets them."""
        names = sorted(self.sums, key=lambda name: ("gradient_norm" in name, name))
        means = {name: self.sums[name] / self.counts[name] for name in names}
        self.sums, self.counts, self.unlogged_tasks = {}, {}, []
        return means

    def add_evaluation(self, metrics: MetricValues, experiment: Experiment) -> None:
        """Records an evaluation, and whether it is the best so far."""
        self.evaluated_step, self.metrics = self.step, metrics
        score, sign = metrics[experiment.monitor], 1 if experiment.goal == "max" else -1
        self.evaluations_without_gain += 1
        if score is None:
            return
        # Choosing a fold's checkpoint by its own examples would make its score optimistic.
        if experiment.is_fold or self.best_value is None or sign * (score - self.best_value) > 0:
            self.best_step, self.best_value = self.step, score
        min_delta = experiment.trainer.min_delta
        if self.score_to_beat is None or sign * (score - self.score_to_beat) > min_delta:
            self.score_to_beat, self.evaluations_without_gain = score, 0
