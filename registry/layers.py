"""Merges the values that several sources give to a component's settings, at any depth.

Nested settings are flat, dotted keys, as on the command line: `loss` holds a name, and `loss.gamma`
a setting of that loss. Keys here are relative to the component.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from muster.contracts import ConfigError
from muster.registry import entries, parts, schema, values
from muster.registry.entries import Entry
from muster.registry.schema import REQUIRED, Param

Layer = dict[str, Any]
Convert = Callable[[Any], Any]


def merge(
    entry: Entry,
    prefix: str,
    layers: Sequence[Mapping[str, Any]],
    escape: Convert = values.to_plain,
    resolve: Convert = lambda value: value,
) -> Layer:
    """Returns every setting that has a value, and any unknown key, for validation to reject.

    Args:
        entry: Its signature gives the values that no layer has.
        prefix: What comes before its keys in a message.
        layers: In rising precedence. One that chooses another component discards the settings
            that earlier ones gave to the last.
        escape: Converts a default value.
        resolve: Gives the value of a choice, which may be an interpolation.
    """
    params = entry.params
    defaults = {n: escape(p.default) for n, p in params.items() if p.default is not REQUIRED}
    stack = [defaults, *map(dict, layers)]
    nested: Layer = {}
    for param in params.values():
        if parts.find_choice(param.hint):
            nested |= _merge_choice(param, params, prefix, stack, escape, resolve)
    merged = {key: value for layer in stack for key, value in layer.items()} | nested
    rank = {key: index for index, layer in enumerate(stack) for key in layer}
    for steps, epochs in entry.lengths.items():
        if merged.get(steps) not in (None, "auto") and merged.get(epochs) is not None:
            if rank[steps] == rank[epochs]:
                raise ConfigError(
                    f"{prefix}{steps} and {prefix}{epochs} are both set. Keep one of them."
                )
            merged[min(steps, epochs, key=rank.__getitem__)] = None
        elif merged.get(epochs) is not None:
            merged[steps] = None
    if {"step_limits", "steps", "epochs"} <= rank.keys() and rank["step_limits"] < max(
        rank["steps"], rank["epochs"]
    ):
        merged["step_limits"] = None
    return merged


def _merge_choice(
    param: Param,
    siblings: Mapping[str, Param],
    prefix: str,
    stack: list[Layer],
    escape: Convert,
    resolve: Convert,
) -> Layer:
    """Takes one choice and its nested keys out of the layers, and returns their final values."""
    key, choice = param.name, parts.find_choice(param.hint)
    assert choice
    chosen: Any = REQUIRED
    given: dict[str, list[Layer]] = defaultdict(lambda: [{} for _ in stack])
    for index, layer in enumerate(stack):
        own = {k: layer.pop(k) for k in list(layer) if f"{k}.".startswith(f"{key}.")}
        if key in own:
            value = resolve(own.pop(key))
            own = _expand(value, key, prefix, needs_name=not choice.as_mapping) | own
        if f"{key}.name" in own:
            own[key] = own.pop(f"{key}.name")
        if key in own:
            chosen = resolve(own.pop(key))
            if isinstance(chosen, str) and parts.takes_only_lists(param.hint):
                chosen = [chosen]
            for name in given.keys() - parts.list_names(chosen):
                del given[name]
        for nested, value in own.items():
            name, _, rest = (setting := nested.removeprefix(f"{key}.")).partition(".")
            if isinstance(chosen, str) and not (name == chosen and rest):
                name, rest = chosen, setting
            if given[name][index].setdefault(rest, value) != value and name == chosen:
                raise ConfigError(f"{prefix}{key}.{rest} is given twice, with different values.")
            given[name][index][rest] = value

    merged: Layer = {} if chosen is REQUIRED else {key: chosen}
    for name in dict.fromkeys([*parts.list_names(chosen), *given]):
        start = parts.key_prefix(key, chosen, name)
        entry = entries.find_part(choice.kind, name) if name in parts.list_names(chosen) else None
        if entry is None:
            merged |= {(start + k).rstrip("."): v for x in given[name] for k, v in x.items()}
            continue
        shorthands = schema.find_shorthands(siblings, key, name)
        for short, setting in shorthands.items():
            for layer, settings in zip(stack, given[name], strict=True):
                if short in layer and settings.setdefault(setting, layer[short]) != layer[short]:
                    raise ConfigError(
                        f"{prefix}{short} is short for {prefix}{start}{setting}, and they differ."
                    )
        settings = merge(entry, prefix + start, given[name], escape, resolve)
        merged |= {short: settings[setting] for short, setting in shorthands.items()}
        if choice.as_mapping:
            merged[key] = {"name": name, **settings}
        else:
            merged |= {start + setting: value for setting, value in settings.items()}
    return merged


def _expand(value: Any, key: str, prefix: str, *, needs_name: bool) -> Layer:
    """Turns `{name: focal, gamma: 1}`, or a list with such items, into dotted keys."""
    items = value if isinstance(value, list | tuple) else [value]
    names: list[Any] = []
    settings: Layer = {}
    for item in items:
        if isinstance(item, Mapping):
            if "name" not in item and (needs_name or item is not value):
                # Hydra would have replaced an earlier file's name with this mapping.
                raise ConfigError(
                    f"{prefix}{key}={values.format_value(item)}: a mapping needs the `name` of the "
                    f"component. To change only a setting, write `{key}.SETTING: VALUE`."
                )
            start = f"{key}." if item is value else f"{key}.{item['name']}."
            settings |= {f"{start}{k}": v for k, v in item.items() if k != "name"}
            names += [item["name"]] if "name" in item else []
        else:
            names.append(item)
    if items is value:
        if twice := [x for x in names if names.count(x) > 1 and settings]:
            raise ConfigError(f"{prefix}{key} has {twice[0]} twice. Call the second {twice[0]}-2.")
        return settings | {key: names}
    return settings | dict.fromkeys([key] if names else [], *names)
