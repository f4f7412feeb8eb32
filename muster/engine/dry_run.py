"""Finds, before a run starts, the mistakes that would otherwise end it midway."""

from __future__ import annotations

from typing import Any

from muster.contracts import ConfigError, Driver
from muster.engine import tracing
from muster.engine.evaluation.metrics import check_monitor
from muster.engine.experiment import Experiment, find_goal
from muster.engine.loop.train_state import TrainState


def trace_steps(experiment: Experiment, state: TrainState, driver: Driver) -> list[Any]:
    """Returns the step's concrete function, for each task if they take turns."""
    take_turns = len(experiment.sample_tasks(0, experiment.steps)) == 1
    sets = [(name,) for name in experiment.tasks] if take_turns else [tuple(experiment.tasks)]
    return [state.train_step.trace(tasks, driver.given(0)) for tasks in sets]


def dry_run(experiment: Experiment, state: TrainState, driver: Driver) -> None:
    """Traces the step, and evaluates one batch if the user's code or keys take part."""
    trainer, devices, tasks = experiment.trainer, state.runtime.devices, experiment.tasks
    if trainer.log_inputs:
        for arrays, _, _ in state.train_step.template["train"].values():
            _check_images(arrays["input"].shape[3:] if "input" in arrays else (), experiment)
    if experiment.steps:
        trace_steps(experiment, state, driver)

    monitor = experiment.monitor
    built_in = not experiment.is_external and all(
        tracing.is_built_in(component.entry.target)
        for bundle in tasks.values()
        for component in (bundle.config.task, bundle.config.model)
    )
    if not built_in or monitor not in experiment.scores or trainer.monitor or devices.kind == "TPU":
        check_monitor(monitor, state.evaluator.evaluate(max_batches=1).metrics)
    find_goal(monitor, experiment.scores, trainer)  # Raises if it is unknown.


def _check_images(shape: tuple[int, ...], experiment: Experiment) -> None:
    if len(shape) != 2 and not (len(shape) in (3, 4) and shape[-1] in (1, 3)):
        count = experiment.trainer.log_inputs
        raise ConfigError(f"trainer.log_inputs={count}: the inputs are no images.")
