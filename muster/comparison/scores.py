"""Finds, for each run, an evaluation of its best checkpoint on the same examples as the others'."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from muster.contracts import DataError
from muster.contracts.per_example import Statistic
from muster.data.holdout.splitter import HOLDOUT_KEYS
from muster.runs import per_example, storage
from muster.runs.per_example import ScoredExamples
from muster.runs.query import evaluations, rankings
from muster.runs.query.summary import RunSummary, is_number
from muster.runs.storage import AnyPath

log = logging.getLogger("muster")


@dataclass(frozen=True, eq=False)
class Scores:
    """One evaluation of a run.

    Attributes:
        data: Names its data and its split.
        folder: Where its per-example results would be.
    """

    run: RunSummary
    metrics: Mapping[str, Any]
    data: str
    folder: AnyPath

    @cached_property
    def tasks(self) -> list[ScoredExamples]:
        """The per-example results. Empty if there are none."""
        try:
            if storage.exists(path := self.folder / per_example.FILE):
                step, tasks = per_example.read(path)
                return tasks if step == self.run.best_step else []
        except DataError as error:
            log.warning("%s", error)
        return []

    @cached_property
    def inputs(self) -> str | None:
        """A hash of the examples' inputs, whatever their order and the rest of the data."""
        if not self.tasks or any(task.ids is None for task in self.tasks):
            return None
        ids = [np.sort(task.ids) for task in self.tasks if task.ids is not None]
        return hashlib.sha256(np.concatenate(ids).tobytes()).hexdigest()

    def has_same_examples(self, other: Scores) -> bool:
        counts = [[task.count for task in each.tasks] for each in (self, other)]
        if all(counts) and counts[0] != counts[1]:  # `eval_batches` has cut one short.
            return False
        return self.data == other.data or (self.inputs is not None and self.inputs == other.inputs)

    @cached_property
    def statistics(self) -> dict[str, tuple[ScoredExamples, Statistic]]:
        """By metric, those that reproduce its reported value. No other is resampled."""
        found = {}
        for task in self.tasks:
            for statistic in task.statistics:
                for name, (value,) in statistic.score(np.ones((1, task.count))).items():
                    reported = self.metrics.get(task.prefix + name)
                    if is_number(reported) and math.isclose(
                        value, reported, rel_tol=1e-4, abs_tol=1e-6
                    ):
                        found[task.prefix + name] = task, statistic
        return found


def list_scores(run: RunSummary, split: str) -> list[Scores]:
    """Returns a run's evaluations on a split: first those on its own data."""
    own = rankings.name_examples(run) if split == "validation" else run.fingerprint
    found = [Scores(run, run.best_metrics, own, run.folder.path)] if split == "validation" else []
    for saved in evaluations.list_matching(run, split):
        chosen_by = [saved.settings.get(f"data.{key}") for key in HOLDOUT_KEYS]
        other = saved.fingerprint if split == "test" else f"{saved.fingerprint} {chosen_by}"
        data = own if saved.is_on_own_data else other
        found.append(Scores(run, saved.metrics, data, saved.folder))
    return sorted(found, key=lambda scores: (scores.data != own, not scores.tasks))


def find_common(candidates: Sequence[Sequence[Scores]]) -> list[Scores] | None:
    """Picks one of each run's evaluations, so that all are on the same examples."""
    for first in candidates[0]:
        picks = [next(filter(first.has_same_examples, own), None) for own in candidates[1:]]
        if all(picks):
            return [first, *filter(None, picks)]
    return None
