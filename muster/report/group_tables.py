"""Tabulates groups of runs, for the terminal, for papers and for the report."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from muster.report.tables import Table
from muster.report.text import format_cell, format_metric, format_setting
from muster.runs.query import columns, groups
from muster.runs.query.groups import Group, GroupTable, Spread

LEGEND = "mean ± standard deviation over n runs, and the 95% interval of the mean"


def make_table(table: GroupTable, requested: Sequence[str], *, with_paths: bool = True) -> Table:
    """Returns a row for each group. It always has paths if nothing else tells the rows apart."""
    found, runs = table.groups, [run for group in table.groups for run in group.scored]
    cells = {"rank": [str(group.rank or "") for group in found]}
    configs = [groups.read_config(group.first) for group in found]
    for key in groups.differing_keys(found):
        cells[key] = [format_setting(x[key]) if key in x else "" for x in configs]
    codes = [repr([group.first.muster_code, sorted(group.first.code.items())]) for group in found]
    if len(versions := list(dict.fromkeys(codes))) > 1:
        cells["code"] = [f"version {versions.index(code) + 1}" for code in codes]
    is_named = len({*zip(*list(cells.values())[1:], strict=True)}) == len(found)
    header, by_column = list(cells), list(cells.values())
    for column in dict.fromkeys(["score", *columns.list_test_scores(runs), *requested]):
        if columns.is_measured(column):
            spreads = [
                group.score if column == "score" else group.summarize(column) for group in found
            ]
            title = str(found[0].first.metric) if column == "score" else column
            header += [title.removeprefix(columns.BEST_PREFIX), "95% interval"]
            by_column += [list(map(_format_mean, spreads, found)), list(map(format_range, spreads))]
        elif column not in cells:
            header.append(column)
            by_column.append([_list_values(group, column) for group in found])
    header.append("n")
    by_column.append(list(map(_count_runs, found)))
    if with_paths or not is_named:
        header.append("first run")
        by_column.append([group.first.path for group in found])
    kept = [(title, x) for title, x in zip(header, by_column, strict=True) if any(x)]
    return Table(
        table.title, [title for title, _ in kept], list(zip(*(x for _, x in kept), strict=True))
    )


def make_records(tables: Sequence[GroupTable], requested: Sequence[str]) -> list[dict[str, Any]]:
    """Returns each group's fields for JSON and CSV, with those of `Spread` for every metric."""
    found = [(table.title, group) for table in tables for group in table.groups]
    runs = [run for _, group in found for run in group.scored]
    metrics = columns.metric_columns(runs, columns.BEST_PREFIX, columns.TEST_PREFIX)
    names = ["score", *groups.differing_keys([group for _, group in found]), *requested, *metrics]
    records = []
    for title, group in found:
        record: dict[str, Any] = {"rank": group.rank, "ranking": title, "count": len(group.scored)}
        record |= {"tried": group.tried, "runs": [run.path for run in group.scored]}
        record |= {"metric": group.first.metric, "goal": group.first.goal}
        for name in dict.fromkeys(names):
            if columns.is_measured(name):
                values = group.summarize(name) or (None, None, None, None, 0)
                record |= {f"{name}.{x}": v for x, v in zip(Spread._fields, values, strict=True)}
            else:
                record.setdefault(name, columns.make_getter(name)(group.first))
        records.append(record)
    return records


def describe_lead(table: GroupTable) -> list[str]:
    """Returns a line on how to test the best group against the next, if there are two."""
    ranked = sorted((x for x in table.groups if x.rank), key=lambda group: group.rank or 0)
    if len(ranked) < 2:
        return []
    names = groups.name_groups(ranked)
    places = sorted({x.sweep.path if x.sweep else x.path for g in ranked[:2] for x in g.scored})
    if names and len(places) <= 2:
        words = [names[1], names[0], *(word for place in places for word in ("--in", place))]
        return [f"To test whether the best two really differ: muster compare {shlex.join(words)}"]
    return ["To test whether two groups really differ, use `muster compare`."]


def format_range(spread: Spread | None) -> str:
    if not spread or spread.low is None:
        return ""
    return f"{format_metric(spread.low)} to {format_metric(spread.high)}"


def _format_mean(spread: Spread | None, group: Group) -> str:
    if not spread:
        return ""
    deviation = "" if spread.std is None else f" ± {format_metric(spread.std)}"
    count = "" if spread.runs == len(group.scored) else f" (n={spread.runs})"
    return format_metric(spread.mean) + deviation + count


def _count_runs(group: Group) -> str:
    count = len(group.scored)
    return str(count) if count == group.tried else f"{count} of {group.tried}"


def _list_values(group: Group, column: str) -> str:
    return ", ".join(filter(None, dict.fromkeys(format_cell(run, column) for run in group.runs)))
