"""Checks a composed config, converts it to a `RunConfig`, and says how to fix each mistake."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from muster.config import external
from muster.config.named_runs import find_named_runs
from muster.config.run_config import RunConfig, SweepConfig
from muster.contracts import ConfigError, FedTask
from muster.contracts.errors import suggest
from muster.contracts.external import ExternalTask
from muster.contracts.hooks import RequiresTrainer
from muster.registry import entries, keys, register, values
from muster.registry.component import Component, SettingsParser
from muster.registry.entries import Entry
from muster.registry.shared import DataSettings
from muster.runs.query import references


def validate(
    config: keys.Config,
    recorded: Mapping[str, Any] | None = None,
    *,
    needs_data: bool = True,
    resolve: Callable[[str], str] = references.resolve,
) -> tuple[RunConfig, SweepConfig]:
    """Parses every value to its declared type, and makes paths absolute.

    Args:
        config: As Hydra has composed and resolved it.
        recorded: The config of a run that is being resumed or evaluated. The files that it names
            need no longer exist, except for its data.
        needs_data: Whether that data will be read.
        resolve: Finds the folder of `best:SWEEP` or `tag:NAME`.
    """
    choices = keys.chosen_entries(config)
    flat, before = keys.flatten(config), keys.flatten(recorded or {})
    named = find_named_runs(choices, flat, before, resolve)
    flat |= {key: run.folder for key, run in named.items()}
    parser = SettingsParser(
        lambda key, value: (needs_data and key.startswith("data.")) or before.get(key) != value,
        lambda key, value: _explain_unknown_key(key, value, choices),
    )
    top = {key: value for key, value in config.items() if key not in choices}
    parser.mistakes += [
        _explain_unknown_key(str(key), top.pop(key), choices)
        for key in list(top)
        if key not in keys.TOP_LEVEL
    ]
    fields = parser.parse(keys.TOP_LEVEL_ENTRY, "", top)
    for group, entry in choices.items():
        given = {name: value for name, value in keys.select(flat, group).items() if name != "name"}
        fields[group] = Component(entry, parser.parse(entry, f"{group}.", given))
    parser.raise_mistakes()

    fields |= {key: _absolute_folder(key, fields[key]) for key in ("run_dir", "sweep_dir")}
    sweep = SweepConfig(fields.pop("search"), fields.pop("sweep_dir"))
    sweep.search.build()  # A settings object checks its fields against each other.
    run = RunConfig(**fields, named_runs=named)
    _check_combinations(run)
    return run, sweep


def _absolute_folder(key: str, folder: str | None) -> str | None:
    if folder == "":
        raise ConfigError(f"{key}=: expected a folder, or null.")
    if folder is None or "://" in folder:
        return folder
    if folder.startswith(("gs:/", "s3:/")):
        raise ConfigError(
            f"{key}={folder}: a URL has two slashes: {folder.replace(':/', '://', 1)}"
        )
    return os.path.abspath(os.path.expanduser(folder))


def _check_combinations(config: RunConfig) -> None:
    task, trainer = config.task.build(), config.trainer.build()
    flat = keys.flatten(config.to_dict())
    if isinstance(task, RequiresTrainer) and not isinstance(trainer, kind := task.trainer_kind):
        names = (e.name for e in entries.of_kind("trainer").values() if e.target is kind)
        raise ConfigError(
            f"{config.trainer}: {config.task} needs trainer={next(names, kind.__name__)}, "
            "or a subclass of it."
        )
    for key in ("trainer.epochs", "trainer.eval_batch_size", "data.holdout", "data.folds"):
        if isinstance(task, FedTask) and flat[key] is not None:
            raise ConfigError(f"{key}: {config.task} reads no data set.")
    for part in (config.model, config.data, config.optimizer, config.schedule):
        if part.task_method and not hasattr(task, part.task_method):
            raise ConfigError(f"{part}: {config.task} has none of its own. {part.entry.summary}")
    if isinstance(task, ExternalTask):
        external.check(config, trainer)
    _check_folds(config.data)
    trainer.check(flat)
    for name in trainer.chosen_callbacks:
        register.lookup("callback", name)()  # It checks its settings against each other.
    if trainer.loss_scale != "dynamic" and config.precision not in ("float16", "mixed"):
        raise ConfigError(
            f"trainer.loss_scale={trainer.loss_scale:g}: only precision=float16 scales the loss."
        )
    schedule = config.schedule.settings
    if schedule["warmup_from"] and not (schedule["warmup_steps"] or schedule["warmup_epochs"]):
        raise ConfigError(
            f"schedule.warmup_from={schedule['warmup_from']}: this needs schedule.warmup_steps "
            "or schedule.warmup_epochs."
        )


def _check_folds(source: Component) -> None:
    data = DataSettings(**source.common_settings)
    folds, fold = data.folds or 0, data.fold
    if folds and "fold" in source.entry.own:
        raise ConfigError(f"data.folds={folds}: {source} has a `fold` setting of its own.")
    if fold is not None and not folds:
        raise ConfigError(f"data.fold={fold}: this needs data.folds, such as data.folds=5.")
    if fold is not None and fold >= folds:
        raise ConfigError(f"data.fold={fold}: data.folds={folds} has the folds 0 to {folds - 1}.")
    if folds and data.holdout:
        raise ConfigError(f"data.folds={folds} replaces the holdout. Set data.holdout=null.")
    if folds and data.holdout_method == "shuffle":
        raise ConfigError(f"data.folds={folds}: this needs data.holdout_method=hash.")


def _explain_unknown_key(key: str, value: Any, choices: Mapping[str, Entry]) -> str:
    group, _, name = key.partition(".")
    if group == "experiment":
        return "A recipe's file must begin with the line `# @package _global_`."
    if group not in choices:
        while isinstance(value, Mapping) and value:
            inner, value = next(iter(value.items()))
            key = f"{key}.{inner}"
        all_keys = [*keys.CHOICES, *keys.params(choices)]
        same_name = [other for other in all_keys if other.endswith(f".{key}")]
        hint = f" Did you mean {same_name[0]}?" if same_name else suggest(key, all_keys)
        return (
            f"{key}={values.format_value(value)}: there is no such key.{hint}\n"
            f"  Groups: {', '.join(keys.CHOICES)}\n  Top-level keys: {', '.join(keys.TOP_LEVEL)}"
        )
    entry = choices[group]
    if entry.name == "per_task":
        return f"{key}: each member has its own, as in tasks.NAME.{key}."
    elsewhere = [f"{g}.{name}" for g, other in choices.items() if name in other.params]
    elsewhere += [name] if name in keys.TOP_LEVEL else []
    hint = suggest({"lr": "learning_rate"}.get(name, name), entry.params, f"{group}.")
    others = [f"{group}={e.name}" for e in entries.of_kind(group).values() if name in e.params]
    if elsewhere or others:
        hint = f" Did you mean {elsewhere[0]}?" if elsewhere else ""
    lines = [
        f"{key}={values.format_value(value)}: {entry.name} has no parameter {name!r}.{hint}",
        f"  {entry.name} accepts: {', '.join(entry.params) or 'no parameters'}",
    ]
    if others:
        lines.append(f"  For {name}, use {' or '.join(others)}.")
    return "\n".join(lines)
