"""Calls a task's data source, so that a run always reads its data as it did the first time."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.config.run_config import RunConfig, TaskConfig, TaskName
from muster.contracts import ConfigError, Data, DataError, DataSpec, Examples
from muster.contracts.external import ExternalTask
from muster.contracts.hooks import ImpliesLabelType
from muster.data import dataset, indexing, read_options
from muster.data.holdout.splitter import HOLDOUT_KEYS, Holdout, Splitter
from muster.data.read_options import ReadOptions
from muster.engine import tracing
from muster.registry.values import format_value
from muster.runs import checkpoints, storage
from muster.runs.folder import RecordedData, RunFolder
from muster.runs.storage import to_path

# The settings that only some data has a use for, and that data.
_READ_SETTINGS = {
    "columns": "a CSV file",
    "label_separator": "a table with a column of labels",
    "label_type": "arrays or tables under task=supervised",
    "pixel_range": "image files of over 8 bits",
    "yolo_points": "YOLO's label files",
}

log = logging.getLogger("muster")


def read(
    config: TaskConfig, trained: DataSpec | None = None, recorded: RecordedData | None = None
) -> Any:
    """Returns the source's data.

    Args:
        config: The task.
        trained: The spec of a finished run, whose classes then apply.
        recorded: What a run has found in this data. Without it, the data's size decides how it
            is indexed.
    """
    options = make_options(config, trained or (recorded and recorded.spec))
    if recorded is None:
        return _build(config, trained, options, None)
    lazy = indexing.was_lazy(recorded.fingerprint)
    try:
        source = _build(config, trained, options, lazy)
    except DataError:
        if old := _read_as_first_release(config, trained, options, recorded):
            return old
        raise
    if isinstance(source, Data) and source.fingerprint not in (None, recorded.fingerprint):
        return _read_as_first_release(config, trained, options, recorded) or source
    return source


def standardise(
    config: TaskConfig, source: Any, known: DataSpec | None = None
) -> tuple[Data, Splitter]:
    """Checks what `read` has returned. `known` is a run's spec for it."""
    options = make_options(config, known)
    label_type = options.implied_label_type if options.label_type == "auto" else options.label_type
    data, splits = dataset.standardise(
        source, config.data.name, may_be_classes=label_type != "values"
    )
    if isinstance(task := config.task.build(), ExternalTask):
        data = task.describe_data(data)
    roots = list(_find_paths({name: config.data.settings[name] for name in config.data.entry.own}))
    return data, Splitter(splits, len(data.spec.classes), roots)


def read_holdout(config: TaskConfig) -> Holdout:
    holdout = Holdout.from_settings(config.data.settings, config.data.entry.own)
    return dataclasses.replace(holdout, trains=config.trains)


def hold_out(
    config: TaskConfig, splitter: Splitter, *, explains: bool = True
) -> dict[str, Examples]:
    """Returns the splits with the validation split that the settings ask for."""
    holdout = read_holdout(config)
    with read_options.applying(make_options(config, None)):  # A group's table may need them.
        splits = splitter.split(holdout)
    if explains:
        splitter.explain(holdout, splits)
    return splits


def make_options(config: TaskConfig, known: DataSpec | None) -> ReadOptions:
    """A run's spec for the data settles whether its labels are classes."""
    settings, task = config.data_settings, config.task.build()
    if (bounds := settings.pixel_range) and bounds[0] >= bounds[1]:
        raise ConfigError(f"data.pixel_range={format_value(list(bounds))}: expected [low,high].")
    options = ReadOptions(**{name: getattr(settings, name) for name in ("group", *_READ_SETTINGS)})
    if known and settings.label_type == "auto":
        return dataclasses.replace(
            options, implied_label_type="classes" if known.classes else "values"
        )
    implied = task.implied_label_type() if isinstance(task, ImpliesLabelType) else "auto"
    return dataclasses.replace(options, implied_label_type=implied)


def source_key(config: TaskConfig) -> str:
    """Returns a text that is the same for tasks that read the same data."""
    # An array of groups is no feature.
    unread = {*HOLDOUT_KEYS} - {"group", *config.data.entry.own}
    settings = {key: value for key, value in config.data.to_dict().items() if key not in unread}
    owner = config.task.to_dict() if config.data.task_method else None
    return json.dumps([settings, make_options(config, None).implied_label_type, owner])


def are_built_in(config: RunConfig) -> bool:
    """Returns whether the data can be read before the devices are set up, as it runs no op."""
    return all(tracing.is_built_in(task.data.entry.target) for task in config.tasks.values())


def is_lazy(source: Any) -> bool:
    return isinstance(source, Data) and indexing.was_lazy(source.fingerprint)


def find_recorded(config: RunConfig) -> dict[TaskName, RecordedData]:
    """Returns what each task has found in its data, if `run_dir` holds a run to resume."""
    folder = RunFolder(to_path(config.run_dir)) if config.run_dir else None
    with suppress(DataError):  # environment.json also has the fingerprint.
        if folder and folder.has_history:
            return {name: folder.data(name) for name in config.tasks}
    return {}


def find_warm_start_run(setting: str) -> RunFolder:
    """Returns the run that `trainer.warm_start` names, or that holds the checkpoint it names."""
    path = to_path(setting)
    return RunFolder(path.parent.parent if storage.exists(path / checkpoints.MARKER) else path)


def find_spec_of_weights(config: RunConfig, task: TaskName) -> DataSpec | None:
    """Returns the spec of the run that is resumed, or else of a warm start, if the task learns."""
    if config.tasks[task].task.build().learned_facts:
        if recorded := find_recorded(config):
            return recorded[task].spec
        if warm_start := config.trainer.settings["warm_start"]:
            with suppress(DataError):  # A checkpoint may have been copied out of its run.
                return find_warm_start_run(warm_start).data(task).spec
    return None


def _build(
    config: TaskConfig, trained: DataSpec | None, options: ReadOptions, lazy: bool | None
) -> Any:
    """`data.bad_examples=stop` checks a large set in a pass of its own, to keep its fingerprint."""
    with read_options.applying(options):
        with indexing.choose(lazy):
            source = config.data.bind(config.task).build(trained)
        if is_lazy(source) and config.data_settings.bad_examples == "stop":
            with indexing.choose(lazy=False):
                source = dataclasses.replace(source, problems=config.data.build(trained).problems)
    if not isinstance(source, Data) and options.label_type == "values":
        options.used.add("label_type")
    for name, need in _READ_SETTINGS.items():
        value = getattr(options, name)
        # A run's own settings need not apply to the other data that it is evaluated on.
        if value not in (None, "auto") and name not in options.used and not trained:
            text = format_value(list(value) if isinstance(value, tuple) else value)
            raise ConfigError(f"data.{name}={text}: this is for {need}, and the data has none.")
    return source


def _read_as_first_release(
    config: TaskConfig, trained: DataSpec | None, options: ReadOptions, recorded: RecordedData
) -> Data | None:
    """Returns the data if that release's reading of it is the one that a run has recorded."""
    if config.data_settings.holdout_method != "shuffle" or not config.data.entry.is_built_in:
        return None
    with suppress(DataError):
        source = _build(config, trained, dataclasses.replace(options, as_first_release=True), False)
        if isinstance(source, Data) and source.fingerprint == recorded.fingerprint:
            log.warning(
                "This run began under an earlier Muster, which passed over some of the data's "
                "files or fields. They stay unread for it. `muster inspect` shows today's reading."
            )
            return source
    return None


def _find_paths(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _find_paths(item)
