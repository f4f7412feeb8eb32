"""Trains a sweep's best configs again on fresh seeds, where their luck does not carry over."""

from __future__ import annotations

from itertools import product

from muster.sweep import ranking
from muster.sweep.plan import SweepPlan
from muster.sweep.state import SweepState
from muster.sweep.trial import TrialRecord


def add_final_trials(plan: SweepPlan, state: SweepState) -> list[TrialRecord]:
    """Adds the trials that the finalists still lack, and returns them."""
    searched = [trial for trial in state.trials if not trial.final]
    if not (plan.search.finalists and searched):
        return []
    first = 1 + max(trial.params.get("seed", plan.first.run.seed) for trial in searched)
    seeds = range(first, first + plan.search.final_seeds)
    known, added = [trial.params for trial in state.trials if trial.final], []
    for config in ranking.list_contenders(searched, state.goals)[: plan.search.finalists]:
        for seed, trial in product(seeds, config.trials):  # The trials give the folds.
            if (point := trial.params | {"seed": seed}) not in known:
                known.append(point)
                added.append(state.add(plan.space.overrides_for(point), point))
                added[-1].final = True
    return added
