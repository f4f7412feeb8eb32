"""The paired bootstrap: every run is scored again on the same resamples of the examples."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from muster.comparison.scores import Scores
from muster.contracts.per_example import Ratio
from muster.runs.per_example import ScoredExamples
from muster.stats import bootstrap
from muster.stats.t_tests import Interval

_MAX_THREADS = 4  # Each holds hundreds of megabytes for a large split.


class ExampleTest(NamedTuple):
    """The interval of one metric's difference.

    Attributes:
        units: The number of examples, or of their groups, that were resampled.
        differing: How many of those the two sides score differently, or `units` if unknown.
    """

    interval: Interval
    units: int
    differing: int


class Bootstrap:
    """Keeps each run's resampled scores, since the baseline's serve all variants."""

    def __init__(self, metrics: Sequence[str], alpha: float) -> None:
        self._metrics, self._alpha = metrics, alpha
        self._resampled: dict[tuple[object, ...], dict[str, np.ndarray]] = {}

    def test(self, baseline: Sequence[Scores], variant: Sequence[Scores]) -> dict[str, ExampleTest]:
        """Returns the metrics that all runs have per-example results for. A side is their mean."""
        runs, by_task = [*baseline, *variant], defaultdict(list)
        for name in self._metrics:
            if all(name in scores.statistics for scores in runs):
                by_task[runs[0].statistics[name][0].prefix].append(name)
        tests = {}
        for names in by_task.values():
            units = _find_units([scores.statistics[names[0]][0] for scores in runs])
            count = int(units[0].max()) + 1
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
                resampled = list(pool.map(partial(self._resample, names), runs, units))
            for name in names:
                differences = _subtract([x[name] for x in resampled], len(baseline))
                if interval := bootstrap.percentile_interval(differences, count, self._alpha):
                    sums = [_sum_by_unit(x, name, own) for x, own in zip(runs, units, strict=True)]
                    differing = int((~np.isclose(_subtract(sums, len(baseline)), 0)).sum())
                    tests[name] = ExampleTest(interval, count, differing)
        return tests

    def _resample(
        self, names: list[str], scores: Scores, units: np.ndarray
    ) -> dict[str, np.ndarray]:
        if (key := (scores.folder, units.tobytes(), *names)) not in self._resampled:
            batches = defaultdict(list)
            statistics = dict.fromkeys(scores.statistics[name] for name in names)
            for weights in bootstrap.draw_weights(units, bootstrap.count_resamples(self._alpha)):
                for task, statistic in statistics:
                    own = [name for name in statistic.metrics if task.prefix + name in names]
                    for name, values in statistic.score(weights, own).items():
                        batches[task.prefix + name].append(values)
            self._resampled[key] = {name: np.concatenate(x) for name, x in batches.items()}
        return self._resampled[key]


def _find_units(tasks: Sequence[ScoredExamples]) -> list[np.ndarray]:
    """Numbers each run's examples alike, though their order may differ. A group has one number."""
    places = [np.arange(task.count) for task in tasks]
    if all(task.ids is not None for task in tasks):
        places = [np.argsort(np.asarray(task.ids), kind="stable").argsort() for task in tasks]
    units = np.arange(tasks[0].count)
    for task, place in zip(tasks, places, strict=True):
        if task.groups is not None:
            grouped = np.unique(task.groups[place.argsort()], return_inverse=True)[1]
            units = min(units, grouped, key=np.max)
    return [units[place] for place in places]


def _subtract(values: Sequence[np.ndarray], baseline_runs: int) -> np.ndarray:
    return np.asarray(np.mean(values[baseline_runs:], 0) - np.mean(values[:baseline_runs], 0))


def _sum_by_unit(scores: Scores, name: str, units: np.ndarray) -> np.ndarray:
    """Returns a number for each unit, which changes with its result. NaN equals no other."""
    task, statistic = scores.statistics[name]
    if not isinstance(statistic, Ratio):
        return np.full(units.max() + 1, np.nan)
    is_own = np.isin(statistic.cells, statistic.metrics[name.removeprefix(task.prefix)])
    values = statistic.numerators[is_own] + np.pi * statistic.denominators[is_own]
    return np.bincount(units[statistic.rows[is_own]], values, units.max() + 1)
