"""Puts a comparison into words: its verdict, and what its intervals leave out."""

from __future__ import annotations

import shlex

from muster.comparison.effects import Comparison
from muster.report.text import format_metric
from muster.stats.t_tests import Interval

METHODS = {
    "paired": "paired t-test",
    "unpaired": "unpaired t-test",
    "resampled": "corrected resampled t-test",
}


def format_signed(value: float) -> str:
    value = 0.0 if abs(value) < 1e-12 else value
    return f"{'+' if value > 0 else ''}{format_metric(value)}"


def format_interval(interval: Interval | None) -> str:
    """Both ends have the same notation."""
    if not interval:
        return ""
    ends = interval.low, interval.high
    is_fixed = 1e-3 <= max(map(abs, ends)) < 1e5
    return " to ".join(f"{x:+.4f}" if is_fixed else format_signed(x) for x in ends)


def format_level(comparison: Comparison) -> str:
    return f"{100 * (1 - comparison.alpha):.4g}%"


def name_repeats(comparison: Comparison) -> str:
    """Returns what the runs of a side differ by."""
    runs = [scores.run for side in comparison.scored for scores in side]
    if comparison.method != "resampled":
        return "seeds" if len({run.ranking for run in runs}) <= 2 else "runs"
    return "folds" if runs[0].settings.get("data.folds") else "holdouts"


def describe_verdict(comparison: Comparison) -> str:
    a, b, metric = comparison.baseline.name, comparison.variant.name, comparison.metric
    if not comparison.scored[0]:
        return f"No verdict: {b} and {a} were scored on {_explain_mismatch(comparison)}"
    if not (effect := comparison.effects.get(metric)):
        return f"No verdict: {b} and {a} have no {metric} that means the same. Choose a --metric."
    test = effect.over_examples
    named = {"examples": test and test.interval, name_repeats(comparison): effect.over_runs}
    intervals = {over: interval for over, interval in named.items() if interval}
    gap = f"{metric} differs by {format_signed(effect.difference)}"
    if not intervals:
        return f"No verdict on {b} against {a}: {gap}, and there is no way to tell that from noise."
    over, widest = max(
        intervals.items(), key=lambda x: (not x[1].excludes_zero, x[1].high - x[1].low)
    )
    level = format_level(comparison)
    evidence = f"{gap} ({level} interval over {over}: {format_interval(widest)})"
    if comparison.is_significant:
        return f"{b} {_describe_direction(comparison, effect.difference)} than {a}: {evidence}."
    if test and widest.excludes_zero:
        evidence = f"{gap}, but only {test.differing} of the examples are scored differently"
    return f"There is no evidence of a difference between {b} and {a}: {evidence}."


def list_caveats(comparison: Comparison) -> list[str]:
    """Says what the intervals leave out, and how to get one that is missing."""
    if not (effect := comparison.effects.get(comparison.metric)):
        return []
    scored = [scores for side in comparison.scored for scores in side]
    runs, notes = [scores.run for scores in scored], []
    if [change.name for change in comparison.changes] == ["seed"]:
        notes.append("The sides differ only by seed, so any difference is the luck of training.")
    elif not effect.over_runs and len(runs) == 2:
        notes.append(
            "The luck of training is left out: another seed could change the result. To measure "
            "it, train both with `--multirun seed=0,1,2`, and compare those."
        )
    elif not effect.over_runs:
        notes.append(
            f"All {name_repeats(comparison)} differ by the same amount, so they give no interval."
        )
    if comparison.method != "resampled" and not effect.over_examples:
        notes.append(f"The luck of which examples were scored is left out. {_explain(comparison)}")
    if seen := max(scores.trained_on for scores in scored):
        notes.append(f"A run has trained on {seen:,} of the scored examples, which flatters it.")
    is_own = any(scores.is_own for scores in scored)
    if comparison.split == "validation" and is_own and not runs[0].settings.get("data.folds"):
        notes.append(
            "Checkpoints, and perhaps settings, were chosen on these same examples, which flatters "
            "the side that had more tries. `--split test` has no such bias."
        )
    is_unsure = len({scores.data for scores in scored}) > 1 and not all(x.labels for x in scored)
    if is_unsure and comparison.method != "resampled":
        notes.append(
            "The data differs. The scored inputs are the same, but their labels may not be."
        )
    for side, used in zip(
        (comparison.baseline, comparison.variant), comparison.scored, strict=True
    ):
        if left_out := side.group.tried - len(used):
            notes.append(
                f"{left_out} of the {side.group.tried} runs of {side.name} are left out: they have "
                "not completed, or the other side lacks their split."
            )
    return [*notes, "No interval covers data that is unlike this data."]


def _explain_mismatch(comparison: Comparison) -> str:
    sides = comparison.baseline, comparison.variant
    if not comparison.data and all(x.group.first.settings.get("data.folds") for x in sides):
        return "different folds. Compare the same folds, of the same data and data.holdout_seed."
    what = "the same inputs with different labels" if comparison.is_relabelled else ""
    return (
        f"{what or 'different examples'}. Score all their runs on the same unseen data with "
        "`muster evaluate RUN data.path=DIR`, and compare with `--data DIR`."
    )


def _describe_direction(comparison: Comparison, difference: float) -> str:
    metric, runs = (
        comparison.metric,
        (comparison.baseline.group.first, comparison.variant.group.first),
    )
    if not (goal := next((run.goal for run in runs if run.metric == metric), None)):
        return f"has a {'higher' if difference > 0 else 'lower'} {metric}"
    return "is better" if (difference > 0) == (goal == "max") else "is worse"


def _explain(comparison: Comparison) -> str:
    """Says why there is no interval over examples."""
    lacking = [scores.run.path for side in comparison.scored for scores in side if not scores.tasks]
    if not lacking:
        return f"The metric {comparison.metric} keeps no per-example results."
    runs = (scores.run for side in comparison.scored for scores in side)
    if any(run.folder.result().get("per_example_results") is False for run in runs):
        return "This task keeps no per-example results. Train each side with several seeds."
    flags = [] if comparison.split == "validation" else ["--split", comparison.split]
    flags += [f"data.path={comparison.data}"] if comparison.data else []
    commands = (shlex.join(["muster", "evaluate", path, *flags]) for path in lacking)
    return "To get per-example results, run:\n    " + "\n    ".join(commands)
