"""The keys of a config, and the precedence of the sources of their default values."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from muster.contracts import ConfigError
from muster.contracts.errors import suggest
from muster.registry import entries, layers, parts, schema, values
from muster.registry.entries import GROUPS, Entry
from muster.registry.schema import Param
from muster.registry.shared import RunSettings, SubtaskSettings

Config = dict[str, Any]

CHOICES = (*GROUPS, "experiment")
TOP_LEVEL = schema.keyword_params(RunSettings)
SUBTASK_GROUPS = ("task", "model", "data")
SUBTASK_KEYS = schema.keyword_params(SubtaskSettings)
TOP_LEVEL_ENTRY = Entry("", "the run", RunSettings, TOP_LEVEL, TOP_LEVEL, {})
_SUBTASK = r"^tasks\.[^.]*\."


def takes_text(key: str) -> bool:
    """Returns whether the key holds a path or free text in every entry that has it."""
    group, _, rest = re.sub(_SUBTASK, "", key).partition(".")
    candidates = entries.of_kind(group).values() if group in GROUPS else ()
    hints = [TOP_LEVEL[key].hint] if key in TOP_LEVEL else list(_find_hints(candidates, rest))
    return bool(hints) and all(map(values.is_text, hints))


def _find_hints(candidates: Iterable[Entry], key: str) -> Iterator[Any]:
    """Yields the annotation of a setting, which may be nested, in each entry that has it."""
    name, _, rest = key.partition(".")
    hints = [entry.params[name].hint for entry in candidates if name in entry.params]
    if not rest:
        yield from hints
        return
    for kind in {choice.kind for choice in map(parts.find_choice, hints) if choice}:
        item, _, setting = rest.partition(".")
        if setting and (entry := entries.find_part(kind, item)):
            yield from _find_hints([entry], setting)
        else:
            yield from _find_hints(entries.of_kind(kind).values(), rest)


def is_nested(key: str, choices: Mapping[str, Entry] | None = None) -> bool:
    """Returns whether the key is, or is below, a part's choice or a dotted setting.

    That is in the `choices`, or else in any entry.
    """
    group, name, *_ = f"{key}.".split(".")
    if group not in GROUPS:
        return False
    candidates = [choices[group]] if choices else entries.of_kind(group).values()
    return any(entry.params[name].has_nested_keys for entry in candidates if name in entry.params)


def flatten(config: Mapping[str, Any]) -> Config:
    """Returns the config by dotted key. A setting whose value is a mapping stays whole."""
    flat: Config = {}
    for key, value in config.items():
        if key in GROUPS and isinstance(value, Mapping):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[key] = value
    return flat


def chosen_entries(config: Mapping[str, Any]) -> dict[str, Entry]:
    """Returns the chosen entry of each group. A recorded run's config has no `search` group."""
    for key in config:
        if str(key).partition(".")[0] in GROUPS and "." in str(key):
            group, _, rest = key.partition(".")
            raise ConfigError(f"{key}: in YAML, write `{rest}:` indented below `{group}:`.")
    choices: dict[str, Entry] = {}
    groups = GROUPS if "search" in config else entries.RUN_GROUPS
    for group in groups:
        section = config.get(group)
        if isinstance(section, str):
            raise ConfigError(
                f"`{group}: {section}` in a recipe chooses nothing. Write it in the defaults "
                f"list, as `- override /{group}: {section}`."
            )
        if not isinstance(section, Mapping) or "name" not in section:
            options = ", ".join(entries.of_kind(group))
            hint = "\n  A preset names the entry that it extends: `defaults: [NAME, _self_]`."
            raise ConfigError(
                f"No {group} is chosen. Add {group}=NAME, with one of: {options}."
                + (hint if section else "")
                + "".join(f"\n  {e.name} {text}" for e in choices.values() for text in e.warnings)
            )
        choices[group] = entries.find(group, str(section["name"]))
    return choices


def params(choices: Mapping[str, Entry]) -> dict[str, Param]:
    """Returns every setting of the chosen entries and of the top level, by dotted key."""
    return TOP_LEVEL | {
        f"{group}.{name}": param
        for group, entry in choices.items()
        for name, param in entry.params.items()
    }


def complete(
    composed: Config,
    overridden: Collection[str] = (),
    nested: Mapping[str, Any] | None = None,
    recorded: Mapping[str, Any] | None = None,
    resolve: layers.Convert = lambda value: value,
) -> Iterator[tuple[str, Config]]:
    """Yields the values of all keys of the top level (as ""), and then those of each group.

    In rising precedence, a value comes from the signature, the task's `defaults`, other entries'
    `defaults`, a recorded run, YAML files, and the command line. If a length is set both in steps
    and in epochs, the one with lower precedence becomes null. A value such as a hub model's name
    may stand for others, which rank just below it. A task with `expand_settings` replaces the last
    three layers by its own.

    Args:
        composed: The values that YAML files and the command line have set.
        overridden: The keys among them that were on the command line.
        nested: The command line's other values, for the keys of `is_nested`.
        recorded: The config of a run that is being resumed or evaluated.
        resolve: Gives the value of an interpolation.
    """
    choices, flat = chosen_entries(composed), flatten(composed)
    known = params(choices)
    defaults = [
        {k: v for k, v in _entry_defaults(entry).items() if k in known or is_nested(k, choices)}
        for entry in choices.values()
    ]
    from_run = flatten(_recorded_defaults(recorded or {}, choices))
    given = [
        {key: value for key, value in flat.items() if key not in overridden},
        {key: flat[key] for key in overridden if key in flat} | dict(nested or {}),
    ]
    stack = [{k: _escape_interpolation(v) for k, v in x.items()} for x in (*defaults, from_run)]
    if expand := getattr(choices["task"].target, "expand_settings", None):
        resolved = (resolve_task_settings(layer, resolve) for layer in given)
        expanded = expand(stack.pop(), *resolved, chosen_groups={*overridden} & {*GROUPS})
        stack, given = stack + expanded, []
    imply: Any = getattr(choices["model"].target, "imply_settings", lambda _: {})
    for layer in given:
        stack += [{key: x for key, x in imply(layer).items() if key in known}, layer]
    top = [{k: v for k, v in x.items() if str(k).partition(".")[0] not in GROUPS} for x in stack]
    yield "", layers.merge(TOP_LEVEL_ENTRY, "", top, _escape_interpolation)
    for group, entry in choices.items():
        own = [select(layer, group) for layer in stack]
        merged = layers.merge(entry, f"{group}.", own, _escape_interpolation, resolve)
        yield group, merged | {"name": entry.name}


def resolve_task_settings(flat: Config, resolve: layers.Convert) -> Config:
    """Resolves the interpolations in the task's settings, at any depth."""

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: convert(item) for name, item in value.items()}
        return list(map(convert, value)) if isinstance(value, list) else resolve(value)

    return {k: convert(v) if str(k).startswith("task.") else v for k, v in flat.items()}


def walk_params(entry: Entry, prefix: str, flat: Mapping[str, Any]) -> Iterator[tuple[str, Param]]:
    """Yields the entry's settings by key, each followed by those of the parts that it chooses."""
    for name, param in entry.params.items():
        yield (key := prefix + name), param
        if choice := parts.find_choice(param.hint):
            value = flat.get(key, param.default)
            value = value.get("name") if isinstance(value, Mapping) else value
            for item in parts.list_names(value):
                if part := entries.find_part(choice.kind, item):
                    yield from walk_params(part, parts.key_prefix(key, value, item), flat)


def select(flat: Mapping[str, Any], group: str) -> Config:
    """Returns the keys of a group, without the group's name."""
    start = f"{group}."
    return {k.removeprefix(start): v for k, v in flat.items() if str(k).startswith(start)}


def _entry_defaults(entry: Entry) -> Config:
    """Returns an entry's defaults for other keys. Those that no chosen entry has are unused."""
    others = (other for group in GROUPS for other in entries.of_kind(group).values())
    all_keys = [*TOP_LEVEL, *GROUPS, *(f"{e.kind}.{name}" for e in others for name in e.params)]
    for key in entry.defaults:
        if key not in all_keys and not is_nested(key):
            raise ConfigError(
                f"The {entry.kind} {entry.name!r} has a default for {key!r}, an unknown key."
                f"{suggest(key, all_keys)}\n  See {entry.location}"
            )
    return {key: value for key, value in entry.defaults.items() if key not in GROUPS}


def _recorded_defaults(recorded: Mapping[str, Any], choices: Mapping[str, Entry]) -> Config:
    """Returns the recorded config, without the groups in which another entry is now chosen."""
    return {
        key: value
        for key, value in recorded.items()
        if key != "tasks"
        if key not in choices or value.get("name") == choices[key].name
    }


def _escape_interpolation(value: Any) -> Any:
    """Keeps OmegaConf from reading `${` in a default or a recorded value as interpolation."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return values.to_plain(value)
