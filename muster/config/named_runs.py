"""Finds the settings that name other runs, and resolves `best:SWEEP` and `tag:NAME` in them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from muster.contracts import ConfigError, MusterError
from muster.contracts.bounds import NamesRun
from muster.registry import keys
from muster.registry.entries import Entry
from muster.runs import storage
from muster.runs.query import references


class NamedRun(NamedTuple):
    """A run that a setting names.

    Attributes:
        folder: The run's folder, or a checkpoint or a file in it.
        reference: What the user wrote, if that was `best:SWEEP` or `tag:NAME`.
    """

    folder: str
    reference: str | None = None


def find_named_runs(
    choices: Mapping[str, Entry],
    flat: Mapping[str, Any],
    recorded: Mapping[str, Any],
    resolve: Callable[[str], str],
) -> dict[str, NamedRun]:
    """Returns the runs by key. A value that a run has `recorded` is resolved already."""
    named = {}
    for group, entry in choices.items():
        for key, param in keys.walk_params(entry, f"{group}.", flat):
            if not isinstance(value := flat.get(key), str) or not _names_run(param.hint):
                continue
            if references.is_reference(value) and value != recorded.get(key):
                try:
                    named[key] = NamedRun(storage.absolute(resolve(value)), value)
                except MusterError as error:
                    raise ConfigError(f"{key}={error}") from None
            elif "://" in value or os.path.exists(os.path.expanduser(value)):
                named[key] = NamedRun(storage.absolute(os.path.expanduser(value)))
    return named


def _names_run(hint: Any) -> bool:
    return isinstance(hint, NamesRun) or any(map(_names_run, get_args(hint)))
