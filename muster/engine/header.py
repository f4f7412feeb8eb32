"""Describes a run in the few lines that it starts with."""

from __future__ import annotations

import shlex

from muster.config.overrides import quote_value
from muster.config.run_config import TaskName
from muster.contracts.external import ExternalTask
from muster.contracts.facts import Facts
from muster.contracts.hooks import MakesGuesses
from muster.engine.experiment import Experiment
from muster.engine.loop.train_state import TrainState
from muster.engine.model import variables
from muster.registry.component import Component

_LABEL_KINDS = {"multi": " (multi-label)", "soft": " (soft labels)"}


def describe_run(experiment: Experiment, state: TrainState, run_dir: str) -> dict[str, str]:
    """Returns the lines of the header that a run starts with, by their labels."""
    config, models = experiment.config, state.models
    optimizer, schedule = (_name(x, experiment) for x in (config.optimizer, config.schedule))
    header = {
        "task": f"{config.task.name}, {experiment.steps:,} steps of "
        f"{experiment.examples_per_step:g} examples, {optimizer} at "
        f"{config.optimizer.settings['learning_rate']:g}, {schedule} schedule"
    }
    if not experiment.steps:
        header["task"] = f"{config.task.name}, with no training"
    for name, bundle in experiment.tasks.items():
        sizes = bundle.sizes(experiment.trainer) | ({} if experiment.steps else {"train": 0})
        details = [" and ".join(f"{count:,} {split}" for split, count in sizes.items() if count)]
        if bundle.spec.classes:
            kind = _LABEL_KINDS.get(str(Facts.of(bundle.spec).labels), "")
            details.append(f"{len(bundle.spec.classes)} classes{kind}")
        if bundle.spec.input_shape:
            details.append(f"input {'x'.join(map(str, bundle.spec.input_shape))}")
        header[name or "data"] = ": ".join(
            filter(None, [bundle.data_name, ", ".join(filter(None, details))])
        )
    names = " and ".join(_name(task.model, experiment) for task in config.tasks.values())
    total, trained = map(variables.count_parameters, (models.weights, models.trainable))
    header["model"] = f"{names}, {total:,} parameters, {trained:,} of them trained"
    guesses = [x for name in experiment.tasks for x in _list_guesses(experiment, state, name)]
    if guesses:
        header["guessed"] = " ".join(guesses)
    return header | {"device": str(state.runtime), "folder": run_dir}


def _name(component: Component, experiment: Experiment) -> str:
    task = experiment.first_task.task
    if component.task_method and isinstance(task, ExternalTask):
        return task.name_parts()[component.entry.kind]
    return component.name


def _list_guesses(experiment: Experiment, state: TrainState, name: TaskName) -> list[str]:
    """Returns what the data has decided, as the overrides that would say the same."""
    bundle, task = experiment.tasks[name], state.models.tasks[name].task
    guesses = dict(bundle.data.guesses)
    if not experiment.is_fed:
        guesses |= bundle.splitter.list_guesses(bundle.holdout)
    if isinstance(task, MakesGuesses):
        guesses |= task.list_guessed_settings(bundle.spec)
    section = f"tasks.{name}." if name else ""
    return [shlex.quote(f"{section}{key}={quote_value(value)}") for key, value in guesses.items()]
