"""What may change when a run is resumed, and what it keeps from its first launch."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, get_args

from muster.config.run_config import RunConfig
from muster.contracts import ConfigError, DataError
from muster.contracts.buckets import PathOrUrl
from muster.data.splits import Subset
from muster.engine.experiment import Experiment
from muster.engine.task_bundle import TaskBundle
from muster.registry import entries, keys, layers, values
from muster.registry.component import Component

# None of these changes what a step computes, beyond rounding.
MAY_CHANGE = (
    "run_dir",
    "threads",
    "mlflow",
    "data.bad_examples",
    "strategy.*",
    "trainer.steps",
    "trainer.epochs",
    "trainer.step_limits",
    "schedule.total_steps",
    "schedule.total_epochs",
    "trainer.steps_per_loop",
    "trainer.input_workers",
    "trainer.eval_batch_size",
    "trainer.checkpoint_every",
    "trainer.keep_checkpoints",
    "trainer.log_*",
    "trainer.picture*",
    "trainer.profile",
)
# The first launch works these out, so no default can stand in for them.
_RESOLVED = ("threads", "schedule.total_steps", "schedule.total_epochs")

log = logging.getLogger("muster")


class ChangedDataError(DataError):
    """The data is not what a run or a sweep began with."""


def diff_configs(
    config: Mapping[str, Any], recorded: Mapping[str, Any], allowed: tuple[str, ...]
) -> list[str]:
    """Returns a line for each changed key that is neither `allowed` nor a path to the data."""
    new, old = _comparable(config), _comparable(recorded)
    params = keys.params(keys.chosen_entries(config))
    swapped = [g for g in entries.RUN_GROUPS if new[f"{g}.name"] != old[f"{g}.name"]]
    lines = []
    allowed += getattr(keys.chosen_entries(config)["task"].target, "movable_keys", ())
    leaves = tuple(f"{key}." for key, param in params.items() if param.is_dotted)
    unset = dict.fromkeys((key for key in new | old if key.startswith(leaves)), "its default")
    new, old = unset | new, unset | old
    for key, value in new.items():
        group, _, name = key.partition(".")
        if any(fnmatchcase(key, pattern) for pattern in allowed):
            continue
        is_data_path = group == "data" and key in params and _is_path(name, params[key].hint)
        if name != "name" and (group in swapped or is_data_path):
            continue
        # A nested key that only one side has belongs to a choice that differs.
        if value != (before := old.get(key, value)):
            key = group if name == "name" else key
            lines.append(f"  {key}: {values.format_value(before)} -> {values.format_value(value)}")
    shared = {key: value for key, value in config.items() if key != "tasks"}
    for name, member in config.get("tasks", {}).items():
        if before := recorded.get("tasks", {}).get(name):
            changes = diff_configs(shared | member, shared | before, allowed)
            lines += [f"  tasks.{name}.{line.lstrip()}" for line in changes]
    return lines


def _comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config by dotted key, without the callbacks that cannot change the weights.

    A key that is newer than the run counts as recorded with its default.
    """
    flat = {key: value for key, value in keys.flatten(config).items() if key != "tasks"}
    for name, param in (keys.TOP_LEVEL | keys.SUBTASK_KEYS).items():
        flat.setdefault(name, param.default)
    for group in entries.RUN_GROUPS:
        if entry := entries.find_part(group, config[group]["name"]):
            merged = layers.merge(entry, f"{group}.", [config[group]])
            flat |= {f"{group}.{name}": value for name, value in merged.items()}
    if isinstance(names := flat.get("trainer.callbacks"), list):
        found = {name: entries.find_part("callback", str(name)) for name in names}
        free = [
            n for n, x in found.items() if x and not getattr(x.target, "affects_training", True)
        ]
        starts = tuple(f"trainer.callbacks.{name}." for name in free)
        flat = {key: value for key, value in flat.items() if not key.startswith(starts)}
        flat["trainer.callbacks"] = [name for name in names if name not in free]
    return flat


def _is_path(name: str, hint: Any) -> bool:
    return name == "path" or any(x in (Path, PathOrUrl) for x in (hint, *get_args(hint)))


def merge_recorded(config: RunConfig, recorded: Mapping[str, Any], run_dir: str) -> RunConfig:
    """Gives each `auto` its value from the first launch, and refuses changes that matter."""
    present = keys.flatten(recorded)
    if missing := [key for key in _RESOLVED if key not in present]:
        raise DataError(
            f"{run_dir}/config.yaml has no {missing[0]}: it was cut short or edited, so the run "
            f"cannot be resumed. Restore it, or start a new run with trainer.warm_start={run_dir}"
        )
    if (present.get("trainer.steps") == 0) != (config.trainer.settings["steps"] == 0):
        raise ConfigError(
            f"{run_dir}: a run with trainer.steps=0 cannot begin to train, nor the reverse. "
            f"Choose another run_dir, and add trainer.warm_start={run_dir} to keep its weights."
        )
    if config.threads == "auto":
        config = replace(config, threads=recorded["threads"])
    elif config.threads != recorded["threads"]:
        log.warning("With other threads, the weights will differ by rounding from an unbroken run.")
    length = {key: recorded["schedule"][key] for key in ("total_steps", "total_epochs")}
    config = _fill_auto(config, recorded["trainer"].get("eval_every"), length)
    config = keep_holdout_method(config, recorded)
    if lines := diff_configs(config.to_dict(), recorded, MAY_CHANGE):
        raise ConfigError(
            f"{run_dir} holds a run with other settings:\n" + "\n".join(lines) + "\n"
            f"  Choose another run_dir. To start from its weights, add trainer.warm_start={run_dir}"
        )
    return config


def keep_holdout_method(config: RunConfig, recorded: Mapping[str, Any]) -> RunConfig:
    """Gives `data.holdout_method=auto` the method of a recorded config."""

    def keep(data: Component, section: Mapping[str, Any]) -> Component:
        method = section.get("data", {}).get("holdout_method", "auto")
        is_open = data.settings["holdout_method"] == "auto"
        return data.replace(holdout_method=method) if is_open else data

    earlier = recorded.get("tasks", {})
    members = {
        k: replace(v, data=keep(v.data, earlier.get(k, {})))
        for k, v in (config.members or {}).items()
    }
    return replace(config, data=keep(config.data, recorded), members=members or None)


def eval_interval(setting: int | str, steps: int) -> int:
    """Returns the value of `trainer.eval_every` in a run of this length."""
    return math.ceil(steps / 5) if setting == "auto" else int(setting)


def resolve_auto(experiment: Experiment, threads: int) -> Experiment:
    """Replaces each `auto` that a resume must keep with its value, as config.yaml records it."""
    config, steps = replace(experiment.config, threads=threads), max(experiment.steps, 1)
    config = _fill_auto(config, eval_interval("auto", steps), {"total_steps": steps})
    return replace(experiment, config=config)


def _fill_auto(config: RunConfig, eval_every: int, length: Mapping[str, Any]) -> RunConfig:
    if config.trainer.settings.get("eval_every") == "auto":
        config = replace(config, trainer=config.trainer.replace(eval_every=eval_every))
    if config.schedule.settings["total_steps"] == "auto":
        config = replace(config, schedule=config.schedule.replace(**length))
    return config


def summarise_data(experiment: Experiment) -> dict[str, Any]:
    """Returns what environment.json records of the data."""
    fingerprint, tasks = experiment.first_task.data.fingerprint, experiment.tasks.values()
    if len(tasks) > 1:  # It also covers which examples are scored, so that unlike runs rank apart.
        trainer = experiment.trainer
        parts: list[Any] = [
            (b.name, b.data.fingerprint, b.config.data_settings.holdout_seed, b.sizes(trainer))
            for b in tasks
        ]
        if experiment.is_fold:  # The folds share a fingerprint, and `holdout` tells them apart.
            parts = [(b.name, b.data.fingerprint, b.config.eval_batches) for b in tasks]
        fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()
    holdouts = filter(None, map(_describe_holdout, tasks))
    return {
        "fingerprint": fingerprint,
        "holdout": ", ".join(holdouts) or None,
        "examples": experiment.sizes,
        "classes": experiment.classes,
        "input_shape": [side for bundle in tasks for side in bundle.spec.input_shape],
    }


def _describe_holdout(bundle: TaskBundle) -> str | None:
    """A group's table or a path can change a hashed holdout, and not the data's fingerprint."""
    held, group = bundle.splits["validation"], bundle.holdout.group
    if bundle.holdout.method == "shuffle" or not bundle.splitter.holds_out(bundle.holdout):
        return None
    indices = held.indices.astype("<i8").tobytes() if isinstance(held, Subset) else b""
    digest = hashlib.sha256(indices).hexdigest()[:8]
    return f"{bundle.prefix}hash{f' of {group}' if group else ''} ({digest})"


def check_data(experiment: Experiment, recorded: Mapping[str, Any], owner: str) -> None:
    """Refuses data that differs from an earlier result of `summarise_data`."""
    now = summarise_data(experiment)
    lines = [
        f"  {key}: {recorded.get(key)} -> {now[key]}"
        for key in now
        if now[key] != recorded.get(key)
    ]
    if lines:
        raise ChangedDataError(
            f"The data's images, labels or splits differ from {owner}:\n" + "\n".join(lines)
        )
