"""Finds, for each run, an evaluation of its best checkpoint on the same examples as the others'."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import re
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

_SOURCE = re.compile(r"(tasks\.[^.]+\.)?data(\.path)?")

log = logging.getLogger("muster")


@dataclass(frozen=True, eq=False)
class Scores:
    """One evaluation of a run.

    Attributes:
        data: Names its data and its split.
        folder: Where its per-example results would be.
        is_own: Whether it is on the run's own data, split as in training.
        trained_on: How many of its examples the run is known to have trained on.
    """

    run: RunSummary
    metrics: Mapping[str, Any]
    data: str
    folder: AnyPath
    is_own: bool = True
    trained_on: int = 0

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

    @property
    def labels(self) -> list[str] | None:
        """A hash of each task's labels, if all are known."""
        known = [task.labels for task in self.tasks if task.labels]
        return known if known and len(known) == len(self.tasks) else None

    def has_same_examples(self, other: Scores) -> bool:
        is_relabelled = self.labels and other.labels and self.labels != other.labels
        return self.has_same_inputs(other) and not is_relabelled

    def has_same_inputs(self, other: Scores) -> bool:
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


def list_scores(run: RunSummary, split: str, data: str | None = None) -> list[Scores]:
    """Returns a run's evaluations on a split of its own data, or of the data that is named."""
    own = rankings.name_examples(run) if split == "validation" else run.fingerprint
    found = []
    if split == "validation" and (data is None or _reads(run.settings, data)):
        found.append(Scores(run, run.best_metrics, own, run.folder.path))
    for saved in evaluations.list_matching(run, split):
        is_own = saved.is_on_own_data
        if is_own if data is None else _reads(saved.settings, data):
            chosen_by = [saved.settings.get(f"data.{key}") for key in HOLDOUT_KEYS]
            other = saved.fingerprint if split == "test" else f"{saved.fingerprint} {chosen_by}"
            where = own if is_own else other, saved.folder
            found.append(Scores(run, saved.metrics, *where, is_own, saved.trained_on or 0))
    return sorted(found, key=lambda scores: not scores.tasks)


def _reads(settings: Mapping[str, Any], data: str) -> bool:
    """Returns whether `data` is the path or the name of a config's data, or of a member's."""
    names = data, storage.absolute(os.path.expanduser(data)).rstrip("/")
    return any(str(x).rstrip("/") in names for k, x in settings.items() if _SOURCE.fullmatch(k))


def find_common(candidates: Sequence[Sequence[Scores]]) -> list[Scores] | None:
    """Picks one of each run's evaluations, so that all are on the same examples."""
    for first in candidates[0]:
        picks = [next(filter(first.has_same_examples, own), None) for own in candidates[1:]]
        if all(picks):
            return [first, *filter(None, picks)]
    return None
