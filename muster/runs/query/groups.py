"""Groups the runs that differ only by seed or fold, and summarizes their scores."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from muster.registry.values import format_value
from muster.runs.query import columns, compare, rankings
from muster.runs.query.summary import RunSummary
from muster.runs.settings import REPEAT_KEY
from muster.stats import t_tests

Getter = Callable[[RunSummary], Any]


class Spread(NamedTuple):
    """A metric over a group's runs. `low` and `high` bound the 95% interval of its mean."""

    mean: float
    std: float | None
    low: float | None
    high: float | None
    runs: int


@dataclass(eq=False)
class Group:
    """The runs of one config.

    Attributes:
        runs: All of them, in the order of their paths.
        rank: The position in its table. None unless it was scored on all of that table's splits.
    """

    runs: list[RunSummary]
    rank: int | None = None

    @property
    def first(self) -> RunSummary:
        return (self.scored or self.runs)[0]

    @cached_property
    def scored(self) -> list[RunSummary]:
        """The completed runs. Of several with the same seed and split, only the newest counts."""
        completed = (x for x in self.runs if x.status == "completed" and x.score is not None)
        newest = {name_repeat(x): x for x in sorted(completed, key=lambda x: x.started or "")}
        return sorted(newest.values(), key=lambda run: run.path)

    @cached_property
    def tried(self) -> int:
        """The number of different seeds and splits, with or without a score."""
        return len(set(map(name_repeat, self.runs)))

    @cached_property
    def splits(self) -> frozenset[str | None]:
        return frozenset(run.ranking for run in self.scored)

    @cached_property
    def score(self) -> Spread | None:
        return self.summarize("score")

    def summarize(self, column: str) -> Spread | None:
        """Returns the spread of a column of numbers, or None if no run has one."""
        get, by_split = columns.make_getter(column), defaultdict(list)
        for run in self.scored:
            if (value := get(run)) is not None:
                by_split[run.ranking].append(value)
        if not (values := [value for split in by_split.values() for value in split]):
            return None
        samples, overlap = values, 0.0
        if len(by_split) > 1:
            samples = list(map(t_tests.mean, by_split.values()))
            overlap = measure_overlap(self.scored)
        low, high, _ = t_tests.one_sample(samples, test_to_train=overlap) or (None, None, None)
        std = math.sqrt(t_tests.variance(values)) if values[1:] else None
        return Spread(t_tests.mean(samples), std, low, high, len(values))


class GroupTable(NamedTuple):
    """Comparable groups, the best first."""

    title: str
    groups: list[Group]


def name_repeat(run: RunSummary) -> tuple[Any, str]:
    """Tells the runs of a group apart: by the seed, and by the examples that are scored."""
    return run.settings.get("seed"), rankings.name_examples(run)


def measure_overlap(runs: Sequence[RunSummary]) -> float:
    """Returns the ratio of validation examples to training examples."""
    validation, train = (sum(x.sizes.get(s, 0) for x in runs) for s in ("validation", "train"))
    return validation / train if train else 0.0


def group_runs(runs: Iterable[RunSummary]) -> list[Group]:
    """Returns the groups in the order of their first runs' paths. A damaged run is in none."""
    groups = defaultdict(list)
    for run in sorted((run for run in runs if run.ranking), key=lambda run: run.path):
        parents = [parent.weights_sha256 for parent in run.parents]
        code = run.muster_code, sorted(run.code.items())
        groups[repr([read_config(run), code, parents, rankings.name_family(run)])].append(run)
    return [Group(_drop_selecting_runs(runs)) for runs in groups.values()]


def _drop_selecting_runs(runs: list[RunSummary]) -> list[RunSummary]:
    """A finalist was chosen for its earlier scores, so only its fresh seeds count."""
    finals = [run for run in runs if run.trial and run.trial.final]
    sweeps = {run.sweep for run in finals if run.status == "completed"}
    return [run for run in runs if run.sweep not in sweeps or run in finals]


def read_config(run: RunSummary) -> dict[str, Any]:
    """Returns the settings that a run shares with its repeats."""
    config = {key: value for key, value in run.settings.items() if _is_shared(key)}
    if config.get("trainer.epochs") and run.steps:  # These follow from the size of each fold.
        derived = {"schedule.total_steps": run.steps, "trainer.eval_every": -(-run.steps // 5)}
        config |= {key: "auto" for key, value in derived.items() if config.get(key) == value}
    return config


def differing_keys(groups: Sequence[Group]) -> list[str]:
    """Returns the settings in which the groups differ."""
    runs = [RunSummary("", settings=read_config(x.first), sweep=x.first.sweep) for x in groups]
    return compare.differing_keys(runs)


def name_groups(
    groups: Sequence[Group], show: Callable[[Any], str] = format_value
) -> list[str] | None:
    """Names each by the few settings that set it apart, as conditions. None if there are none."""
    differing = differing_keys(groups)
    swept = {key for sweep in compare.list_sweeps(x.first for x in groups) for key in sweep.swept}
    for keys in ([key for key in differing if key in swept], differing):
        names = [
            " ".join(f"{key}={show(settings[key])}" for key in keys if key in settings)
            for settings in (group.first.settings for group in groups)
        ]
        if 0 < len(keys) <= 3 and len(set(names)) == len(names):
            return names
    return None


def rank_groups(groups: Iterable[Group]) -> list[GroupTable]:
    """Sets each group's rank, and returns the tables, that of the newest run first."""
    tables = defaultdict(list)
    for group in sorted(groups, key=lambda x: max(r.started or "" for r in x.runs), reverse=True):
        seeds = frozenset(run.settings.get("data.holdout_seed") for run in group.runs)
        tables[rankings.name_family(group.first), seeds].append(group)
    for table in tables.values():
        splits = max((group.splits for group in table), key=len)
        sign = -1 if table[0].first.goal == "max" else 1
        means = {x: sign * x.score.mean if x.score else math.inf for x in table}
        table.sort(key=lambda x: (x.splits != splits, means[x], x.first.path))
        ranks: dict[float, int] = {}
        for position, group in enumerate(table, 1):
            is_ranked = group.score and group.splits == splits
            group.rank = ranks.setdefault(means[group], position) if is_ranked else None
    runs = {key: [run for group in table for run in group.runs] for key, table in tables.items()}
    titles = rankings.make_titles(runs)
    return [GroupTable(titles[key], table) for key, table in tables.items()]


@cache
def _is_shared(key: str) -> bool:
    return key != "threads" and not REPEAT_KEY.fullmatch(key)
