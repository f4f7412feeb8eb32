"""Chooses an operating point on validation predictions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from muster.analysis.sources import Pool
from muster.contracts import ConfigError
from muster.contracts.errors import truncate_list
from muster.contracts.thresholds import Goal, parse_goal
from muster.stats import curves
from muster.stats.curves import Curve, compute_rates

SUGGESTED = ("f1", "precision:0.9", "recall:0.9")

Curves = tuple[Curve, list[Curve]]

log = logging.getLogger("muster")


def parse(setting: str | float) -> Goal:
    try:
        return parse_goal(setting)
    except ValueError as error:
        raise ConfigError(f"--threshold {setting}: {error}.") from None


def refuse(setting: str | float) -> ConfigError:
    return ConfigError(f"--threshold {setting}: only classifiers and detectors take a threshold.")


def resolve(setting: str | float, classes: Sequence[str], find: Callable[[], Pool]) -> list[float]:
    """Returns a threshold for each class. `find` gives the validation predictions, if needed."""
    if (goal := parse(setting)).metric == "fixed":
        return [goal.value] * len(classes)
    if not (traced := curves.trace_curves(find().kinds[0], len(classes))):
        raise refuse(setting)
    pooled, by_class = traced
    chosen = curves.choose_thresholds(pooled, by_class, goal)
    pairs = list(zip(classes, by_class, chosen, strict=True))
    unreached = [(name, curve) for name, curve, x in pairs if x is None and curve.positives]
    overall = pooled.find_threshold(goal)
    if goal.by_class and unreached and goal.metric != "f1":
        limits = truncate_list(f"{name} ({_describe_limit(x, goal)})" for name, x in unreached)
        raise ConfigError(
            f"--threshold {setting}: on the validation data, this is out of reach for {limits}. "
            "Use a lower goal, or class_f1."
        )
    if overall is None and None in chosen:
        raise ConfigError(
            f"--threshold {setting}: no threshold gives that on the validation data "
            f"({_describe_limit(pooled, goal)})."
        )
    if lacking := [name for name, _, x in pairs if x is None]:
        log.info(
            "With no right validation prediction, %s get the overall threshold.",
            truncate_list(lacking),
        )
    return [float(overall or 0) if x is None else x for x in chosen]


def measure(traced: Curves, thresholds: Sequence[float]) -> dict[str, float | None]:
    """Returns the precision, recall and F1 of all classes pooled."""
    kept = [curve.select(x) for curve, x in zip(traced[1], thresholds, strict=True)]
    rates = compute_rates(sum(int(x.sum()) for x in kept), sum(map(len, kept)), traced[0].positives)
    return dict(zip(("precision", "recall", "f1"), rates, strict=True))


def suggest(
    settings: Sequence[str], classes: Sequence[str], validation: Curves, scored: Curves
) -> list[dict[str, Any]]:
    """Returns each goal's thresholds on `validation`, with what they give on `scored`."""

    def describe(goal: Goal, chosen_on: Curve, measured_on: Curve) -> dict[str, Any] | None:
        threshold = chosen_on.find_threshold(goal)
        return None if threshold is None else measured_on.measure(threshold)._asdict()

    suggestions = []
    for setting in dict.fromkeys(x.removeprefix("class_") for x in settings):
        if (goal := parse(setting)).metric != "fixed":
            own = zip(classes, validation[1], scored[1], strict=True)
            by_class = {name: describe(goal, a, b) for name, a, b in own if a.positives}
            overall = describe(goal, validation[0], scored[0])
            suggestions.append({"goal": setting, "overall": overall, "by_class": by_class})
    return suggestions


def _describe_limit(curve: Curve, goal: Goal) -> str:
    _, precision, recall = curve.points
    if goal.metric == "f1" or not curve.hits.any():
        return "no prediction is right"
    return (
        f"{goal.metric} is at most {(recall if goal.metric == 'recall' else precision).max():.3f}"
    )
