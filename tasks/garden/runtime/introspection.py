"""Describes an experiment's config classes. As a program, it prints all the built-in ones."""

from __future__ import annotations

import json
import typing
from collections.abc import Mapping
from typing import Any

import official.common.registry_imports  # noqa: F401 (It registers the experiments.)
from official.core import base_task, exp_factory, task_factory
from official.modeling import hyperparams

from muster.tasks.garden.runtime.garden_internals import list_registered


def describe(experiment: str) -> dict[str, Any]:
    """Returns the fields of a `Schema`, as JSON holds them."""
    config = exp_factory.get_exp_config(experiment)
    defaults: dict[str, Any] = {}
    sections: dict[str, str] = {}
    _walk(config, "", (), defaults, sections)
    try:
        task = config.task.BUILDER or task_factory.get_task_cls(type(config.task))
    except LookupError:
        task = None
    create = getattr(getattr(task, "create_optimizer", None), "__func__", None)
    description = {
        "experiment": experiment,
        "defaults": defaults,
        "sections": sections,
        "config_classes": [kind.__name__ for kind in type(config.task).__mro__],
        "has_task": task is not None,
        "has_own_optimizer": create not in (None, base_task.Task.create_optimizer.__func__),
    }
    return dict(json.loads(json.dumps(description, default=lambda section: section.as_dict())))


def _walk(
    config: Any,
    prefix: str,
    ancestors: tuple[type, ...],
    defaults: dict[str, Any],
    sections: dict[str, str],
) -> None:
    """Unlike `as_dict`, this also visits the branches and optional sections that are not in use."""
    hints, ancestors = typing.get_type_hints(type(config)), (*ancestors, type(config))
    for name, value in vars(config).items():
        if name in config.RESERVED_ATTR:
            continue
        key, section = f"{prefix}{name}", value
        if not isinstance(value, hyperparams.ParamsDict):
            defaults[key] = value
            hint = hints.get(name, Any)
            kinds = [typing.get_origin(x) or x for x in (hint, *_list_alternatives(hint))]
            classes = [x for x in kinds if isinstance(x, type)]
            kind = next((x for x in classes if issubclass(x, hyperparams.ParamsDict)), None)
            if kind is None or kind in (hyperparams.Config, *ancestors):
                if kind or Any in kinds or any(issubclass(x, Mapping) for x in classes):
                    sections[key] = "open"
                continue
            section = kind()
        sections[key] = "oneof" if isinstance(section, hyperparams.OneOfConfig) else "closed"
        _walk(section, f"{key}.", ancestors, defaults, sections)


def _list_alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = getattr(typing.get_origin(hint), "__name__", "") in ("Union", "UnionType")
    return typing.get_args(hint) if is_union else ()


if __name__ == "__main__":
    print("\n" + json.dumps({name: describe(name) for name in list_registered()}))
