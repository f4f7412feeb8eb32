"""Ranks a sweep's configs by their mean score over seeds and splits."""

from __future__ import annotations

import json
import operator
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from muster.sweep.trial import TrialRecord

Goals = Mapping[str, str]


@dataclass(frozen=True)
class RankedConfig:
    """The scores of one config, over the trials that differ only in their seeds and folds.

    Attributes:
        params: The swept values, without those.
        rankings: What the trials were measured on. Only configs with the same are compared.
        trials: The trials that have a score.
        planned: The number of its trials, with or without a score.
        means: The mean of each of `metrics`.
    """

    params: dict[str, Any]
    rankings: tuple[str, ...]
    metrics: list[str]
    trials: list[TrialRecord]
    planned: int
    means: list[float]

    @classmethod
    def of(cls, trials: Sequence[TrialRecord], goals: Goals) -> RankedConfig | None:
        """Returns None if no trial has a score, or if the config was pruned."""
        scored = [trial for trial in trials if trial.scores]
        if not scored or any(x.status == "pruned" and x.step is None for x in trials):
            return None
        means = list(map(statistics.fmean, zip(*(x.scores or () for x in scored), strict=True)))
        metrics = list(goals) if means[1:] else [str(scored[0].metric)]
        rankings = tuple(sorted({trial.ranking for trial in scored if trial.ranking}))
        return cls(scored[0].config_params, rankings, metrics, scored, len(trials), means)

    @property
    def is_complete(self) -> bool:
        return len(self.trials) == self.planned

    def list_scores(self, objective: int = 0) -> list[float]:
        return [trial.scores[objective] for trial in self.trials if trial.scores]

    def sign(self, scores: Sequence[float] | None, goals: Goals) -> list[float]:
        """Returns scores of its metrics, negated where needed so that higher is better."""
        pairs = zip(scores or (), self.metrics, strict=True)
        return [score if goals.get(metric) == "max" else -score for score, metric in pairs]


def rank_configs(trials: Iterable[TrialRecord], goals: Goals) -> list[RankedConfig]:
    """Returns the configs best first. Those that are not comparable are ranked apart."""
    groups = defaultdict(list)
    for trial in trials:
        groups[json.dumps(trial.config_params)].append(trial)
    ranks = list(filter(None, (RankedConfig.of(group, goals) for group in groups.values())))
    tables = list(dict.fromkeys((rank.metrics[0], rank.rankings) for rank in ranks))
    places = {table: place for place, table in enumerate(tables)}
    return sorted(
        ranks, key=lambda x: (places[x.metrics[0], x.rankings], -x.sign(x.means, goals)[0])
    )


def list_contenders(trials: Iterable[TrialRecord], goals: Goals) -> list[RankedConfig]:
    """Returns the configs whose trials all have scores, best first, if all are comparable."""
    ranks = [rank for rank in rank_configs(trials, goals) if rank.is_complete]
    return ranks if len({(rank.metrics[0], rank.rankings) for rank in ranks}) == 1 else []


def find_pareto_front(configs: Iterable[RankedConfig], goals: Goals) -> list[TrialRecord]:
    """Returns the trials of the configs that no other config dominates."""
    fronts: dict[tuple[str, ...], list[list[float]]] = defaultdict(list)
    trials = []
    for config in sorted(configs, key=lambda x: x.sign(x.means, goals), reverse=True):
        # Only a config that comes earlier in this order can dominate it.
        point, front = config.sign(config.means, goals), fronts[config.rankings]
        if not any(other != point and all(map(operator.ge, other, point)) for other in front):
            front.append(point)
            trials += config.trials
    return sorted(trials, key=lambda trial: trial.number)
