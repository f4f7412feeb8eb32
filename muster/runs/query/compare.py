"""Ranks runs by score, and finds the settings in which they differ."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from muster.runs.query import rankings
from muster.runs.query.summary import STATUSES, RunSummary, SweepSummary


def rank_runs(runs: Iterable[RunSummary]) -> list[RunSummary]:
    """Sets each run's `rank`, and returns the runs ranking by ranking, the best first.

    Only completed runs get a rank, and ties share one. The newest run's ranking comes first.
    """
    newest_first = sorted(runs, key=lambda run: run.started or "", reverse=True)
    ordered = []
    for group in _group_by_ranking(newest_first).values():
        group.sort(key=_best_first)
        rank_of_score: dict[float, int] = {}
        for position, run in enumerate(group, 1):
            run.rank = None
            if run.status == "completed" and run.score is not None:
                run.rank = rank_of_score.setdefault(run.score, position)
        ordered += group
    return ordered


def split_into_tables(runs: Iterable[RunSummary]) -> dict[str | None, list[RunSummary]]:
    """Groups runs by ranking. If there is only one ranking, it includes the unranked runs."""
    groups = _group_by_ranking(runs)
    if len(groups) == 2 and None in groups:
        groups[next(iter(groups))] += groups.pop(None)
    return groups


def title_rankings(runs: Iterable[RunSummary]) -> dict[str | None, str]:
    """Returns the words for each ranking, which name its data as the user knows it."""
    groups = _group_by_ranking(runs)
    return rankings.make_titles({ranking: x for ranking, x in groups.items() if ranking})


def list_sweeps(runs: Iterable[RunSummary]) -> list[SweepSummary]:
    return list(dict.fromkeys(run.sweep for run in runs if run.sweep))


def differing_keys(runs: Sequence[RunSummary]) -> list[str]:
    """Returns the settings whose values differ between the runs, swept ones first.

    A setting that a run lacks does not count: `optimizer` already shows why Adam has no momentum.
    """
    first: dict[str, Any] = {}
    differing = set()
    for run in runs:
        if run.has_files:
            differing |= {k for k, v in run.settings.items() if first.setdefault(k, v) != v}
        else:  # Its settings are only the swept values, which nothing else would show.
            differing |= run.settings.keys()
    swept = [key for sweep in list_sweeps(runs) for key in sweep.swept]
    return [key for key in dict.fromkeys([*swept, *first, *sorted(differing)]) if key in differing]


def _group_by_ranking(runs: Iterable[RunSummary]) -> dict[str | None, list[RunSummary]]:
    groups: dict[str | None, list[RunSummary]] = {}
    for run in runs:
        groups.setdefault(run.ranking, []).append(run)
    return dict(sorted(groups.items(), key=lambda item: item[0] is None))


def _best_first(run: RunSummary) -> tuple[bool, bool, float, int, str]:
    score = (run.score or 0) * (-1 if run.goal == "max" else 1)
    status = STATUSES.index(run.status) if run.status in STATUSES else len(STATUSES)
    return run.score is None, run.status != "completed", score, status, run.path
