"""Finds the baseline and the variants that the arguments of `muster compare` name."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from muster.contracts import ConfigError
from muster.contracts.errors import truncate_list
from muster.runs import storage
from muster.runs.query import groups, index, references, selection
from muster.runs.query.groups import Group
from muster.runs.query.summary import RunSummary


class Side(NamedTuple):
    """One config in a comparison: a run, or several that differ only by seed or fold."""

    name: str
    group: Group


def find_sides(words: Sequence[str], paths: list[str]) -> list[Side]:
    """Returns the baseline, and then the variants. Conditions and tags select under `paths`."""
    if paths and not any(_is_condition(x) or x.startswith(references.TAG) for x in words):
        raise ConfigError(f"--in {paths[0]}: this is for a side that is a condition or a tag.")
    sides: list[Side] = []
    for word in words:
        taken = {storage.absolute(run.path) for side in sides for run in side.group.runs}
        runs = _find_runs(word, paths)
        others = [run for run in runs if storage.absolute(run.path) not in taken]
        if not others:
            raise ConfigError(f"{word}: these runs are on another side already.")
        if not (found := [group for group in groups.group_runs(others) if group.scored]):
            raise ConfigError(
                f"{word}: no run has completed with a score. {others[0].path} is "
                f"{others[0].status}. {others[0].error or ''}".rstrip()
            )
        names = groups.name_groups(found) or [x.first.path if found[1:] else word for x in found]
        if found[1:] and not sides and words[1:]:
            raise ConfigError(
                f"{word}: the baseline must be one config, and these are {len(found)}: "
                f"{truncate_list(names)}. Name one of them, as in {shlex.quote(names[0])}."
            )
        sides += map(Side, names, found)
    if len(sides) < 2:
        raise ConfigError(f"{words[0]} is one config. Name another to compare it with.")
    return sides


def _is_condition(word: str) -> bool:
    return bool(re.match(r"[\w.]+\s*(=|!=|<|>)", word)) and not os.path.exists(word)


def _find_runs(word: str, paths: list[str]) -> list[RunSummary]:
    if references.is_reference(word):
        if word.startswith(references.TAG):
            return references.find_tagged(word, paths)
        return index.find_runs(references.find_best_trials(word))
    if not _is_condition(word):
        runs = index.find_runs([word])
    elif runs := index.find_runs(paths):
        runs = selection.filter_runs(runs, re.split(r"\s+(?=[\w.]+(?:=|!=|<|>))", word), flag="")
    if not runs:
        searched = f" in {' or '.join(paths or index.DEFAULT_PATHS)}" if _is_condition(word) else ""
        raise ConfigError(f"{word}: there is no such run{searched}.")
    return runs
