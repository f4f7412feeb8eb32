"""Settings that hold a whole entry of another group, such as a trainer's second optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from muster.contracts import ConfigError
from muster.contracts.bounds import Check
from muster.contracts.errors import suggest
from muster.registry import entries, schema, values
from muster.registry.schema import REQUIRED


def completed(group: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """An entry's `name` and all its settings, validated. Raises ValueError for a mistake."""
    if "name" not in given:
        raise ValueError(f"it needs the name of an entry, from `muster list {group}`.")
    try:
        entry = entries.find(group, str(given["name"]))
    except ConfigError as error:
        raise ValueError(str(error)) from None
    if stray := given.keys() - {"name", *entry.params}:
        raise ValueError(
            f"{entry.name} has no parameter {min(stray)!r}.{suggest(min(stray), entry.params)}\n"
            f"  {entry.name} accepts: {', '.join(entry.params)}"
        )
    section: dict[str, Any] = {"name": entry.name}
    for name, param in entry.params.items():
        value = given.get(name, param.default)
        twin = schema.epochs_name(name) or ""
        if given.get(twin) is not None:
            if given.get(name) is not None:
                raise ValueError(f"{name} and {twin} are both set. Keep one of them.")
            section[name] = None
        elif value is REQUIRED:
            raise ValueError(f"{name} is required: {values.describe(param.hint)}.")
        else:
            try:
                section[name] = values.plain(values.parse(param.hint, value))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
    return section


@dataclass(frozen=True)
class _Section(Check):
    """Marks the annotations below."""


def _of(group: str) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    return lambda given: completed(group, given)


_Settings = dict[str, bool | int | float | str | Sequence[float] | None]

OptimizerSection = Annotated[_Settings, _Section(_of("optimizer"))]
ScheduleSection = Annotated[_Settings, _Section(_of("schedule"))]


def is_section(hint: Any) -> bool:
    return any(isinstance(note, _Section) for note in get_args(hint))


def layered(layers: Sequence[Any]) -> Any:
    """Each layer's settings over those before it. One that names another entry starts afresh."""
    merged: Any = {}
    for layer in layers:
        both = isinstance(layer, Mapping) and isinstance(merged, Mapping)
        if not both or layer.get("name", merged.get("name")) != merged.get("name"):
            merged = layer
            continue
        lengths = {name: schema.epochs_name(name) for name in [*merged, *layer]}
        twins = {a for pair in lengths.items() if set(pair) & layer.keys() for a in pair}
        merged = {name: value for name, value in merged.items() if name not in twins} | dict(layer)
    return merged
