"""Filters and sorts runs, for `muster runs` and `muster report`."""

from __future__ import annotations

import logging
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from muster.contracts import ConfigError
from muster.contracts.errors import suggest
from muster.registry.values import format_value
from muster.runs.query import columns, compare, groups, index
from muster.runs.query.groups import Group, GroupTable
from muster.runs.query.summary import STATUSES, RunSummary, is_number

T = TypeVar("T")
Predicate = Callable[[Any], bool]

_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(!=|<=|>=|=|<|>)\s*(.+?)\s*", re.DOTALL)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

log = logging.getLogger("muster")


@dataclass(frozen=True)
class Selection:
    """The result of a query.

    Attributes:
        runs: The runs to show, in the requested order.
        matching: All runs that meet the conditions, best first, before `--top` is applied.
        requested_columns: The columns of `--sort` and `--show`.
        by_score: Whether `runs` is ordered by ranking and score.
        empty_message: What to tell the user if `runs` is empty.
        tables: With `--group`, the groups to show.
    """

    runs: list[RunSummary]
    matching: list[RunSummary]
    requested_columns: list[str]
    by_score: bool
    empty_message: str
    tables: Sequence[GroupTable] = ()

    def columns_for(self, runs: Sequence[RunSummary]) -> list[str]:
        """Returns the requested columns, followed by the settings in which `runs` differ."""
        if len(runs) == 1:  # A single run is compared with the others in its ranking.
            runs = [run for run in self.matching if run.ranking == runs[0].ranking]
        return list(dict.fromkeys([*self.requested_columns, *compare.differing_keys(runs)]))


def select(
    paths: list[str],
    where: list[str],
    show: list[str],
    sort: str,
    top: int | None,
    reverse: bool,
    *,
    group: bool = False,
) -> Selection:
    """Finds the runs under `paths`, and applies the flags of `muster runs`."""
    if top is not None and top < 1:
        raise ConfigError(f"--top {top}: give 1 or more.")
    all_runs = index.find_runs(paths)
    if not all_runs:
        searched = " or ".join(paths or index.DEFAULT_PATHS)
        return Selection([], [], [], True, f"There are no runs in {searched}.")
    known = columns.all_columns(all_runs)
    matching = compare.rank_runs(all_runs)  # Ranked first, so that a condition can use the rank.
    if where:
        matching = compare.rank_runs(filter_runs(all_runs, where))
    patterns = [pattern for text in show for pattern in text.split(",")]
    requested = [column for pattern in patterns for column in _expand(pattern, known)]
    sort_column = columns.resolve(sort, known, f"--sort {sort}")
    no_match = f"None of the {len(all_runs):,} run(s) meets the conditions."
    by_score = sort_column in ("score", "rank")
    if not by_score:
        requested.insert(0, sort_column)
    if group:
        tables = [
            GroupTable(title, _sort_groups(table, sort_column, reverse)[:top])
            for title, table in groups.rank_groups(groups.group_runs(matching))
        ]
        runs = [run for table in tables for each in table.groups for run in each.runs]
        message = "None of the runs has a readable result." if matching else no_match
        return Selection(runs, matching, requested, by_score, message, tables)
    if by_score:
        runs = []
        for table in compare.split_into_tables(matching).values():
            if reverse:  # Runs without a rank stay last.
                table.sort(key=lambda run: -(run.rank or 0))
            runs += table[:top]
    else:
        runs = _sort_by(matching, columns.make_getter(sort_column), reverse)[:top]
    if (count := len({run.ranking for run in matching} - {None})) > 1:
        log.warning(
            "These runs were scored by different metrics or on different data, so they form "
            "%d rankings. Scores and ranks are comparable only within a ranking.",
            count,
        )
    return Selection(runs, matching, requested, by_score, no_match)


def filter_runs(
    runs: Sequence[RunSummary], conditions: Sequence[str], flag: str = "--where "
) -> list[RunSummary]:
    """Returns the runs that meet all of these `--where` conditions."""
    known = columns.all_columns(runs)
    tests = [_parse_condition(text, runs, known, flag + text) for text in conditions]
    return [run for run in runs if all(test(run) for test in tests)]


def _sort_groups(table: list[Group], column: str, reverse: bool) -> list[Group]:
    if column in ("score", "rank"):
        return sorted(table, key=lambda group: -(group.rank or 0)) if reverse else table
    if columns.is_measured(column):
        return _sort_by(table, lambda x: (s := x.summarize(column)) and s.mean, reverse)
    return _sort_by(table, lambda group: columns.make_getter(column)(group.first), reverse)


def _expand(pattern: str, known: Sequence[str]) -> list[str]:
    matches = [column for column in known if "*" in pattern and fnmatchcase(column, pattern)]
    return matches or [columns.resolve(pattern.strip(), known, f"--show {pattern}")]


def _sort_by(runs: list[T], get: Callable[[T], Any], reverse: bool) -> list[T]:
    """Sorts numbers before text. Runs that lack the column come last in both directions."""

    def key(run: T) -> tuple[bool, Any]:
        value = get(run)
        return (False, value) if is_number(value) else (True, format_value(value))

    present = sorted((run for run in runs if get(run) is not None), key=key, reverse=reverse)
    return present + [run for run in runs if get(run) is None]


def _parse_condition(
    text: str, runs: Sequence[RunSummary], known: Sequence[str], flag: str
) -> Callable[[RunSummary], bool]:
    """Parses a `--where` condition on `runs`, such as `optimizer=adam,sgd` or `score>0.5`."""
    if not (parts := _CONDITION.fullmatch(text)):
        raise ConfigError(
            f"{flag}: expected a column, one of = != < <= > >=, and a value. "
            f"Quote it for the shell: {flag.removesuffix(text)}'score>0.5'"
        )
    name, symbol, operand = parts.groups()
    column = columns.resolve(name, known, flag)
    get = columns.make_getter(column)
    if symbol in _COMPARISONS:
        in_order = _make_comparison(symbol, operand, list(map(get, runs)), flag)
        return lambda run: in_order(get(run))
    if operand.startswith("=") and column != "tags":
        raise ConfigError(f"{flag}: write one =, as in {name}{symbol}{operand.lstrip('=')}")
    is_container = operand[0] in "[{" and column != "tags"
    choices = [operand] if is_container else [choice.strip() for choice in operand.split(",")]
    matchers = list(map(_make_matcher, choices))
    for choice, match in zip(choices, matchers, strict=True):
        if column == "status" and not any(map(match, STATUSES)):
            raise ConfigError(
                f"{flag}: there is no status {choice!r}.{suggest(choice, STATUSES)}\n"
                f"  Choices: {', '.join(STATUSES)}"
            )

    def is_met(run: RunSummary) -> bool:
        values = run.tags if column == "tags" else [get(run)]
        return any(match(value) for match in matchers for value in values) == (symbol == "=")

    return is_met


def _make_matcher(choice: str) -> Predicate:
    number = _parse_number(choice)
    pattern = re.compile(".*".join(map(re.escape, choice.split("*"))), re.DOTALL)

    def matches(value: Any) -> bool:
        if is_number(value) and number is not None:
            return value == number
        if value is None or isinstance(value, bool):
            return choice.lower() == format_value(value) or (choice == "*" and value is not None)
        return bool(pattern.fullmatch(format_value(value)))

    return matches


def _make_comparison(symbol: str, operand: str, values: Sequence[Any], flag: str) -> Predicate:
    """Compares numbers numerically, and text, such as an ISO date, alphabetically."""
    in_order, number = _COMPARISONS[symbol], _parse_number(operand)
    if any(isinstance(value, list | dict | bool) for value in values):
        raise ConfigError(f"{flag}: this column's values have no order. Use = or !=.")
    if any(map(is_number, values)):
        if number is None:
            raise ConfigError(f"{flag}: {operand!r} is not a number.")
        return lambda value: is_number(value) and in_order(value, number)
    return lambda value: isinstance(value, str) and in_order(value, operand)


def _parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
