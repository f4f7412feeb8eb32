"""Which keys a config has, and where each gets its value when the user gives none."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from muster.contracts import ConfigError
from muster.contracts.errors import suggest
from muster.registry import entries, schema, sections, values
from muster.registry.entries import GROUPS, Entry
from muster.registry.schema import REQUIRED, Param
from muster.registry.shared import MemberSettings, RunSettings

Config = dict[str, Any]

CHOICES = (*GROUPS, "experiment")
TOP_LEVEL = schema.keyword_params(RunSettings)
MEMBER_GROUPS = ("task", "model", "data")
MEMBER_KEYS = schema.keyword_params(MemberSettings)


def takes_text(key: str) -> bool:
    """Whether the key holds a path or free text in every entry that has it."""
    group, _, name = re.sub(r"^tasks\.[^.]*\.", "", key).rpartition(".")
    if group in GROUPS:
        found = [e.params[name] for e in entries.of_kind(group).values() if name in e.params]
    else:
        found = [TOP_LEVEL[key]] if key in TOP_LEVEL else []
    return bool(found) and all(values.is_text(param.hint) for param in found)


def is_section(key: str) -> bool:
    """Whether the key holds a whole entry, such as a second optimizer, in any entry that has it."""
    group, _, name = key.rpartition(".")
    found = entries.of_kind(group).values() if group in GROUPS else ()
    return any(sections.is_section(e.params[name].hint) for e in found if name in e.params)


def flatten(config: Mapping[str, Any]) -> Config:
    """The config by dotted key. A setting that is itself a mapping stays whole."""
    flat: Config = {}
    for key, value in config.items():
        if key in GROUPS and isinstance(value, Mapping):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[key] = value
    return flat


def chosen(config: Mapping[str, Any]) -> dict[str, Entry]:
    """The entry of each group. A run's own config has no search."""
    found = {}
    for group in GROUPS if "search" in config else entries.RUN_GROUPS:
        section = config.get(group)
        if not isinstance(section, Mapping) or "name" not in section:
            options = ", ".join(entries.of_kind(group))
            hint = "\n  A preset names the entry that it extends: `defaults: [NAME, _self_]`."
            if isinstance(section, str):
                raise ConfigError(
                    f"`{group}: {section}` in a recipe chooses nothing. Write it in the defaults "
                    f"list, as `- override /{group}: {section}`."
                )
            raise ConfigError(
                f"No {group} is chosen. Add {group}=NAME, with one of: {options}."
                + (hint if section else "")
            )
        found[group] = entries.find(group, str(section["name"]))
    return found


def params(choices: Mapping[str, Entry]) -> dict[str, Param]:
    """Every setting of the chosen entries and the top level, by dotted key."""
    return TOP_LEVEL | {
        f"{group}.{name}": param
        for group, entry in choices.items()
        for name, param in entry.params.items()
    }


def missing_values(
    given: Config, typed: Collection[str], recorded: Mapping[str, Any] | None
) -> Config:
    """Values for the keys that composition left open, by dotted key.

    From weakest to strongest, a value comes from the signature, the task's `defaults`, other
    entries' `defaults`, a recorded run, YAML files, and the command line. Of a length given
    both in steps and in epochs, the weaker becomes null.

    Args:
        given: What YAML files and the command line have set.
        typed: The keys that were on the command line.
        recorded: The config of a run that is being resumed or evaluated.
    """
    choices = chosen(given)
    known = params(choices)
    flat = flatten(given)
    layers = [
        {key: param.default for key, param in known.items() if param.default is not REQUIRED},
        *(_defaults_of(entry) for entry in choices.values()),
        flatten(_same_entries(recorded or {}, choices)),
        flat,
        {key: flat[key] for key in typed if key in flat},
    ]
    merged = {key: value for layer in layers for key, value in layer.items()}
    rank = {key: index for index, layer in enumerate(layers) for key in layer}
    # A recorded key that no entry has is passed on too, for validation to refuse.
    wanted = [*known, *layers[-3]]
    missing = {key: _literal(merged[key]) for key in wanted if key in merged and key not in flat}
    for key in (key for key in flat.keys() & known.keys() if sections.is_section(known[key].hint)):
        missing[key] = sections.layered([layer[key] for layer in layers if key in layer])
    for steps, epochs in length_pairs(known).items():
        if merged.get(steps) not in (None, "auto") and merged.get(epochs) is not None:
            if rank[steps] == rank[epochs]:
                raise ConfigError(f"{steps} and {epochs} are both set. Keep one of them.")
            missing[min(steps, epochs, key=rank.__getitem__)] = None
        elif merged.get(epochs) is not None:
            missing[steps] = None
    return missing


def length_pairs(known: Mapping[str, Param]) -> dict[str, str]:
    """The keys in steps that have a twin in epochs."""
    pairs = {}
    for key, param in known.items():
        group = key.rpartition(".")[0]
        twin = f"{group}.{schema.epochs_name(param.name)}"
        if group in ("trainer", "schedule") and twin in known:
            pairs[key] = twin
    return pairs


def _defaults_of(entry: Entry) -> Config:
    """An entry's values for other keys. One that the chosen entries lack does not apply."""
    possible = [*TOP_LEVEL, *GROUPS] + [
        f"{group}.{name}"
        for group in GROUPS
        for other in entries.of_kind(group).values()
        for name in other.params
    ]
    for key in entry.defaults:
        if key not in possible:
            raise ConfigError(
                f"The {entry.kind} {entry.name!r} has a default for {key!r}, which is no key."
                f"{suggest(key, possible)}\n  See {entry.location}"
            )
    return {key: value for key, value in entry.defaults.items() if key not in GROUPS}


def _same_entries(recorded: Mapping[str, Any], choices: Mapping[str, Entry]) -> Config:
    return {
        key: value
        for key, value in recorded.items()
        if key != "tasks"
        if key not in choices or value.get("name") == choices[key].name
    }


def _literal(value: Any) -> Any:
    """Keeps OmegaConf from reading `${` in a default or a recorded value as interpolation."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return values.plain(value)
