"""An experiment's config, as the changes to its defaults. Each change is checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from muster import ConfigError, suggest, truncate_list
from muster.tasks.garden.settings.schema import Schema

PREFIX = "task.params."


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves by dotted key. An empty section is a leaf."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat |= flatten(value, f"{key}.") if value and isinstance(value, Mapping) else {key: value}
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def is_below(key: str, *sections: str) -> bool:
    """Returns whether the key is one of these, or inside one."""
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))


def _list_ancestors(key: str) -> Iterator[tuple[str, str]]:
    """Yields each section above the key, from the top, with the name that follows it."""
    names = key.split(".")
    return ((".".join(names[:depth]), names[depth]) for depth in range(1, len(names)))


@dataclass
class Params:
    """`changes` are the values that the user has written, by dotted key."""

    schema: Schema
    changes: dict[str, Any]

    def get(self, key: str) -> Any:
        """Returns a leaf's value, or None if the experiment has none such in use."""
        return self.changes.get(key, self.schema.defaults.get(key)) if self.is_active(key) else None

    def is_on(self, section: str) -> bool:
        """Returns whether a section has keys, and is not null."""
        if section in self.changes:
            return bool(self.changes[section] == {})
        is_null = section in self.schema.defaults
        return not is_null or any(is_below(key, section) for key in self.changes)

    def is_default(self, key: str) -> bool:
        """Returns whether a change makes no difference. Any one turns an optional section on."""
        defaults = self.schema.defaults
        is_optional = any(section in defaults for section, _ in _list_ancestors(key))
        return key in defaults and self.changes[key] == defaults[key] and not is_optional

    def is_active(self, key: str) -> bool:
        return self.find_obstacle(key) is None

    def find_obstacle(self, key: str) -> str | None:
        """Returns the key whose value keeps this one out of use, if there is one."""
        for section, name in _list_ancestors(key):
            if not self.is_on(section):
                return section
            choice = f"{section}.type"
            chosen = self.changes.get(choice, self.schema.defaults.get(choice))
            is_branch = f"{section}.{name}" in self.schema.sections
            if self.schema.sections.get(section) == "oneof" and is_branch and name != chosen:
                return choice
        return None

    def list_active(self) -> dict[str, Any]:
        """Returns all leaves that are in use."""
        values, sections = {**self.schema.defaults, **self.changes}, self.schema.sections
        return {
            key: value
            for key, value in values.items()
            if self.is_active(key) and not (key in sections and self.is_on(key))
        }

    def set(self, key: str, value: Any, source: str | None = None) -> None:
        """Raises ConfigError for a wrong key or value. `source` is the file that has them."""
        if reason := self._find_mistake(key, value):
            where = f"{source}: {key}" if source else f"{PREFIX}{key}={value}"
            raise ConfigError(f"{where}: {reason.replace(PREFIX, '') if source else reason}")
        if value == {} and key in self.schema.sections and self.is_on(key):
            return
        if type(value) is int and isinstance(self.schema.defaults.get(key), float):
            value = float(value)  # Their code would make an integer tensor of it.
        earlier: Any = self.changes.get(key)
        if _are_sections(value) and _are_sections(earlier) and len(value) == len(earlier):
            value = [old | new for old, new in zip(earlier, value, strict=True)]
        related = [other for other in self.changes if is_below(other, key) or is_below(key, other)]
        self.changes = {k: v for k, v in self.changes.items() if k not in related} | {key: value}

    def _find_mistake(self, key: str, value: Any) -> str | None:
        defaults, sections = self.schema.defaults, self.schema.sections
        if any(sections.get(section) == "open" for section, _ in _list_ancestors(key)):
            return None
        if key not in defaults and key not in sections:
            return self._explain_unknown(key)
        section, _, name = key.rpartition(".")
        if sections.get(key) in ("closed", "oneof") and value not in (None, {}):
            return f"this is a section, with the keys {truncate_list(self._list_names(key), 12)}."
        if name == "type" and sections.get(section) == "oneof":
            branches = [x for x in self._list_names(section) if f"{section}.{x}" in sections]
            if value not in (None, *branches):
                return f"expected one of {', '.join(branches)}.{suggest(str(value), branches)}"
        default = defaults.get(key)
        if isinstance(default, int | float) and not isinstance(value, int | float | list | None):
            return f"expected {'true or false' if isinstance(default, bool) else 'a number'}."
        if value is None and section == "trainer" and type(default) is int:
            return "expected a number."
        if isinstance(default, list) and isinstance(value, int | float):
            return "expected a list."
        return None

    def _list_names(self, section: str) -> list[str]:
        keys = (key.rpartition(".") for key in (*self.schema.defaults, *self.schema.sections))
        return sorted({name for parent, _, name in keys if parent == section})

    def _explain_unknown(self, key: str) -> str:
        section, name = "", key.partition(".")[0]
        for ancestor, following in _list_ancestors(key):
            if ancestor in self.schema.sections:
                section, name = ancestor, following
        names, active = self._list_names(section), list(self.list_active())
        start = f"{section}." if section else ""
        elsewhere = [other for other in active if other.endswith(f".{key.rpartition('.')[2]}")]
        hint = ""
        if nearest := suggest(name, names).removeprefix(" Did you mean ").removesuffix("?"):
            hint = f" Did you mean {PREFIX}{start}{nearest}{key[len(start + name) :]}?"
        if elsewhere and (not hint or len(elsewhere) == 1):
            best = max(elsewhere, key=lambda other: len({*other.split(".")} & {*key.split(".")}))
            hint = f" Did you mean {PREFIX}{best}?"
        return (
            f"{self.schema.experiment} has no such key.{hint}\n"
            f"  {section or 'Its top level'} has: {truncate_list(names, 30)}"
        )


def _are_sections(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
