"""Estimates which of a sweep's settings matter, with Optuna's fANOVA."""

from __future__ import annotations

import json
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from muster.runs.query.summary import SweepSummary, is_number
from muster.runs.settings import REPEAT_KEY
from muster.stats import t_tests

MIN_CONFIGS = 6


def estimate(sweep: SweepSummary, objective: int = 0) -> tuple[dict[str, float], int]:
    """Returns each swept key's share of the scores' variance, and the number of configs.

    There are no shares unless two keys vary over enough configs that have completed.
    """
    by_config = defaultdict(list)
    for trial in (trial for trial in sweep.trials.values() if not trial.final):
        params = {k: v for k, v in trial.params.items() if not REPEAT_KEY.fullmatch(k)}
        by_config[json.dumps(params)].append(trial.scores[objective] if trial.scores else None)
    scored = [
        (json.loads(params), t_tests.mean(numbers))
        for params, scores in by_config.items()
        if len(numbers := list(filter(is_number, scores))) == len(scores)
    ]
    columns = {key: _to_column([params.get(key) for params, _ in scored]) for key in sweep.swept}
    columns = {key: values for key, values in columns.items() if len(set(values)) > 1}
    means = [mean for _, mean in scored]
    if len(scored) < MIN_CONFIGS or len(columns) < 2 or len(set(means)) < 2:
        return {}, len(scored)
    return _run_fanova(columns, means), len(scored)


def _to_column(values: Sequence[Any]) -> list[Any]:
    return list(values) if all(map(is_number, values)) else list(map(json.dumps, values))


def _run_fanova(columns: dict[str, list[Any]], scores: Sequence[float]) -> dict[str, float]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions: dict[str, optuna.distributions.BaseDistribution] = {}
    for key, values in columns.items():
        if isinstance(low := min(values), str):
            distributions[key] = optuna.distributions.CategoricalDistribution(sorted(set(values)))
        else:  # As on the report's axes, a range of a decade or more is logarithmic.
            is_wide = 0 < 10 * low <= max(values)
            distributions[key] = optuna.distributions.FloatDistribution(low, max(values), is_wide)
    study = optuna.create_study()
    for row, score in enumerate(scores):
        params = {key: values[row] for key, values in columns.items()}
        study.add_trial(
            optuna.trial.create_trial(params=params, distributions=distributions, value=score)
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
