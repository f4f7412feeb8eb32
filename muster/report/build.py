"""Renders the report: one HTML page that needs no other file and no network."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from muster.report import charts, group_tables, importances, reproduce, text
from muster.report.page import render_page
from muster.runs import storage
from muster.runs.folder import ANALYSIS_FOLDER, ANALYSIS_PAGE
from muster.runs.query import columns, compare, groups, rankings, references
from muster.runs.query.lineage import Lineage
from muster.runs.query.selection import Selection
from muster.runs.query.summary import RunSummary, is_number, map_runs

# These apply to each ranking, so that the page of a large sweep stays small enough to send.
_MAX_RUNS_WITH_CURVES = 50
_MAX_RUNS_SIDE_BY_SIDE = 8
_MAX_RUNS_WITH_IMAGES = 3
_MAX_GROUPS_WITH_CURVES = 12


def render(selection: Selection, paths: Sequence[str], folder: Path) -> str:
    """Returns the page, whose links are relative to `folder`."""
    runs, matching = selection.runs, selection.matching
    depth = _shared_depth(matching)

    def label(run: RunSummary) -> str:
        return "/".join(storage.absolute(run.path).split("/")[depth:])

    ranked = compare.split_into_tables(matching)
    titles = compare.title_rankings(matching)
    lineage = Lineage([path for path in paths if not references.is_reference(path)])
    sections = [
        _make_section(shown, ranked.get(name, []) if name else [], selection, label)
        | {"ranking": titles.get(name), "lineage": _trace_lineage(shown, lineage)}
        | {"analyses": _link_analyses(shown, folder)}
        for name, shown in compare.split_into_tables(runs).items()
    ]
    tables = groups.rank_groups(groups.group_runs(matching))
    repeated = [table for table in tables if any(group.scored[1:] for group in table.groups)]
    return render_page(
        "report",
        title=", ".join(paths) or "All runs",
        status_counts=text.count_statuses(matching),
        shown=len(runs) if len(runs) < len(matching) else None,
        sweeps=compare.list_sweeps(runs),
        sections=sections,
        group_sections=[_make_group_section(table, selection, label) for table in repeated],
        legend=group_tables.LEGEND,
        importances=_list_importances(runs),
        with_curves=_MAX_RUNS_WITH_CURVES,
        label=label,
        command_line=reproduce.format_command,
    )


def is_report(path: Path) -> bool:
    """Returns whether the file is a page from `render`."""
    page = path.read_bytes()
    marks = (" · Muster</title>", ". Written by Muster on ")
    return page.lstrip().startswith(b"<!doctype html>") and all(
        mark.encode() in page for mark in marks
    )


def _shared_depth(runs: Sequence[RunSummary]) -> int:
    """Returns how many leading parts the runs' parent folders or URLs have in common."""
    parents = [storage.absolute(run.path).split("/")[:-1] for run in runs]
    levels = list(zip(*parents, strict=False))
    return next((depth for depth, names in enumerate(levels) if len({*names}) > 1), len(levels))


def _make_section(
    runs: list[RunSummary],
    ranking: list[RunSummary],
    selection: Selection,
    label: Callable[[RunSummary], str],
) -> dict[str, Any]:
    """Returns the template's values for one ranking, of which only `runs` are shown."""
    stored = [run for run in runs if run.has_files]
    compared = stored[:_MAX_RUNS_SIDE_BY_SIDE]
    images = zip(stored, map_runs(charts.read_images, stored[:_MAX_RUNS_WITH_IMAGES]), strict=False)
    curves = map_runs(charts.read_curves, runs[:_MAX_RUNS_WITH_CURVES])
    differing = compare.differing_keys(stored)
    front = [r for r in ranking if r.sweep and r.trial and r.trial.number in r.sweep.pareto_front]
    series = [
        {
            "name": label(run),
            "status": run.status,
            "curves": curves[index] if index < len(curves) else {},
        }
        for index, run in enumerate(runs)
    ]
    scatters = charts.make_scatters(runs)
    return {
        "verdict": text.describe_best(ranking) if ranking else [],
        "front": front,
        "table": _make_table(runs, selection),
        "errors": text.list_errors(runs),
        "compared": compared,
        "run_count": len(stored),
        "differing": _side_by_side(compared, differing),
        "shared": [
            (key, next(text.format_cell(run, key) for run in stored if key in run.settings))
            for key in columns.setting_columns(stored)
            if key not in differing
        ],
        "metrics": _side_by_side(
            compared, columns.metric_columns(compared, columns.BEST_PREFIX, columns.TEST_PREFIX)
        ),
        "images": [(run, *step_and_urls) for run, step_and_urls in images if step_and_urls],
        "commands": list(zip(runs, map_runs(reproduce.list_commands, runs), strict=True)),
        "charts": {"metric": runs[0].metric, "runs": series, "scatters": scatters},
    }


def _make_group_section(
    grouped: groups.GroupTable, selection: Selection, label: Callable[[RunSummary], str]
) -> dict[str, Any]:
    """Returns the template's values for one table of groups."""
    names = groups.name_groups(grouped.groups, text.format_setting) or [
        label(x.first) for x in grouped.groups
    ]
    series = []
    for index, (name, group) in enumerate(zip(names, grouped.groups, strict=True)):
        drawn = group.scored if index < _MAX_GROUPS_WITH_CURVES else []
        curves = charts.merge_curves(map_runs(charts.read_curves, drawn)) if drawn else {}
        series.append({"name": name, "status": "completed", "curves": curves})
    return {
        "table": group_tables.make_table(grouped, selection.requested_columns),
        "ranks": [group.rank for group in grouped.groups],
        "advice": group_tables.describe_lead(grouped),
        "charts": {"metric": grouped.groups[0].first.metric, "runs": series, "scatters": []},
    }


def _trace_lineage(runs: Sequence[RunSummary], lineage: Lineage) -> list[tuple[Any, ...]]:
    """Returns each distinct lineage as (depth, line) pairs, after the runs that have it."""
    by_lineage = defaultdict(list)
    for run in runs[:_MAX_RUNS_WITH_CURVES]:
        if lines := tuple((x.depth, text.describe_ancestor(x)) for x in lineage.trace(run)):
            by_lineage[lines].append(run)
    return [(children, lines) for lines, children in by_lineage.items()]


def _link_analyses(runs: Sequence[RunSummary], folder: Path) -> list[tuple[str, str]]:
    """Returns the text and the relative URL of each page that `muster analyze` has written."""
    shown = runs[:_MAX_RUNS_WITH_CURVES]
    paths = [sweep.path for sweep in compare.list_sweeps(shown)] + [run.path for run in shown]
    roots = [path for path in paths if "://" not in path]
    return [
        (
            f"{Path(root).absolute().name}: {page.parent.name}",
            quote(os.fsencode(os.path.relpath(page, folder))),
        )
        for root in roots
        for page in sorted(Path(root, ANALYSIS_FOLDER).glob(f"*/{ANALYSIS_PAGE}"))
    ]


def _list_importances(runs: Sequence[RunSummary]) -> list[dict[str, Any]]:
    """Leaves out a sweep whose trials are not comparable."""
    found = []
    for sweep in compare.list_sweeps(runs):
        scored = [run for run in runs if run.sweep is sweep and run.status == "completed"]
        if len({rankings.name_family(run) for run in scored}) == 1:
            metrics = [metric for metric, _ in sweep.objectives] or [str(scored[0].metric)]
            for objective, metric in enumerate(metrics):
                shares, count = importances.estimate(sweep, objective)
                found.append({"sweep": sweep, "metric": metric, "shares": shares, "configs": count})
    return [each for each in found if each["shares"]]


def _make_table(runs: list[RunSummary], selection: Selection) -> dict[str, Any]:
    """Returns the (text, sort key) cells that follow each run's rank, name and status."""
    tags = ["tags"] if any(run.tags for run in runs) else []
    objectives = charts.objective_scores(runs)
    names = [
        "score",
        *columns.list_test_scores(runs),
        "best_step",
        "step",
        *selection.columns_for(runs),
        *tags,
    ]
    names = [name for name in dict.fromkeys(names) if name not in ("rank", "run", "status")]
    rows = []
    for index, run in enumerate(runs):
        cells = [(text.format_cell(run, name), columns.make_getter(name)(run)) for name in names]
        scores = (column[index] for column in objectives.values())
        cells[1:1] = [("" if x is None else text.format_metric(x), x) for x in scores]
        rows.append((run, [(cell, value if is_number(value) else None) for cell, value in cells]))
    return {"header": [names[0], *objectives, *names[1:]], "rows": rows}


def _side_by_side(runs: Sequence[RunSummary], names: Sequence[str]) -> list[tuple[str, list[str]]]:
    return [
        (name.removeprefix(columns.BEST_PREFIX), [text.format_cell(run, name) for run in runs])
        for name in names
    ]
