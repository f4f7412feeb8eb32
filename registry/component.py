"""A registered entry with validated settings, at any depth."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from muster.contracts import ConfigError
from muster.contracts.errors import suggest, truncate_list
from muster.registry import entries, layers, parts, schema, values
from muster.registry.entries import Entry
from muster.registry.parts import Part
from muster.registry.schema import Param

log = logging.getLogger("muster")


class _Leaves(dict[str, Any]):
    """The value of a dotted setting: its leaves, by their keys below it."""


@dataclass(frozen=True)
class Component:
    """An entry with a validated value, in its annotated type, for each of its settings."""

    entry: Entry
    settings: Mapping[str, Any]

    @classmethod
    def from_dict(cls, kind: str, section: Mapping[str, Any], prefix: str = "") -> Component:
        """Builds a component from its `name` and any of its settings, as `to_dict` returns them.

        It does not look at the file system. `prefix` comes before its keys in a message.
        """
        if "name" not in section:
            raise ConfigError(f"it needs the name of an entry, from `muster list {kind}`.")
        entry = entries.find(kind, str(section["name"]))
        given = {key: value for key, value in section.items() if key != "name"}
        parser = SettingsParser(lambda key, value: False)
        settings = parser.parse(entry, prefix, layers.merge(entry, prefix, [given]))
        parser.raise_mistakes()
        return cls(entry, settings)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **flatten_settings(self.settings)}

    def __str__(self) -> str:
        return f"{self.entry.kind}={self.name}"

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def common_settings(self) -> dict[str, Any]:
        """The settings that the entry has from its group, and not from its signature."""
        return {name: value for name, value in self.settings.items() if name not in self.entry.own}

    def replace(self, **settings: Any) -> Component:
        return Component(self.entry, {**self.settings, **settings})

    @property
    def task_method(self) -> str | None:
        """For a placeholder, the name of the task's method that stands in for it."""
        return getattr(self.entry.target, "task_method", None)

    def bind(self, task: Component) -> Component:
        """Returns a placeholder with the task's method as its target, and any other as it is."""
        if self.task_method is None:
            return self
        method = getattr(task.build(), self.task_method)
        return Component(dataclasses.replace(self.entry, target=method), self.settings)

    def build(self, *supplied: Any) -> Any:
        """Calls the entry with its settings, and as many of the engine's arguments as it takes."""
        target = self.entry.target
        keywords = {param.argument: self.settings[name] for name, param in self.entry.own.items()}
        return target(*supplied[: len(schema.positional_params(target))], **copy.deepcopy(keywords))


def make_part(name: str, entry: Entry, settings: Mapping[str, Any]) -> Part:
    part = Part(name)
    part.target, part.settings, part.options = entry.target, settings, entry.options
    part.common = {key: value for key, value in settings.items() if key not in entry.own}
    # A caller may pass the others itself, by position.
    part.arguments = {
        param.argument: settings[key]
        for key, param in entry.own.items()
        if key in settings
        if parts.find_choice(param.hint) or settings[key] != param.default
    }
    return part


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns plain values, with each chosen part's settings after its name."""
    flat = {}
    for key, value in settings.items():
        flat[key] = values.to_plain(value)
        if isinstance(value, _Leaves):
            flat |= {key: {}} | {f"{key}.{leaf}": x for leaf, x in sorted(flat[key].items())}
        for part in parts.list_names(value):
            if isinstance(part, Part):
                start = parts.key_prefix(key, value, part)
                flat |= {start + k: v for k, v in flatten_settings(part.settings).items()}
    return flat


@dataclass
class SettingsParser:
    """Converts merged values to their declared types, and collects all mistakes.

    Attributes:
        is_external: Whether the checks of a key and its value may read the file system.
        explain: Returns a better message for an unknown key of a group's entry.
    """

    is_external: Callable[[str, Any], bool]
    explain: Callable[[str, Any], str] | None = None
    mistakes: list[str] = field(default_factory=list)

    def raise_mistakes(self) -> None:
        if self.mistakes:
            raise ConfigError("\n".join(self.mistakes))

    def parse(self, entry: Entry, prefix: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the entry's settings. `given` is the result of `layers.merge`."""
        for warning in entry.warnings:
            _warn_once(entry, warning)
        in_epochs = [s for s, epochs in entry.lengths.items() if given.get(epochs) is not None]
        settings: dict[str, Any] = dict.fromkeys(entry.params)
        for name, param in entry.params.items():
            if name not in given:
                self.mistakes.append(f"{prefix}{name} is required: {values.describe(param.hint)}.")
            elif name not in in_epochs:
                try:
                    settings[name] = self._parse_value(param, prefix, given)
                except ValueError as error:
                    value = values.format_value(given[name])
                    self.mistakes.append(f"{prefix}{name}={value}: {error}")
        for key, value in given.items():
            param_or_none = entry.params.get(str(key).partition(".")[0])
            is_nested = param_or_none and param_or_none.has_nested_keys
            if key not in entry.params and not is_nested:
                self.mistakes.append(self._explain_unknown(entry, prefix, str(key), value))
        return settings

    def _parse_value(self, param: Param, prefix: str, given: Mapping[str, Any]) -> Any:
        key, choice = param.name, parts.find_choice(param.hint)
        external = self.is_external(prefix + key, given[key])
        if choice and choice.as_mapping and given[key] is not None:
            section = given[key] if isinstance(given[key], Mapping) else {"name": given[key]}
            values.parse(param.hint, {"name": str(section["name"])})
            entry = entries.find(choice.kind, section["name"])
            rest = {name: value for name, value in section.items() if name != "name"}
            settings = self.parse(entry, f"{prefix}{key}.", rest)
            return {"name": entry.name, **flatten_settings(settings)}
        value = values.parse(param.hint, given[key], external=external)
        if param.is_dotted:
            start = f"{key}."
            leaves = {k.removeprefix(start): v for k, v in given.items() if k.startswith(start)}
            return _Leaves(value | leaves)
        if not choice:
            return value
        unclaimed = {k: v for k, v in given.items() if str(k).startswith(f"{key}.")}
        chosen = {}
        for name in dict.fromkeys(parts.list_names(value)):
            if found := entries.find_part(choice.kind, name):
                start = parts.key_prefix(key, value, name)
                keys = [k for k in unclaimed if k.startswith(start)]
                own = {k.removeprefix(start): unclaimed.pop(k) for k in keys}
                chosen[name] = make_part(name, found, self.parse(found, prefix + start, own))
        for nested, item in unclaimed.items():
            reason = _explain_unchosen(prefix + key, value, nested.removeprefix(f"{key}."), chosen)
            self.mistakes.append(f"{prefix}{nested}={values.format_value(item)}: {reason}")
        if isinstance(value, list | tuple):
            return type(value)(chosen.get(name, name) for name in value)
        return chosen.get(value, value)

    def _explain_unknown(self, entry: Entry, prefix: str, name: str, value: Any) -> str:
        start = f"{prefix}{name}={values.format_value(value)}"
        if reason := entry.fixed.get(name):
            return f"{start}: this parameter of {entry.name} cannot be a setting: {reason}."
        if self.explain and prefix == f"{entry.kind}.":
            return self.explain(prefix + name, value)
        return (
            f"{start}: {entry.name} has no parameter {name!r}.{suggest(name, entry.params, prefix)}"
            f"\n  {entry.name} accepts: {', '.join(entry.params) or 'no parameters'}"
        )


def _explain_unchosen(key: str, value: Any, setting: str, chosen: Mapping[str, Part]) -> str:
    """Says why a nested key belongs to none of the chosen components."""
    current = f"{key}={values.format_value(value)}"
    if not isinstance(value, list | tuple):
        return f"{current} has no settings. Choose a registered component with {key}=NAME."
    known = [f"{name}.{own}" for name, part in chosen.items() for own in part.settings]
    same = [other for other in known if other.endswith(f".{setting}")]
    hint = f" Did you mean {key}.{same[0]}?" if same else suggest(setting, known, f"{key}.")
    name = setting.partition(".")[0]
    return (
        f"{current} has no {name!r} with such a setting.{hint}\n"
        f"  The list's settings: {truncate_list(known, 12) or 'none'}"
    )


def _warn_once(entry: Entry, warning: str) -> None:
    _log_warning(id(entry.target), f"The {entry.kind} {entry.name!r} {warning}")


@cache
def _log_warning(_target: int, message: str) -> None:
    log.warning("%s", message)
