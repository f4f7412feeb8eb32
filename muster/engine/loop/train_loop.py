"""The training loop. It takes steps until logging, evaluation or a checkpoint is due."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from muster.data.io.drawing import add_caption
from muster.engine.callbacks.base import LoopSummary, Status, StopTraining
from muster.engine.callbacks.control import RunControl
from muster.engine.evaluation.metrics import MetricValues
from muster.engine.experiment import Experiment
from muster.engine.loop.driver import DriverRunner
from muster.engine.loop.loop_state import LoopState
from muster.engine.loop.step_runner import StepRunner
from muster.engine.loop.train_state import TrainState
from muster.engine.optim.lr_schedule import LearningRateSchedule
from muster.engine.task_bundle import prefix

log = logging.getLogger("muster")


@dataclass
class TrainLoop:
    """Trains from `progress.step` to the end of the run. Every interval counts from step 0.

    Attributes:
        schedules: The learning-rate schedule of each of the experiment's updates.
    """

    experiment: Experiment
    state: TrainState
    progress: LoopState
    runner: StepRunner
    schedules: Sequence[LearningRateSchedule]
    driver_runner: DriverRunner
    control: RunControl
    _latest: MetricValues = field(default_factory=dict, init=False)

    def run(self) -> Status:
        """Returns the status that the run ends with."""
        progress, steps = self.progress, self.experiment.steps
        if progress.ended_early_at and progress.ended_early_at >= steps:
            return "completed"
        status: Status = "completed"
        with ExitStack() as stack:
            for callback in self.control.callbacks:
                stack.callback(callback.close)
            self.control.start()
            try:
                # A signal may have cut short the evaluation at this step.
                if progress.step or not steps:
                    self._log_and_evaluate()
                while progress.step < steps:
                    due = progress.step + self._steps_until_due()
                    self._take_steps(due - progress.step)
                    while progress.step < due and not self.control.synchronize():
                        self._take_steps(due - progress.step)
                    self._log_and_evaluate()
            except StopTraining as stop:
                status = stop.status
            self.control.call("after_training")
        return status

    def _steps_until_due(self) -> int:
        trainer, step = self.experiment.trainer, self.progress.step
        intervals = (trainer.log_every, int(trainer.eval_every), trainer.checkpoint_every)
        return min(self.experiment.steps - step, *(every - step % every for every in intervals))

    def _take_steps(self, at_most: int) -> None:
        """Runs one loop. The host acts only before and after it."""
        experiment, progress, first = self.experiment, self.progress, self.progress.step
        count = self.runner.agree_on_length(min([at_most, *self.control.max_steps(first)]))
        steps = range(first, first + count)
        for callback in self.control.built_in:
            callback.before_steps(first + 1)
        start = time.monotonic()
        rates = np.array([schedule.rates(steps) for schedule in self.schedules]).T
        rates = rates * progress.lr_scale
        tasks = [experiment.sample_tasks(step, self.schedules[0].length) for step in steps]
        total = 0.0
        for names, output in zip(tasks, self.runner.run(steps, tasks, rates), strict=True):
            progress.add_step(output, names, with_total=len(names) == len(experiment.tasks))
            total += output.losses["loss"]
        input_wait, inputs = self.runner.feeder.finish_loop(count, start)
        seconds = time.monotonic() - start
        self.runner.record_time(count, seconds)

        self._latest = {f"{n}/steps": progress.task_steps.get(n, 0) for n in experiment.tasks if n}
        for update, rate in zip(experiment.updates, rates[-1].tolist(), strict=True):
            self._latest[f"{prefix(update.name)}learning_rate"] = rate
        if output.loss_scale is not None:
            self._latest |= {"loss_scale": output.loss_scale, "skipped": progress.skipped}
        self.driver_runner.driver.after_step(progress.step)
        summary = LoopSummary(progress.step, count, total / count, inputs, seconds, input_wait)
        for callback in self.control.built_in:
            callback.after_steps(summary)
        self.control.after_steps()

    def _log_and_evaluate(self) -> None:
        trainer, step, control = self.experiment.trainer, self.progress.step, self.control
        is_last = step == self.experiment.steps
        is_new = self.progress.evaluated_step != step
        control.synchronize()
        is_due = is_new and (is_last or step % int(trainer.eval_every) == 0 or control.stopping)
        if self._latest and (is_due or step % trainer.log_every == 0):
            self._log_training()
            control.synchronize()
        if is_due or (is_new and control.stopping):
            self._evaluate()
            control.synchronize()
        if (stop := control.stopping) and not is_last:
            if stop.reason:
                log.info("Stopping early: %s", stop.reason)
                self.progress.stop_reason = stop.reason
            if stop.is_final:
                self.progress.ended_early_at = self.experiment.steps
            raise StopTraining(stop.status)
        for callback in control.built_in:
            callback.after_loop(step, save=control.saving)
        control.stopping, control.saving = None, False

    def _log_training(self) -> None:
        metrics = self.state.train_step.pop_metrics(self.progress.unlogged_tasks)
        row = {**self.progress.pop_means(), **metrics, **self.driver_runner.driver.figures()}
        self._log("train", self.control.complete_row("after_log", row | self._latest))

    def _evaluate(self) -> None:
        def after_batch(done: int, total: int) -> None:
            for callback in self.control.built_in:
                callback.after_evaluation_batch(done, total)

        experiment, step = self.experiment, self.progress.step
        with self.state.evaluation_weights(lambda: self.driver_runner.before_evaluation(step)):
            evaluation = self.state.evaluator.evaluate(after_batch)
        self.progress.add_evaluation(evaluation.metrics, experiment)
        self.progress.metrics = self.control.complete_row("after_evaluation", evaluation.metrics)
        if self.progress.best_step == step:
            self.progress.best_metrics = dict(self.progress.metrics)
        self._log("validation", self.progress.metrics)
        for callback in self.control.built_in if evaluation.captions else ():
            callback.on_captions(step, evaluation.captions, evaluation.pictures)
        captioned = {
            name: add_caption(pixels, evaluation.captions.get(name, ""))
            for name, pixels in evaluation.pictures.items()
        }
        self.control.call("after_pictures", captioned)

    def _log(self, split: str, metrics: MetricValues) -> None:
        row = {"step": self.progress.step, "split": split, **metrics}
        log.debug("%s", " ".join(f"{name}={value}" for name, value in row.items()))
        for callback in self.control.built_in:
            callback.on_log(row, self.experiment.headline_metrics)
        self.progress.rows += 1
