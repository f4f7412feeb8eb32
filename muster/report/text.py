"""Formats metrics and settings, and describes runs in words, for the terminal and the report."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from muster.contracts.errors import truncate_list
from muster.registry.values import format_value
from muster.runs.query import columns, compare
from muster.runs.query.lineage import Ancestor
from muster.runs.query.summary import STATUSES, RunSummary

_LOCATIONS = {
    "moved": "moved here since",
    "changed": "which it no longer has",
    "missing": "not found: it was deleted, or is outside the folders searched",
    "unverified": "known only by its path",
}


def format_metric(value: float | None) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return str(value)
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 or value == 0 else f"{value:.3e}"


def format_setting(value: Any, digits: int = 6) -> str:
    """Formats a value as on the command line, but rounds floats: a sampled one has 17 digits."""
    return f"{value:.{digits}g}" if isinstance(value, float) else format_value(value)


def format_cell(run: RunSummary, column: str) -> str:
    """Returns the text of a table cell, which is empty if the run lacks the column."""
    if column in run.settings and column not in columns.FIXED:
        return format_setting(run.settings[column])
    value = columns.make_getter(column)(run)
    if value is None:
        return ""
    if column == "score" or column.startswith(columns.PREFIXES) or type(value) is float:
        return format_metric(value)
    if column == "step" and run.steps not in (None, value):
        return f"{value}/{run.steps}"
    return ", ".join(value) if column == "tags" else str(value)


def count_statuses(runs: Sequence[RunSummary]) -> str:
    """Returns a line such as "3 runs: 2 completed, 1 dead"."""
    counts = Counter(dict.fromkeys(STATUSES, 0))
    counts.update(run.status for run in runs)
    listed = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    return f"{len(runs):,} {'run' if len(runs) == 1 else 'runs'}: {listed}"


def describe_best(runs: Sequence[RunSummary]) -> list[str]:
    """Names the best run of a ranking that is sorted best first, and compares the runner-up."""
    ranked = [run for run in runs if run.rank]
    if not ranked:
        return ["No run has completed with a score, so none is the best."]
    best, score = ranked[0], format_metric(ranked[0].score)
    lines = [f"Best: {best.path}, {best.metric} {score} at step {best.best_step}."]
    if len(ranked) > 1:
        gap = abs((best.score or 0) - (ranked[1].score or 0))
        direction = "higher" if best.goal == "max" else "lower"
        lead = f"It scores {format_metric(gap)} {direction} than" if gap else "It ties with"
        lines.append(f"{lead} {ranked[1].path}, with {_describe_difference(best, ranked[1])}.")
        command = shlex.join(["muster", "compare", ranked[1].path, best.path])
        lines.append(f"To test whether they really differ: {command}")
    return lines


def list_errors(runs: Sequence[RunSummary]) -> list[tuple[RunSummary, str]]:
    """Returns the runs that went wrong, each with the cause."""
    errors = []
    for run in runs:
        if run.error:
            errors.append((run, run.error))
        elif run.status == "dead":
            path = shlex.quote(run.sweep.path if run.sweep else run.path)
            errors.append((run, f"Its process is gone. To continue: muster resume {path}"))
    return errors


def describe_ancestor(ancestor: Ancestor) -> str:
    """Returns a line of a lineage, without its indentation."""
    details = [
        ancestor.reference and f"named as {ancestor.reference}",
        ancestor.step is not None and f"step {ancestor.step}",
        ancestor.weights_sha256 and f"weights {ancestor.weights_sha256[:12]}",
        ancestor.revision and f"revision {ancestor.revision}",
        _LOCATIONS.get(str(ancestor.location)),
    ]
    known = ", ".join(detail for detail in details if isinstance(detail, str))
    return f"{ancestor.key}: {ancestor.source}" + (f" ({known})" if known else "")


def _describe_difference(best: RunSummary, second: RunSummary) -> str:
    keys = compare.differing_keys([best, second])
    changes = [f"{k}={format_cell(best, k)} (not {format_cell(second, k)})" for k in keys]
    if edited := [name for name, sha in best.code.items() if second.code.get(name, sha) != sha]:
        return truncate_list([f"other code in {truncate_list(edited, 2)}", *changes])
    if keys == ["seed"]:
        return "only a different seed, so the gap is noise"
    return truncate_list(changes) or "the same settings"
