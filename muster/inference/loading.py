"""Composes the config with which `predict`, `export` and `muster.load` use a run's model."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from muster.analysis import thresholds
from muster.analysis.sources import Pool, Request, find_predictions
from muster.config.compose import Composer
from muster.config.run_config import RunConfig, TaskConfig, TaskName
from muster.contracts import ConfigError
from muster.contracts.errors import suggest, truncate_list
from muster.contracts.external import ExternalTask
from muster.contracts.serving import Serving, find_serving
from muster.engine import tracing
from muster.engine.callbacks.base import LoopCallback
from muster.registry import values
from muster.runs.folder import RunFolder

RUNTIME_KEYS = ("precision", "threads", "strategy.device", "trainer.eval_batch_size")
"""The keys for how a model is run, which a prediction takes whatever its task."""


@dataclass(frozen=True)
class InferenceConfig:
    """A run, with checked settings for inference. Making one does not load TensorFlow.

    Attributes:
        checkpoint: `best` or `last`. Either has the averaged weights, if the run keeps an average.
        task: Which task of a multitask run.
        thresholds: The lowest score that counts for each class, if the user has chosen any.
    """

    folder: RunFolder
    config: RunConfig
    checkpoint: str
    task: TaskName
    thresholds: Sequence[float] = ()

    @property
    def serving_class(self) -> type[Serving]:
        return find_serving_class(self.config.tasks[self.task])


def find_serving_class(config: TaskConfig) -> type[Serving]:
    task = config.task.build()
    if isinstance(task, ExternalTask):
        raise ConfigError(
            f"{config.task} cannot predict, nor serve an export.\n  {task.export_advice}"
        )
    if (serving := find_serving(task)) is None:
        fix = "" if tracing.is_built_in(type(task)) else " Give it a muster.Serving."
        raise ConfigError(
            f"{config.task} cannot predict or export: it reads no files for that.{fix}"
        )
    return serving


def configure(
    folder: RunFolder,
    overrides: Sequence[str],
    checkpoint: str,
    task: TaskName,
    *,
    runtime_keys: Sequence[str] = RUNTIME_KEYS,
    fixed: Sequence[str] = (),
    threshold: str | float | None = None,
) -> InferenceConfig:
    """Applies the overrides, and refuses those that would have no effect on a prediction.

    Args:
        folder: The run, whose plug-ins are loaded.
        overrides: The user's. `task.*` and `data.*` apply to the chosen task.
        checkpoint: `best` or `last`.
        task: Which task of a multitask run.
        runtime_keys: The keys that are allowed beside those of the task's `Serving.settings`.
        fixed: The command's own overrides.
        threshold: The user's `--threshold`.
    """
    recorded = folder.config()
    check_task(recorded.get("tasks", {}), task)
    composer = Composer(recorded=recorded, needs_data=False)
    lines = ["strategy=one_device", "threads=auto", "trainer.loss_scale=dynamic", *fixed]
    allowed = [*find_serving_class(composer.compose(lines).run.tasks[task]).settings, *runtime_keys]
    section = f"tasks.{task}." if task else ""
    for line in overrides:
        key, _, value = line.lstrip("+").removeprefix(section).partition("=")
        if not any(fnmatchcase(key, pattern) for pattern in allowed):
            raise ConfigError(
                f"{line}: this has no bearing here.{suggest(key, allowed)}\n"
                f"  These have: {', '.join(allowed) or 'none'}"
            )
        lines = [old for old in lines if not old.startswith(f"{key}=")]
        lines.append(f"{key}={value}" if key in runtime_keys else f"{section}{key}={value}")
    inference = InferenceConfig(folder, composer.compose(lines).run, checkpoint, task)
    if threshold is None:
        return inference
    own = [line for line in lines if line.startswith(f"{section}task.")]
    return replace(inference, thresholds=_choose_thresholds(inference, threshold, own))


def check_data_files(config: TaskConfig) -> None:
    """Raises ValueError if a file that the data settings name is gone."""
    for name, param in config.data.entry.own.items():
        if (value := config.data.settings[name]) is not None:
            values.parse(param.hint, values.to_plain(value))


def _choose_thresholds(
    inference: InferenceConfig, setting: str | float, overrides: Sequence[str]
) -> list[float]:
    """`overrides` of the task change the scores, so the run is then evaluated with them."""
    folder, task = inference.folder, inference.task
    classes = folder.data(task).spec.classes
    if not (inference.serving_class.takes_thresholds and classes):
        raise thresholds.refuse(setting)

    def compose() -> RunConfig:
        return Composer(recorded=folder.config()).compose(["strategy=one_device", *overrides]).run

    def find() -> Pool:
        request = Request(folder, task, inference.checkpoint, compose, bool(overrides))
        return Pool([find_predictions(request, "validation", LoopCallback())])

    chosen = thresholds.resolve(setting, classes, find)
    if thresholds.parse(setting).metric != "fixed":
        listed = truncate_list(f"{name} {x:.3f}" for name, x in zip(classes, chosen, strict=True))
        text = listed if len({*chosen}) > 1 else f"{chosen[0]:.3f}"
        logging.getLogger("muster").info(
            "On the validation data, the threshold for %s is %s.", setting, text
        )
    return chosen


def check_task(members: Mapping[str, object], task: TaskName) -> None:
    if not members and task is not None:
        raise ConfigError(f"--task {task}: this is for a multitask run, and that one has one task.")
    if members and task not in members:
        choices = " or ".join(f"--task {name}" for name in members)
        raise ConfigError(f"This run has several tasks. Choose with {choices}.")
