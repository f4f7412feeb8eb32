"""Estimates how far each variant's metrics are from the baseline's."""

from __future__ import annotations

import dataclasses
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from muster.comparison import scores
from muster.comparison.changes import Change, list_changes
from muster.comparison.over_examples import Bootstrap, ExampleTest
from muster.comparison.scores import Scores
from muster.comparison.sides import Side
from muster.contracts import ConfigError
from muster.contracts.errors import suggest
from muster.runs.query import groups, rankings
from muster.runs.query.summary import RunSummary, is_number
from muster.stats import bootstrap, t_tests
from muster.stats.t_tests import Interval

Method = Literal["paired", "unpaired", "resampled"]


@dataclass(frozen=True)
class Effect:
    """One metric's means on both sides, and the intervals of their difference."""

    baseline: float
    variant: float
    over_examples: ExampleTest | None
    over_runs: Interval | None

    @property
    def difference(self) -> float:
        return self.variant - self.baseline


@dataclass(frozen=True)
class Comparison:
    """One variant against the baseline.

    Attributes:
        data: The data that was scored, unless it is each run's own.
        metric: The one that the verdict is about.
        variants: How many there are. Each interval's level is corrected for that, by Bonferroni.
        method: The t-test over runs: `paired` by seed, Welch's, or the corrected resampled one.
        scored: The evaluations that were compared, on each side.
        effects: By metric. Empty if the sides were scored on different examples.
        is_relabelled: Whether those differ only in their labels.
    """

    baseline: Side
    variant: Side
    split: str
    data: str | None
    metric: str
    variants: int
    changes: list[Change]
    method: Method = "paired"
    scored: tuple[Sequence[Scores], Sequence[Scores]] = ((), ())
    effects: Mapping[str, Effect] = field(default_factory=dict)
    is_relabelled: bool = False

    @property
    def alpha(self) -> float:
        return t_tests.ALPHA / self.variants

    @property
    def has_too_few_examples(self) -> bool:
        """Whether so few examples differ that the bootstrap's interval cannot be trusted."""
        test = self.effects[self.metric].over_examples
        return bool(test and not bootstrap.can_tell_apart(test.differing, self.alpha))

    @property
    def is_significant(self) -> bool:
        """Whether every interval that could be estimated for the metric excludes 0."""
        if not (effect := self.effects.get(self.metric)) or self.has_too_few_examples:
            return False
        intervals = [effect.over_runs, effect.over_examples and effect.over_examples.interval]
        return any(intervals) and all(x.excludes_zero for x in intervals if x)


def compare(
    sides: Sequence[Side],
    split: str | None,
    metric: str | None,
    patterns: Sequence[str],
    data: str | None = None,
) -> list[Comparison]:
    """Compares the first side with each other one.

    Args:
        sides: The baseline, and then the variants.
        split: By default `validation`, or the one that `muster evaluate` chose for `data`.
        metric: That of the verdict. By default, the baseline's monitored one.
        patterns: Further metrics, beside the overall ones.
        data: The path or the name of other data, on which `muster evaluate` has scored all runs.
    """
    baseline, *variants = sides
    split, saved = _find_scores([run for x in sides for run in x.group.scored], split, data)
    first = baseline.group.first
    names = _choose_metrics(saved[first][0], metric or str(first.metric), patterns)
    comparisons, resampler = [], Bootstrap(names, t_tests.ALPHA / len(variants))
    for variant in variants:
        changes = list_changes(baseline.group, variant.group)
        empty = Comparison(baseline, variant, split, data, names[0], len(variants), changes)
        comparisons.append(_estimate(empty, saved, names, resampler))
    return comparisons


def _find_scores(
    runs: Sequence[RunSummary], split: str | None, data: str | None
) -> tuple[str, dict[RunSummary, list[Scores]]]:
    splits = [split] if split else ["validation", "test", "train"] if data else ["validation"]
    untested = []
    for name in splits:
        saved = {run: scores.list_scores(run, name, data) for run in runs}
        untested.append([run.path for run in runs if not saved[run]])
        if not untested[-1]:
            return name, saved
    flags = [*([f"data.path={data}"] if data else ()), *(["--split", split] if split else ())]
    commands = (shlex.join(["muster", "evaluate", x, *flags]) for x in min(untested, key=len))
    cause = f"--data {data}" if data else f"--split {split}"
    raise ConfigError(f"{cause}: first score these runs:\n  " + "\n  ".join(commands))


def _choose_metrics(first: Scores, main: str, patterns: Sequence[str]) -> list[str]:
    """Returns the main metric first. Per-class ones and the loss's terms must be asked for."""
    known, members = list(first.metrics), first.run.settings.get("task.members") or ()
    names = [x for x in known if x.count("/") == (x.partition("/")[0] in members)]
    for flag, pattern in (("--metric", main), *(("--show", x) for x in patterns)):
        is_pattern = flag == "--show" and "*" in pattern
        matches = [x for x in known if x == pattern or (is_pattern and fnmatchcase(x, pattern))]
        if not matches:
            raise ConfigError(
                f"{flag} {pattern}: there is no such metric.{suggest(pattern, known)}"
            )
        names += matches
    return list(dict.fromkeys([main, *names]))


def _estimate(
    empty: Comparison,
    saved: Mapping[RunSummary, Sequence[Scores]],
    names: Sequence[str],
    resampler: Bootstrap,
) -> Comparison:
    a, b = empty.baseline.group.scored, empty.variant.group.scored
    splits = {*map(rankings.name_examples, a)} & {*map(rankings.name_examples, b)}
    if empty.split != "validation" or empty.data:
        splits = set()
    if splits:
        a, b = ([run for run in side if rankings.name_examples(run) in splits] for side in (a, b))
    method: Method = "resampled"
    if len(splits) > 1:
        picks = [saved[run][0] for run in (*a, *b)]
    elif picks := scores.find_common([saved[run] for run in (*a, *b)]) or []:
        is_paired = sorted(map(_name_pair, a)) == sorted(map(_name_pair, b))
        method = "paired" if is_paired else "unpaired"
    else:
        first, *others = (saved[run][0] for run in (*a, *b))
        return dataclasses.replace(empty, is_relabelled=all(map(first.has_same_inputs, others)))
    scored = picks[: len(a)], picks[len(a) :]
    over_examples = {} if method == "resampled" else resampler.test(*scored)
    effects = {}
    for name in (name for name in names if _is_comparable(name, picks)):
        old, new = (_list_samples(side, name, method) for side in scored)
        if method == "unpaired":
            interval = t_tests.two_samples(old, new, empty.alpha)
        else:
            overlap = groups.measure_overlap([*a, *b]) if method == "resampled" else 0.0
            differences = [y - x for x, y in zip(old, new, strict=True)]
            interval = t_tests.one_sample(differences, empty.alpha, overlap)
        means = map(t_tests.mean, (old, new))
        effects[name] = Effect(next(means), next(means), over_examples.get(name), interval)
    return dataclasses.replace(empty, method=method, scored=scored, effects=effects)


def _name_pair(run: RunSummary) -> str:
    return repr([run.settings.get(key) or 0 for key in ("seed", "data.holdout_seed", "data.fold")])


def _is_comparable(name: str, picks: Sequence[Scores]) -> bool:
    """A loss is not, between different tasks or losses."""
    meanings = {
        rankings.name_score(dataclasses.replace(x.run, metric=name, goal=None)) for x in picks
    }
    return len(meanings) == 1 and all(is_number(x.metrics.get(name)) for x in picks)


def _list_samples(side: Sequence[Scores], name: str, method: Method) -> list[float]:
    """Returns a value for each run, or each split's mean over its seeds, in a fixed order."""
    values = defaultdict(list)
    for each in side:
        key = each.data if method == "resampled" else _name_pair(each.run)
        values[key].append(each.metrics[name])
    return [t_tests.mean(values[key]) for key in sorted(values)]
