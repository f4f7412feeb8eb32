"""Shows a sweep's progress, and its final ranking."""

from __future__ import annotations

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import groupby
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.text import Text

from muster.cli import console
from muster.report.text import format_metric, format_setting
from muster.runs.query import rankings
from muster.runs.query.summary import read_run
from muster.stats import t_tests
from muster.sweep import out_of_fold
from muster.sweep.ranking import RankedConfig, rank_configs
from muster.sweep.state import SweepState
from muster.sweep.trial import ENDED

_MAX_RANKED = 20
_MAX_SAME_ERRORS = 3
_format_value = partial(format_setting, digits=4)


class SweepDisplay:
    """Shows a live table on a terminal, and otherwise prints a line when a trial ends."""

    def __init__(self) -> None:
        self._console = console.console()
        self._live: Live | None = None
        self._reported: set[int] | None = None

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def show(self, state: SweepState) -> None:
        ended = state.with_status(*ENDED)
        if self._reported is None:
            self._reported = {trial.number for trial in ended}
            self._begin(state, len(ended))
        if self._live:
            self._live.update(self._make_table(state), refresh=True)
            return
        for trial in ended:
            if trial.number not in self._reported:
                self._reported.add(trial.number)
                score = f"{trial.metric} {format_metric(trial.score)}" if trial.metric else ""
                parts = (f"trial {trial.number}", _format_params(trial.params), trial.status, score)
                console.say("  ".join(filter(None, parts)))

    def _begin(self, state: SweepState, ended: int) -> None:
        search = state.header["search"]
        kept = f", {ended} of them finished" if ended else ""
        total = max(search.get("trials", 0), len(state.list_candidates())) or len(state.trials)
        repeats = "trials" in search and (
            search["seeds"] > 1 or "data.fold" in state.header["swept"]
        )
        noun = ("config" if repeats else "trial") + ("" if total == 1 else "s")
        kept = f", with {ended} of their trials finished" if repeats and ended else kept
        console.say(f"sweep   {search['name']}, {total} {noun}{kept}")
        console.say(f"folder  {state.path}")
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(console=self._console, auto_refresh=False)
            self._live.start()

    def _make_table(self, state: SweepState) -> Group:
        """Lists as many trials as fit, around the newest one that has started."""
        max_rows = max(self._console.height - 6, 3)
        started = [trial.number for trial in state.trials if trial.status != "pending"]
        last = min(max(max(started, default=0) + 3, max_rows), len(state.trials))
        keys = list(
            dict.fromkeys([*state.header["swept"], *state.trials[-1].params] if last else ())
        )
        rows = [
            [
                str(trial.number),
                *(_format_value(trial.params.get(key, "")) for key in keys),
                trial.status,
                "" if trial.step is None else f"{trial.step}/{trial.steps}",
                "" if trial.score is None else format_metric(trial.score),
            ]
            for trial in state.trials[max(last - max_rows, 0) : last]
        ]
        metrics = {trial.metric for trial in state.trials if trial.metric}
        score = f"best {metrics.pop()}" if len(metrics) == 1 else "score"
        header = ["trial", *keys, "status", "step", score]
        return Group(console.grid(rows, header), Text(_count_statuses(state), style="dim"))


def print_summary(state: SweepState) -> None:
    """Prints the configurations from best to worst, and then the failed trials' errors."""
    ranks = rank_configs((trial for trial in state.trials if not trial.final), state.goals)
    front = {trial.number for trial in state.pareto_front()} if state.multi_objective else set()
    _print_rankings(state, ranks, front)
    if finalists := rank_configs((trial for trial in state.trials if trial.final), state.goals):
        console.say("\nThe finalists, on fresh seeds alone:", "bold")
        _print_rankings(state, finalists, front)
    if any(rank.trials[1:] for rank in (*ranks, *finalists)):
        over = "folds" if "data.fold" in state.header["swept"] else "splits"
        has_splits = any(len(rank.rankings) > 1 for rank in ranks)
        console.say(f"± is the standard deviation over {over if has_splits else 'seeds'}.")
    if front:
        console.say("* marks the Pareto front: no other trial is better in every objective.")
    console.say("")
    _print_errors(state)
    console.say(_count_statuses(state), "bold")
    winner = None if state.multi_objective else state.winner()
    if winner:
        best = state.list_best_trials()[0]
        if winner.trials[1:] or best.final:
            label = f"best config: {_format_params(winner.params)}," if ranks[1:] else "mean:"
            score = f"{winner.metrics[0]} {_format_mean(winner, 0)}"
            console.say(f"{label} {score} over {len(winner.trials)} run(s)", "bold")
        if len(winner.rankings) < 2:
            score = f"{best.metric} {format_metric(best.score)}"
            console.say(f"best trial: {best.number}, {score}, in {state.path / best.folder}")
    elif not state.is_comparable and not state.multi_objective:
        console.say(
            "No trial is the best: they were scored by other metrics, or on other examples."
        )
    if (predictions := state.path / out_of_fold.FOLDER).exists():
        console.say(f"out-of-fold predictions: {predictions}")
    if state.with_status("pending", "stopped", "failed") or state.status == "stopped":
        console.say(f"to continue: muster resume {shlex.quote(str(state.path))}")


def _print_errors(state: SweepState) -> None:
    by_error = defaultdict(list)
    for trial in state.trials:
        if trial.error:
            by_error[trial.error].append(trial)
    for error, trials in by_error.items():
        for trial in trials[:_MAX_SAME_ERRORS]:
            params = _format_params(trial.params)
            console.say(f"trial {trial.number} {trial.status} ({params}): {error}")
        if others := trials[_MAX_SAME_ERRORS:]:
            console.say(f"and {len(others)} more with the same error")


def _print_rankings(state: SweepState, ranks: list[RankedConfig], front: set[int]) -> None:
    tables = [list(x) for _, x in groupby(ranks, lambda rank: (rank.metrics, rank.rankings))]
    runs = {
        number: [read_run(str(state.path / x.folder), ["result.json"]) for x in table[0].trials]
        for number, table in enumerate(tables[:_MAX_RANKED] if tables[1:] else ())
    }
    titles = rankings.make_titles(runs)
    for number, table in enumerate(tables[:_MAX_RANKED]):
        console.say("")
        if titles:
            console.say(f"Ranking by {titles[number]}", "bold")
        keys = list({key: None for rank in table for key in rank.params})
        rows = [_format_row(rank, keys, front) for rank in table[:_MAX_RANKED]]
        console.table(rows, [*table[0].metrics, *keys, "trials"])
        if len(table) > _MAX_RANKED:
            console.say(f"and {len(table) - _MAX_RANKED} more")
    if tables[_MAX_RANKED:]:
        console.say(f"\nand {len(tables) - _MAX_RANKED} more rankings")


def _format_mean(rank: RankedConfig, objective: int) -> str:
    scores, mean = rank.list_scores(objective), format_metric(rank.means[objective])
    return f"{mean} ± {format_metric(math.sqrt(t_tests.variance(scores)))}" if scores[1:] else mean


def _format_row(rank: RankedConfig, keys: list[str], front: set[int]) -> list[str]:
    scores = [_format_mean(rank, objective) for objective in range(len(rank.means))]
    trials = ", ".join(f"{t.number}*" if t.number in front else str(t.number) for t in rank.trials)
    if not rank.is_complete:
        trials += f" ({len(rank.trials)} of {rank.planned} completed)"
    return [*scores, *(_format_value(rank.params.get(key, "")) for key in keys), trials]


def _count_statuses(state: SweepState) -> str:
    counts = Counter(trial.status for trial in state.trials)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "no trials"


def _format_params(params: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={_format_value(value)}" for key, value in params.items())
