"""Prints selected runs or groups as a table, or as JSON, CSV, Markdown or LaTeX."""

from __future__ import annotations

import csv
import io
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from rich.cells import cell_len

from muster.cli import console
from muster.contracts.errors import truncate_list
from muster.registry.values import format_value
from muster.report import group_tables, tables
from muster.report.tables import Table, escape_controls
from muster.report.text import count_statuses, describe_best, format_cell, list_errors
from muster.runs.query import columns, compare
from muster.runs.query.selection import Selection
from muster.runs.query.summary import RunSummary, is_number

_GAP = "  "
_MAX_ERRORS = 10
_MAX_WRAPPED = 6  # Settings that do not fit the terminal's width are printed below their row.


def print_table(selection: Selection) -> None:
    """Prints a table for each ranking, with its best run, and then the runs' errors."""
    runs, matching = selection.runs, selection.matching
    rankings = compare.split_into_tables(matching)
    if selection.tables:
        _print_groups(selection)
    elif selection.by_score:
        titles = compare.title_rankings(matching)
        for ranking, shown in compare.split_into_tables(runs).items():
            console.say(escape_controls(_name_table(titles.get(ranking))), "bold")
            _print_rows(shown, selection, [])
            _print_best(rankings.get(ranking, []) if ranking else [])
    else:
        _print_rows(runs, selection, ["ranking"] if len(rankings) > 1 else [])
        _print_best(matching if len(rankings) == 1 else [])
    if not selection.tables and any(run.settings.get("data.folds") for run in runs):
        print("For the mean over the folds, add --group.")
    runs = matching if selection.tables else runs
    errors = sorted(list_errors(runs), key=lambda pair: pair[0].status != "damaged")
    for run, cause in errors[:_MAX_ERRORS]:
        print(escape_controls(f"{run.path} ({run.status}): {cause.splitlines()[0]}"))
    if len(errors) > _MAX_ERRORS:
        print(f"For the causes of {len(errors) - _MAX_ERRORS:,} more, add --show error.")
    truncated = f"; {len(runs):,} shown" if len(runs) < len(matching) else ""
    print(count_statuses(matching) + truncated)


def print_json(selection: Selection) -> None:
    """Prints a list with one object on each line."""
    _, records = _make_records(selection)
    print("[" + ",\n ".join(map(_to_strict_json, records)) + "]")


def print_csv(selection: Selection) -> None:
    (names, records), text = _make_records(selection), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(escape_formula, names))
    for record in records:
        record |= {name: ",".join(record[name]) for name in ("tags", "runs") if name in record}
        writer.writerow(map(escape_formula, record.values()))
    sys.stdout.write(text.getvalue().encode(errors="backslashreplace").decode())


def print_for_paper(write: Callable[[Table], str], selection: Selection) -> None:
    found = []
    for grouped in selection.tables:
        table = group_tables.make_table(grouped, selection.requested_columns, with_paths=False)
        found.append(table._replace(title=f"{_name_table(table.title)}: {group_tables.LEGEND}."))
    titles = compare.title_rankings(selection.matching)
    for ranking, runs in compare.split_into_tables([] if found else selection.runs).items():
        names = list(dict.fromkeys([*_list_fixed(runs), *selection.columns_for(runs)]))
        rows = [[format_cell(run, name) for name in names] for run in runs]
        found.append(Table(_name_table(titles.get(ranking)), names, rows))
    sys.stdout.write("\n".join(map(write, found)).encode(errors="backslashreplace").decode())


PRINTERS: dict[str, Callable[[Selection], None]] = {
    **{"table": print_table, "json": print_json, "csv": print_csv},
    **{name: partial(print_for_paper, write) for name, write in tables.WRITERS.items()},
}


def _name_table(title: str | None) -> str:
    return f"Ranking by {title}" if title else "Not ranked"


def _list_fixed(runs: Sequence[RunSummary]) -> list[str]:
    return ["rank", "run", "status", "score", *columns.list_test_scores(runs), "step"]


def _print_groups(selection: Selection) -> None:
    for grouped in selection.tables:
        table = group_tables.make_table(grouped, selection.requested_columns)
        console.say(escape_controls(_name_table(table.title)), "bold")
        header, *lines = _join(list(map(_pad, zip(table.header, *table.rows, strict=True))))
        console.say(header, "bold")
        print("\n".join([*lines, *map(escape_controls, group_tables.describe_lead(grouped)), ""]))
    print(f"Scores are the {group_tables.LEGEND}.")
    if any(run.trial and run.trial.final for run in selection.matching):
        print("A finalist is scored on its fresh seeds alone.")


def _pad(column: Iterable[str]) -> list[str]:
    """Aligns a column without rich, whose tables take seconds for thousands of rows."""
    cells = list(map(escape_controls, column))
    widths = [len(text) if text.isascii() else cell_len(text) for text in cells]
    widest = max(widths)
    return [text + " " * (widest - width) for text, width in zip(cells, widths, strict=True)]


def _join(padded: Sequence[Sequence[str]]) -> list[str]:
    return [_GAP.join(row).rstrip() for row in zip(*padded, strict=True)]


def _make_records(selection: Selection) -> tuple[list[str], list[dict[str, Any]]]:
    """Returns the exported columns, and each run's or group's values."""
    if selection.tables:
        records = group_tables.make_records(selection.tables, selection.requested_columns)
        return list(records[0]), records
    runs = selection.runs
    names = [*columns.FIXED, *selection.columns_for(runs), *columns.metric_columns(runs)]
    getters = {name: columns.make_getter(name) for name in names}
    return list(getters), [{name: get(run) for name, get in getters.items()} for run in runs]


def _to_strict_json(record: dict[str, Any]) -> str:
    """Encodes a record. A setting may be infinite, which JSON can hold only as a string."""
    return json.dumps(json.loads(json.dumps(record, default=str), parse_constant=str))


def escape_formula(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if value is None or is_number(value):
        return value
    text = format_value(value)
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky else text


def _print_rows(runs: Sequence[RunSummary], selection: Selection, extra: list[str]) -> None:
    tags = ["tags"] if any(run.tags for run in runs) else []
    needed = [*_list_fixed(runs), *extra, *tags, *selection.requested_columns]
    terminal = console.console()
    room = terminal.width + len(_GAP) if terminal.is_terminal else sys.maxsize
    grid, overflow = [], []
    for name in dict.fromkeys([*needed, *selection.columns_for(runs)]):
        cells = _pad([name, *(format_cell(run, name) for run in runs)])
        if (width := cell_len(cells[0]) + len(_GAP)) <= room or name in needed:
            room -= width
            grid.append(cells)
        else:
            overflow.append(name)
    wrapped, omitted = overflow[:_MAX_WRAPPED], overflow[_MAX_WRAPPED:]
    header, *lines = _join(grid)
    console.say(header, "bold")
    for run, line in zip(runs, lines, strict=True):
        print(line)
        if below := [f"{key}={text}" for key in wrapped if (text := format_cell(run, key))]:
            print(escape_controls(" " * 8 + _GAP.join(below)))
    if omitted:
        print(escape_controls(f"These differ too (see --show): {truncate_list(omitted, 8)}"))


def _print_best(runs: Sequence[RunSummary]) -> None:
    print()
    if runs:
        print("\n".join(map(escape_controls, describe_best(runs))) + "\n")
