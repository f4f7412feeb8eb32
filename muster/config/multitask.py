"""Composes the `tasks` section of a multitask run. Each subtask is composed like a single run."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from muster.config import overrides
from muster.config.named_runs import NamedRun
from muster.config.run_config import RunConfig, TaskConfig, TaskName
from muster.contracts import ConfigError, FedTask, TaskGroup
from muster.contracts.errors import suggest
from muster.contracts.external import ExternalTask
from muster.contracts.hooks import RequiresTrainer
from muster.registry import values
from muster.registry.keys import SUBTASK_GROUPS, SUBTASK_KEYS
from muster.registry.shared import DataSettings

_SUBTASK_OVERRIDE = re.compile(r"\+*tasks\.([^.=]*)\.?(.*)", re.DOTALL)

Compose = Callable[[Sequence[str], Mapping[str, Any] | None], RunConfig]
"""Composes a single task's config from overrides, on top of a recorded config if there is one."""


def is_subtask_override(line: str) -> bool:
    """Returns whether `line` sets `tasks.*`. Hydra never sees these, as its groups do not nest."""
    return bool(_SUBTASK_OVERRIDE.fullmatch(line))


def add_subtasks(
    config: RunConfig,
    yaml_section: Any,
    lines: Sequence[str],
    recorded: Mapping[str, Any] | None,
    compose: Compose,
) -> RunConfig:
    """Returns a validated config with a validated `tasks` section, if its task is a `TaskGroup`.

    The section is composed from the one in the YAML files and the `tasks.*` overrides among
    `lines`, on top of `recorded`, the config of a run that is being resumed or evaluated.
    """
    group = config.task.build()
    lines = [*_to_overrides("tasks", yaml_section or {}), *filter(is_subtask_override, lines)]
    if not isinstance(group, TaskGroup):
        if lines:
            raise ConfigError(f"{lines[0]}: only task=multitask has tasks of its own.")
        if config.trainer.name in ("interleaved", "joint"):
            raise ConfigError(f"{config.trainer} is for task=multitask.")
        return config
    folds = {key: config.data.settings[key] for key in ("folds", "fold")}  # They apply to all.
    for component, defaults in ((config.model, {}), (config.data, vars(DataSettings()) | folds)):
        if component.to_dict() != {"name": "per_task", **defaults}:
            section = component.entry.kind
            raise ConfigError(
                f"{section}: each member has its own, as in tasks.{group.members[0]}.{section}."
            )
    lines_by_task: dict[str, list[str]] = {name: [] for name in group.members}
    for line in lines:
        name = _SUBTASK_OVERRIDE.sub(r"\1", line)
        if name not in lines_by_task:
            raise ConfigError(
                f"{line}: {name!r} is not in task.members={values.format_value(group.members)}."
                f"{suggest(name, lines_by_task)}"
            )
        lines_by_task[name].append(_SUBTASK_OVERRIDE.sub(r"\2", line))
    shared = [f"data.{key}={values.format_value(value)}" for key, value in folds.items()]
    if not (folds["folds"] or (recorded and recorded["data"].get("folds"))):
        shared = []  # A member's source may have settings of its own by these names.
    sections: dict[TaskName, TaskConfig] = {}
    named = dict(config.named_runs)
    earlier = (recorded or {}).get("tasks", {})
    for name, task_lines in lines_by_task.items():
        try:
            sections[name], own_runs = _compose_subtask(
                group, name, [*shared, *task_lines], earlier.get(name), compose
            )
        except ConfigError as error:
            raise ConfigError(f"in tasks.{name}: {error}") from None
        if any(getattr(sections[name].data_settings, key) != x for key, x in folds.items()):
            raise ConfigError(
                f"tasks.{name}: set data.folds and data.fold for all members together."
            )
        named |= {f"tasks.{name}.{key}": run for key, run in own_runs.items()}
    return dataclasses.replace(config, members=sections, named_runs=named)


def _to_overrides(key: str, value: Any) -> Iterator[str]:
    depth = key.count(".")
    if not isinstance(value, Mapping) or depth >= 3:
        yield f"{key.removesuffix('.name') if depth == 3 else key}={overrides.quote_value(value)}"
    else:
        for name, item in value.items():
            yield from _to_overrides(f"{key}.{name}", item)


def _compose_subtask(
    group: TaskGroup,
    name: str,
    lines: Sequence[str],
    recorded: Mapping[str, Any] | None,
    compose: Compose,
) -> tuple[TaskConfig, Mapping[str, NamedRun]]:
    section = {key: (recorded or {}).get(key, param.default) for key, param in SUBTASK_KEYS.items()}
    chosen, settings = {}, []
    for line in lines:
        key = line.partition("=")[0]
        if key in SUBTASK_KEYS:
            try:
                value = overrides.parse_override(line).value()
                section[key] = values.parse(SUBTASK_KEYS[key].hint, value)
            except ValueError as error:
                raise ConfigError(f"{line}: {error}") from None
        elif key in SUBTASK_GROUPS:
            chosen[key] = line
        elif key.partition(".")[0] in SUBTASK_GROUPS:
            settings.append(line)
        else:
            known = [*SUBTASK_GROUPS, *SUBTASK_KEYS]
            raise ConfigError(f"{line}: a member has only {', '.join(known)}.{suggest(key, known)}")
    if recorded is None:
        task = chosen.setdefault("task", f"task={name}").partition("=")[2]
        chosen = {k: f"{k}={v}" for k, v in group.choices(task).items()} | chosen
    else:
        recorded = {key: recorded[key] for key in SUBTASK_GROUPS}
    composed = compose([*chosen.values(), *settings], recorded)
    if composed.members:
        raise ConfigError("a group of tasks cannot be a member of another.")
    if isinstance(composed.task.build(), FedTask | RequiresTrainer | ExternalTask):
        raise ConfigError(f"{composed.task} needs a trainer to itself.")
    return dataclasses.replace(composed.tasks[None], **section), composed.named_runs
