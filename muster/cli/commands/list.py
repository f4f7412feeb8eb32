"""`muster list`: prints the config groups, their options, and each option's settings."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.types import RunMode

from muster.cli import arguments, console
from muster.config import loader, overrides
from muster.config.compose import Composer
from muster.config.yaml_files import read_config_text
from muster.contracts import ConfigError
from muster.contracts.errors import suggest, truncate_list
from muster.registry import entries, keys, parts, values
from muster.registry.schema import REQUIRED, Param


def command(argv: list[str]) -> int:
    parser = arguments.Parser(
        "list", "Shows the groups, a group's entries, or an entry's settings."
    )
    parser.add_argument("group", nargs="?")
    parser.add_argument("entry", nargs="?")
    parser.add_config_sources()
    flags = parser.read(argv)
    composer = arguments.make_composer(flags)
    kinds = (*keys.CHOICES, *entries.PARTS)
    if flags.group is None:
        print_groups(composer)
        console.say("\nTop-level keys:")
        _print_settings(keys.TOP_LEVEL, "")
    elif catalogue := _find_catalogues().get(flags.group):
        console.table(catalogue.list_experiments(flags.entry))
    elif flags.group not in kinds:
        raise ConfigError(
            f"There is no group {flags.group!r}.{suggest(flags.group, kinds)}\n"
            f"  Groups: {', '.join(kinds)}"
        )
    elif flags.entry is None:
        console.table(list(_list_options(composer, flags.group).items()) or [("none yet", "")])
    else:
        _print_entry(composer, flags.group, flags.entry)
    return 0


def print_groups(composer: Composer) -> None:
    console.say("Groups, chosen as GROUP=NAME. For an entry's settings: muster list GROUP NAME")
    console.table([(kind, ", ".join(_list_options(composer, kind))) for kind in keys.CHOICES])
    console.say("\nParts, which the settings of those entries choose by name:")
    names = {kind: sorted(_list_options(composer, kind), key=len) for kind in entries.PARTS}
    console.table([(kind, truncate_list(x, 10) or "none yet") for kind, x in names.items()])
    for name in _find_catalogues():
        _print_experiments(name)


def _find_catalogues() -> dict[str, Any]:
    """Returns the tasks that run another framework's experiments."""
    tasks = entries.of_kind("task").items()
    return {name: x.target for name, x in tasks if hasattr(x.target, "list_experiments")}


def _print_experiments(task: str) -> None:
    console.say(f"\nExperiments of task={task}. For one's keys: muster list {task} NAME")
    console.table(_find_catalogues()[task].list_experiments(None))


def _list_options(composer: Composer, kind: str) -> dict[str, str]:
    registered = entries.of_kind(kind) if kind != "experiment" else {}
    presets = {name: _first_comment(path) for name, path in composer.presets(kind).items()}
    return {name: entry.summary for name, entry in registered.items()} | presets


def _first_comment(path: Path) -> str:
    lines = read_config_text(path).splitlines()
    comments = (line[1:].strip() for line in lines if line[:1] == "#" and "@package" not in line)
    return next(comments, "A preset.")


def _print_entry(composer: Composer, kind: str, name: str) -> None:
    options = _list_options(composer, kind)
    if name not in options:
        raise ConfigError(
            f"There is no {kind} {name!r}.{suggest(name, options)}\n  Choices: {', '.join(options)}"
        )
    if path := composer.presets(kind).get(name):
        console.say(f"{kind}={name}, defined in {path}\n\n{read_config_text(path)}")
        if kind in entries.GROUPS:
            _print_inherited(composer, kind, name)
        return
    entry = entries.find(kind, name)
    key = kind if kind in entries.GROUPS else _find_key(kind, name)
    console.say(f"{kind}={name}: {entry.summary}\nDefined in {entry.location}\n")
    _print_settings(entry.params, f"{key}.")
    if entry.defaults:
        chosen = (f"{key}={values.format_value(value)}" for key, value in entry.defaults.items())
        console.say(f"\nIt also sets: {' '.join(chosen)}")
    if kind == "task" and name in _find_catalogues():
        _print_experiments(name)


def _print_inherited(composer: Composer, group: str, preset: str) -> None:
    """Prints all settings of the entry that a preset extends, with the preset's values."""
    config = composer.load([overrides.parse_override(f"{group}={preset}")], RunMode.RUN)
    plain = loader.to_plain_dict(config, resolve=False)
    entry, flat = keys.chosen_entries(plain)[group], keys.flatten(plain)
    console.say(f"It extends {group}={entry.name}, and so has these settings:")
    params = keys.walk_params(entry, f"{group}.", flat)
    _print_settings({k: replace(p, default=flat.get(k, p.default)) for k, p in params}, "")


def _find_key(kind: str, name: str) -> str:
    """Returns the key below which a part's settings usually go, such as `task.loss`."""
    keys_by_use: Counter[str] = Counter()
    for group in entries.GROUPS:
        for param in (
            p for entry in entries.of_kind(group).values() for p in entry.params.values()
        ):
            if (choice := parts.find_choice(param.hint)) and choice.kind == kind:
                in_list = parts.takes_only_lists(param.hint)
                keys_by_use[f"{group}.{param.name}" + (f".{name}" if in_list else "")] += 1
    return max(keys_by_use, key=keys_by_use.__getitem__, default="format")


def _print_settings(params: Mapping[str, Param], prefix: str) -> None:
    width, indent = min(console.console().width, 100), " " * 6
    for name, param in params.items():
        required = param.default is REQUIRED
        default = " (required)" if required else f"={values.format_value(param.default)}"
        console.say(f"  {prefix}{name}{default}", "bold")
        text = f"{param.description} Takes {values.describe(param.hint)}.".strip()
        console.say(textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent))
